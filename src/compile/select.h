#pragma once

// Picks a row of the kernel table for every slot of a model. engine/plan.cpp calls it once the model is compiled.

#include "compile/model.h"

namespace nybble {

// For a Model's constructor. The tests keep their arguments by reference.
ChainTest claimed_chains(const Platform& platform, const Arithmetic& arithmetic, const KernelOverrides& overrides);
ExpansionTest offered_expansions(const Platform& platform, const Arithmetic& arithmetic,
                                 const KernelOverrides& overrides);

// `overrides` have been through resolve_overrides().
void select_kernels(Model& model, const Platform& platform, const Arithmetic& arithmetic,
                    const KernelOverrides& overrides);

}  // namespace nybble
