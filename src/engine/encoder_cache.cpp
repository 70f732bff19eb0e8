#include "engine/encoder_cache.h"

#include <algorithm>

namespace nybble {

void EncoderCache::set_patience(double seconds) {
  patience_ = seconds;
  clock_.reset();
}

bool EncoderCache::await(Sequence& sequence, int rows) {
  const std::span<SequenceMedia> needed = sequence.media_in({sequence.computed, sequence.computed + rows});
  if (needed.empty()) return true;
  // Later ones may fill a batch.
  const std::span<SequenceMedia> all = sequence.media_in({sequence.computed, sequence.length()});
  for (SequenceMedia& media : all.first(std::min(all.size(), needed.size() + team_->batch_size() - 1))) {
    if (!media.encoding) media.encoding = find(media);
  }
  for (const SequenceMedia& media : needed) {
    while (!media.encoding->embeddings) {
      if (clock_ && clock_->seconds() >= patience_) return false;
      if (!clock_) clock_.emplace();
      advance(media.encoding);
    }
  }
  return true;
}

std::shared_ptr<Encoding> EncoderCache::find(const SequenceMedia& media) {
  auto encoding = std::make_shared<Encoding>(Encoding{media.key, media.input});
  if (const auto kept = by_key_.find(media.key); kept != by_key_.end()) {
    entries_.splice(entries_.end(), entries_, kept->second);
    encoding->embeddings = kept->second->embeddings;
    return encoding;
  }
  std::erase_if(unfinished_, [](const auto& entry) { return entry.second.expired(); });
  return unfinished_.emplace(media.key, encoding).first->second.lock();
}

void EncoderCache::start_batch(const std::shared_ptr<Encoding>& wanted) {
  running_ = {wanted};
  EncoderInputs batch = {wanted->input};
  for (auto next = unfinished_.begin(); next != unfinished_.end() && std::ssize(batch) < team_->batch_size(); ++next) {
    const std::shared_ptr<Encoding> other = next->second.lock();
    if (!other || other == wanted || other->input->modality != wanted->input->modality) continue;
    running_.emplace_back(other);
    batch.push_back(other->input);
  }
  team_->start(std::move(batch));
}

// Work that has begun is finished first, whoever it is for.
void EncoderCache::advance(const std::shared_ptr<Encoding>& wanted) {
  if (std::ranges::all_of(running_, &Work::expired)) start_batch(wanted);
  std::vector<Embeddings> outputs = team_->advance();
  if (outputs.empty()) return;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::shared_ptr<Encoding> encoding = running_[i].lock();
    if (!encoding) continue;
    encoding->embeddings = std::make_shared<const Embeddings>(std::move(outputs[i]));
    unfinished_.erase(encoding->key);
    ++encoded_;
    keep(*encoding);
  }
  running_.clear();
}

void EncoderCache::keep(const Encoding& encoding) {
  if (encoding.input->tokens > max_tokens_ || by_key_.contains(encoding.key)) return;
  std::list<Entry> added = {{encoding.key, encoding.input->tokens, encoding.embeddings}};
  by_key_.emplace(encoding.key, added.begin());
  entries_.splice(entries_.end(), added);
  for (kept_tokens_ += encoding.input->tokens; kept_tokens_ > max_tokens_; entries_.pop_front()) {
    kept_tokens_ -= entries_.front().tokens;
    by_key_.erase(entries_.front().key);
  }
}

void EncoderCache::clear() {
  entries_.clear();
  by_key_.clear();
  kept_tokens_ = 0;
  unfinished_.clear();
  running_.clear();
}

}  // namespace nybble
