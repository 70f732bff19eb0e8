#include "engine/masks.h"

#include <algorithm>

#include "base/interruption.h"
#include "engine/sequence.h"

namespace nybble {

void MaskMaker::order(Sequence& sequence) {
  const std::shared_ptr<Masks>& masks = sequence.masks;
  const int length = static_cast<int>(sequence.tokens.size());
  if (!masks || masks->length == length) return;
  masks->new_tokens.assign(sequence.tokens.begin() + std::max(masks->length, sequence.prompt_length),
                           sequence.tokens.end());
  masks->drafts = sequence.drafts;
  masks->length = length;
  masks->is_ready = masks->is_late = false;
  workers_.post([this, masks] {
    try {
      const auto check = [&] {
        if (masks->is_cancelled) throw Cancelled();
      };
      const Interruption interruption(check);
      compute(*masks);
    } catch (const std::exception&) {
      masks->failure = std::current_exception();
    }
    const std::lock_guard lock(mutex_);
    masks->is_ready = any_finished_ = true;
    finished_.notify_one();
  });
}

void MaskMaker::compute(Masks& masks) const {
  TokenConstraint& constraint = *masks.constraint;
  const auto add_row = [&] {
    std::vector<uint32_t>& row = masks.rows.emplace_back(mask_words_);
    if (!constraint.fill_mask(row)) row.clear();
  };
  for (const int32_t token : masks.new_tokens) constraint.accept(token);
  masks.rows.clear();
  add_row();
  if (masks.drafts.empty()) return;
  constraint.mark();
  for (const int32_t draft : masks.drafts) {
    const std::vector<uint32_t>& row = masks.rows.back();
    if (!row.empty() && (row[draft / 32] >> (draft % 32) & 1) == 0) break;
    constraint.accept(draft);
    add_row();
  }
  constraint.rewind();
  masks.drafts.resize(masks.rows.size() - 1);
}

void MaskMaker::set_patience(double seconds) {
  patience_ = std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
  deadline_.reset();
  const std::lock_guard lock(mutex_);
  any_finished_ = false;
}

bool MaskMaker::await(Sequence& sequence) {
  if (!sequence.masks) return true;
  order(sequence);
  Masks& masks = *sequence.masks;
  if (!masks.is_ready) {
    if (masks.is_late) return false;
    if (!deadline_) deadline_ = Clock::now() + patience_;
    std::unique_lock lock(mutex_);
    masks.is_late = !finished_.wait_until(lock, *deadline_, [&] { return masks.is_ready.load(); });
    if (masks.is_late) return false;
  }
  if (masks.failure) {
    failures_.emplace_back(sequence.id, masks.failure);
    return false;
  }
  sequence.drafts = masks.drafts;
  return true;
}

// The caller has new requests to look at, too.
void MaskMaker::await_any() {
  std::unique_lock lock(mutex_);
  finished_.wait_for(lock, std::chrono::milliseconds(1), [&] { return any_finished_; });
}

}  // namespace nybble
