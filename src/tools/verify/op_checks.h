#pragma once

// Runs a portable op on a device beside its reference, for `verify` and for the tests of every op.

#include "engine/kernel_loader.h"

namespace nybble {

// The worst relative distance of a row from the reference's, on random inputs in two steps of ragged sequences. The
// second goes on from the state that the first stored. It is infinite if the kernel leaves out a value, or writes
// outside its output.
double op_error(const OpSlot& slot, const Platform& platform, const Arithmetic& arithmetic,
                const KernelLoader& loader = {});

}  // namespace nybble
