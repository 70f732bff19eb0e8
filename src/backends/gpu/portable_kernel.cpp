#include "backends/gpu/portable_kernel.h"

#include <algorithm>

#include "ops/lora.h"

namespace nybble::gpu {

static_assert(kOutputOperand == kMaxOpInputs && kTokensOfPage == kPageTokens);

size_t PortableStep::max_words(const StepLimits& limits) {
  const size_t tiles =
      limits.adapters == 0 ? 0 : lora_tiles(limits.outputs, limits.adapters) + lora_tiles(limits.rows, limits.adapters);
  return limits.outputs + kLoraTileWords * tiles + size_t{kSequenceWords} * limits.sequences + size_t{2} * limits.rows;
}

void PortableStep::fill(const Step& step) {
  sequences_ = static_cast<int>(step.sequences.size());
  words_.assign(step.output_rows.begin(), step.output_rows.end());
  if (adapters_ > 0) add_lora_tiles(step, adapters_, words_);
  sequences_at_ = static_cast<int>(words_.size());
  const bool has_state = !step.loaded_slots.empty();
  for (int index = 0; index < sequences_; ++index) {
    const SequenceSpan& span = step.sequences[index];
    words_.insert(words_.end(), {span.first_row, span.rows, span.first_position, span.first_page,
                                 span.page_table(1) - span.first_page, has_state ? step.loaded_slots[index] : -1});
  }
  for (int index = 0; index < sequences_; ++index) {
    const SequenceSpan& span = step.sequences[index];
    for (int row = span.first_row; row < span.first_row + span.rows; ++row)
      words_.insert(words_.end(), {index, has_state ? step.stored_slots[row] : -1});
  }
}

void PortableKernel::apply(const OpCall& call) {
  const PortableLaunch shape = op_->launch(call, step_.sequences());
  if (std::ranges::count(shape.blocks, 0) > 0) return;
  Operands operands{};
  std::ranges::copy(call.inputs, operands.begin());
  operands.back() = call.output;
  PortableArgs args{.inputs = static_cast<int>(call.inputs.size()),
                    .rows = call.rows,
                    .state_floats = static_cast<unsigned>(op_->state_floats()),
                    .cached_columns = op_->cached_columns(),
                    .kv_kind = op_->kv_kind(),
                    .entry_tokens = op_->entry_tokens(),
                    .page_entries = op_->page_entries(),
                    .sequences_at = step_.sequences_at(),
                    .rows_at = step_.sequences_at() + kSequenceWords * step_.sequences()};
  for (size_t i = 0; i < operands.size(); ++i)
    args.operands[i] = {0, operands[i].stride, operands[i].columns, operands[i].type == Element::kBF16 ? 1 : 0};
  std::ranges::copy(shape.ints, args.ints);
  std::ranges::copy(shape.floats, args.floats);
  // Sequences of one step may share pages that one of them writes.
  if (args.cached_columns > 0) {
    PortableArgs first = args;
    first.fills_cache = 1;
    launch({call.rows, 1, 1}, operands, first);
  }
  launch(shape.blocks, operands, args);
}

}  // namespace nybble::gpu
