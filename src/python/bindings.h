#pragma once

#include <nanobind/nanobind.h>

namespace nybble::python {

void bind_engine(nanobind::module_& module);
void bind_ops(nanobind::module_& module);

}  // namespace nybble::python
