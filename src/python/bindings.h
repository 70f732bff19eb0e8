#pragma once

// The two halves of the native Python module, the engine and the single ops. module.cpp registers both.

#include <nanobind/nanobind.h>

namespace nybble::python {

void bind_engine(nanobind::module_& module);
void bind_ops(nanobind::module_& module);

}  // namespace nybble::python
