#pragma once

// A model of AMX, written from Intel's manual, for CPUs that lack it. It steps in wherever such a CPU refuses an
// instruction, so tests run the very code that ships.

namespace nybble::test {

// False unless the CPU has the vector instructions that the kernels use beside AMX.
bool can_model_amx();
// For the rest of the process.
void start_amx_model();

}  // namespace nybble::test
