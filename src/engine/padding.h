#pragma once

// Pads decode steps to a few sizes, so that a back end which records a graph for each size keeps few of them, and
// seldom stops to record one. The runner calls it.

#include <span>

#include "cache/kv_pages.h"
#include "ops/step.h"

namespace nybble {

// Up to 16 rows each count has its own bucket. Then they go by 8 up to 128, and by 16 from there on.
int bucket_of_rows(int rows, const StepLimits& limits);

// If each of the step's rows is a sequence with an output, and they are short of their bucket, fills `padded` and
// returns true. The added sequences have one token, keep no recurrent state, and write their KV to the page that
// follows those of each pool.
bool pad_to_bucket(const Step& step, const StepLimits& limits, std::span<const KvKind> pools, Step& padded);

}  // namespace nybble
