#pragma once

// How many rows of prompts a step may take while other sequences decode, so that a long prompt does not show in their
// streams as a stall. The plan works it out from the model, and the scheduler applies it.
//
// It counts arithmetic and not time, so that the same requests are always cut in the same way.

#include "compile/model.h"

namespace nybble {

struct Pacing {
  double rows = 0;           // at the start of a context; 0 for no bound
  double cost_of_a_key = 0;  // for each row that attends to it, in such rows

  // For a step of about `multiplies` multiply-adds on this rank.
  static Pacing of(const Model& model, double multiplies);

  // After so many tokens of the prompt.
  int rows_after(int context) const;
};

}  // namespace nybble
