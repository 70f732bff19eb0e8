#include "engine/encoder_cache.h"

#include <algorithm>

namespace nybble {

void EncoderCache::load(const KernelLoader& loader) {
  runners_.reserve(plans_.size());
  for (EncoderPlan& plan : plans_) runners_.emplace_back(std::move(plan), platform_, loader);
  plans_.clear();
}

bool EncoderCache::takes(Modality modality) const {
  return std::ranges::count(runners_, modality, &EncoderRunner::modality) > 0;
}

void EncoderCache::set_patience(double seconds) {
  patience_ = seconds;
  clock_.reset();
}

bool EncoderCache::await(Sequence& sequence, int rows) {
  for (SequenceMedia& media : sequence.media_in({sequence.computed, sequence.computed + rows})) {
    if (!media.encoding) media.encoding = find(media);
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

// Work that has begun is finished first, whoever it is for.
void EncoderCache::advance(const std::shared_ptr<Encoding>& wanted) {
  const std::shared_ptr<Encoding> begun = running_.lock();
  Encoding& encoding = begun ? *begun : *wanted;
  EncoderRunner& runner = *std::ranges::find(runners_, encoding.input->modality, &EncoderRunner::modality);
  if (!begun) {
    runner.start(encoding.input);
    running_ = wanted;
  }
  encoding.embeddings = runner.advance();
  if (!encoding.embeddings) return;
  running_.reset();
  unfinished_.erase(encoding.key);
  ++encoded_;
  keep(encoding);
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
  running_.reset();
}

}  // namespace nybble
