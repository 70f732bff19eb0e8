#pragma once

// What the compiler tells a GEMM of the calls around it in a step. A GPU overlaps its kernels and shares scratch memory
// between them, and so can use this. No result depends on it.

namespace nybble {

struct Neighbours {
  // No GEMM has run since the last routes were made, so a GPU may still be making them.
  bool follows_router = false;
  // The last GEMM normed the same input in the same way, and neither of the two transforms or rounds it.
  bool repeats_norm = false;
  // It reads nothing that the GEMM just before it writes, and writes nothing that that one reads or writes.
  bool is_beside_last = false;
  bool is_beside_next = false;  // the next call says so of this one
};

}  // namespace nybble
