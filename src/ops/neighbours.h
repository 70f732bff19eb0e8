#pragma once

// What the compiler tells a GEMM of the calls around it in a step. A GPU overlaps its kernels and shares scratch memory
// between them, and so can use this. No result depends on it.

namespace nybble {

class Linear;

struct Neighbours {
  // No GEMM has run since the last routes were made, so a GPU may still be making them.
  bool follows_router = false;
  bool is_beside_router = false;  // which is the call just before, so that only the routes are new to this one
  // The last GEMM normed the same input in the same way, and neither of the two transforms or rounds it.
  bool repeats_norm = false;
  // It reads nothing that the GEMM just before it writes, and writes nothing that that one reads or writes.
  bool is_beside_last = false;
  bool is_beside_next = false;  // the next call says so of this one
  bool feeds_router = false;    // the next call routes by its whole output
  // Set if it waits for a kernel that reads little, such as attention: how many calls later the GEMM comes whose
  // weights it could fetch meanwhile.
  int calls_to_prefetched = 0;
  const Linear* prefetched = nullptr;  // that GEMM, once it is loaded
};

}  // namespace nybble
