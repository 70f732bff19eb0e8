#pragma once

// How drafts are accepted on the device. A drafter's step is queued behind the model's, before the host knows how many
// drafts that will accept, and so which of a sequence's rows the drafter must go on from. GPU back ends apply these
// checks to the step before it runs; settle() in step.h is their definition.

#include <cstdint>

namespace nybble {

// Those of one output are neighbours, in the order of their drafts. Each moves the output on by a row and gives it
// another noise, unless its draft is not what was sampled, or one before it was not.
struct DraftCheck {
  uint64_t noise_key = 0;
  int32_t output = 0;
  int32_t sampled = 0;  // an output of the step before
  int32_t draft = 0;
};

}  // namespace nybble
