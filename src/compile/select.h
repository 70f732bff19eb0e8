#pragma once

// Picks a row of the kernel table for every slot of a model.

#include "compile/model.h"

namespace nybble {

// `overrides` have been through resolve_overrides().
void select_kernels(Model& model, const Platform& platform, const Arithmetic& arithmetic,
                    const KernelOverrides& overrides);

}  // namespace nybble
