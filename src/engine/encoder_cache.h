#pragma once

// Gives sequences the embeddings of their pictures and sounds: those that it has kept, by their content, or else new
// ones. The scheduler asks before it plans a sequence's rows. Encoders run for a short while before each step, so that
// a large picture slows other requests down and does not stop them.

#include <list>
#include <map>

#include "base/stopwatch.h"
#include "engine/encoder_team.h"
#include "engine/sequence.h"

namespace nybble {

// Only the engine's thread may call it.
class EncoderCache {
 public:
  // It keeps the outputs that were used last, up to `max_tokens`, beside those that sequences hold.
  EncoderCache(std::vector<EncoderPlan> plans, Platform platform, int max_tokens)
      : plans_(std::move(plans)), platform_(std::move(platform)), max_tokens_(max_tokens) {}

  void load(const KernelLoader& loader, Runner& model) { team_.emplace(std::move(plans_), platform_, loader, model); }
  bool takes(Modality modality) const { return team_->takes(modality); }

  // All calls of await() until the next of this work for about `seconds` in all, and for one stage at least.
  void set_patience(double seconds);
  // Whether the sequence has the embeddings for its next so many rows.
  bool await(Sequence& sequence, int rows);
  // Since set_patience().
  bool has_worked() const { return clock_.has_value(); }
  // Inputs that have gone through an encoder since the start.
  uint64_t encoded() const { return encoded_; }
  void clear();

 private:
  struct Entry {
    MediaKey key;
    int tokens;
    std::shared_ptr<const Embeddings> embeddings;
  };
  // It lives while a sequence waits for it.
  using Work = std::weak_ptr<Encoding>;

  std::shared_ptr<Encoding> find(const SequenceMedia& media);
  void start_batch(const std::shared_ptr<Encoding>& wanted);
  void advance(const std::shared_ptr<Encoding>& wanted);
  void keep(const Encoding& encoding);

  std::vector<EncoderPlan> plans_;  // until they are loaded
  Platform platform_;
  int max_tokens_;
  std::optional<EncoderTeam> team_;
  std::list<Entry> entries_;  // the one that was used last comes last
  std::map<MediaKey, std::list<Entry>::iterator> by_key_;
  int64_t kept_tokens_ = 0;
  std::map<MediaKey, Work> unfinished_;
  std::vector<Work> running_;  // a batch
  double patience_ = 0;
  std::optional<Stopwatch> clock_;
  uint64_t encoded_ = 0;
};

}  // namespace nybble
