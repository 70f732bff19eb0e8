#include "backends/gpu/portable_kernel.h"

#include <algorithm>

namespace nybble::gpu {

static_assert(kOutputOperand == kMaxOpInputs);

void PortableStep::fill(const Step& step) {
  outputs_ = step.outputs();
  sequences_ = static_cast<int>(step.sequences.size());
  words_.assign(step.output_rows.begin(), step.output_rows.end());
  if (step.loaded_slots.empty()) return;
  for (int index = 0; index < sequences_; ++index)
    words_.insert(words_.end(),
                  {step.sequences[index].first_row, step.sequences[index].rows, step.loaded_slots[index]});
  for (int index = 0; index < sequences_; ++index) {
    const SequenceSpan& span = step.sequences[index];
    for (int row = span.first_row; row < span.first_row + span.rows; ++row)
      words_.insert(words_.end(), {index, step.stored_slots[row]});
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
                    .sequences_at = step_.outputs(),
                    .rows_at = step_.outputs() + 3 * step_.sequences()};
  for (size_t i = 0; i < operands.size(); ++i)
    args.operands[i] = {0, operands[i].stride, operands[i].columns, operands[i].type == Element::kBF16 ? 1 : 0};
  std::ranges::copy(shape.ints, args.ints);
  std::ranges::copy(shape.floats, args.floats);
  launch(shape.blocks, operands, args);
}

}  // namespace nybble::gpu
