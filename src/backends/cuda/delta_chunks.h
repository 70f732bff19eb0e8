#pragma once

// Cuts the long sequences of a step into the chunks of the delta rule, for StepUpload.

#include <vector>

#include "backends/cuda/delta_net_layout.h"
#include "ops/step.h"

namespace nybble::cuda {

struct DeltaChunks {
  // Replaces both lists by those for the sequences with more rows than `max_stepped_rows`.
  void cut(const Step& step, int max_stepped_rows) {
    chunks.clear();
    runs.clear();
    for (int index = 0; index < std::ssize(step.loaded_slots); ++index) {
      const SequenceSpan& span = step.sequences[index];
      if (span.rows <= max_stepped_rows) continue;
      const int first_chunk = static_cast<int>(chunks.size());
      for (int begin = 0, end = 1; end <= span.rows; ++end) {
        const int32_t stored = step.stored_slots[span.first_row + end - 1];
        if (stored < 0 && end < span.rows && (span.first_position + end) % kDeltaChunkRows != 0) continue;
        chunks.push_back({span.first_row + begin, end - begin, stored, index});
        begin = end;
      }
      runs.push_back({first_chunk, static_cast<int>(chunks.size()) - first_chunk});
    }
  }

  std::vector<DeltaChunk> chunks;
  std::vector<DeltaRun> runs;
};

}  // namespace nybble::cuda
