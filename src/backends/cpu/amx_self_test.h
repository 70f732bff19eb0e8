#pragma once

// Tries the products of amx.h on known values. simd.cpp offers AMX only where they pass.

namespace nybble::cpu::amx {

// The instructions must be usable. A failure is logged.
bool passes_self_test();

}  // namespace nybble::cpu::amx
