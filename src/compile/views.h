#pragma once

// How the passes that match patterns of nodes compare their operands.

#include "ops/program.h"

namespace nybble {

// Whether both name the same columns of one value.
inline bool is_same_view(const View& one, const View& other) {
  return one.value == other.value && one.columns.begin == other.columns.begin && one.size() == other.size();
}

}  // namespace nybble
