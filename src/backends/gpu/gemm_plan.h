#pragma once

// What both GPU back ends work out when they load a GEMM: where its experts are stored, and which rows its prologue
// prepares.

#include <vector>

#include "ops/linear.h"

namespace nybble::gpu {

// Where each member stands among those that are present, or -1.
std::vector<int32_t> places_of_members(const GroupedLinear& grouped);

// A prologue is the norm, the input transform, the rounding, and zeros up to the width that the GEMM reads. Experts
// that agree share it. Where they differ in a scale, a matrix or an order, each pair gets a row of its own.
struct ProloguePlan {
  ProloguePlan(const GroupedLinear& grouped, int padded_inputs);

  bool is_needed;
  bool is_for_each_pair;
  int rows_an_input;  // that the prologue makes
  int pairs_a_row;    // that read each of those
  int rows_a_token;
  // The member whose constants each expert takes, or just one if all share them. Those of other grouped GEMMs borrow
  // them, and their rows are not used.
  std::vector<int> members;
};

}  // namespace nybble::gpu
