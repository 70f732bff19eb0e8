#pragma once

// The scheduler's record of one request: its tokens, how far they are computed, its KV pages and state slots, and its
// drafts. Only engine/ sees it.

#include <map>
#include <vector>

#include "base/stopwatch.h"
#include "cache/kv_pages.h"
#include "cache/state_slots.h"
#include "engine/masks.h"
#include "engine/request.h"
#include "engine/sequence_media.h"
#include "engine/speculation/ngram_index.h"

namespace nybble {

// A request while the engine works on it.
struct Sequence {
  Sequence(uint64_t own_id, Request own_request, uint64_t own_seed, const StepLimits& limits);

  int length() const { return static_cast<int>(tokens.size()) + awaited; }
  int rows_left() const { return length() - computed; }
  // Whether its logits must stay in place, or its next mask needs a token that is still on the device.
  bool waits_for_host() const { return request.reads_logits() || (awaited > 0 && masks); }
  // Positions from here on need an output of their own, up to the end of the prompt. Past the end if none does.
  int first_unscored() const;

  // How many drafts, up to `most`, its next step could use. None unless that step decodes.
  int room_for_drafts(int most) const;

  // Fills `seen`, once. That is put off until the sequence runs, since it can take more memory than the prompt.
  void prepare_sampling(const StepLimits& limits);
  // For the token after so many drafts, with no biases, penalties, mask or scores.
  SamplingRow plain_sampling(int after_drafts) const;
  // The same with all of those. Adds its seen tokens and its mask to the step. Any masks must be ready.
  SamplingRow sampling_row(Step& step, int after_drafts = 0) const;
  void accept(int32_t token);
  // Brings `keys` up to the tokens that are known, as far as their pages are shareable.
  void extend_keys(const PageKey& secret);
  // Those with a token among these positions.
  std::span<SequenceMedia> media_in(Range positions);
  // Of the text at this position.
  int rope_shift(int position) const;
  SnapshotKeys snapshot_keys() const { return {keys, shareable_pages, prompt_length}; }

  uint64_t id;
  Request request;
  uint64_t seed;
  std::vector<int32_t> tokens;  // the prompt and what has come back since
  int prompt_length;
  int max_length;
  std::vector<SequenceMedia> media;
  std::map<int32_t, SeenToken> seen;  // kept only for biases, bans and penalties
  std::shared_ptr<Masks> masks;       // null without a constraint

  bool repeats_prompt = false;  // of the choice before it
  int expected_rows = 0;        // that the cache did not hold when it was queued
  bool is_running = false;
  bool has_shared_prompt = false;  // with the choices that waited for it
  uint64_t last_step = 0;          // the last that had rows of it

  int computed = 0;     // tokens that planned steps have written to the cache
  int scored = 0;       // positions of the prompt whose logits planned steps report
  int awaited = 0;      // sampled tokens that are still on the device
  int last_output = 0;  // the output of the latest step that holds one
  AdapterUse adapter;   // while it runs
  PageTables pages;
  SequenceState state;
  std::vector<PageKey> keys;
  int shareable_pages = 0;
  int published_pages = 0;

  std::vector<int32_t> drafts;  // guesses at the tokens after the last; see Proposer::propose()
  int drafter_computed = 0;     // positions whose KV a drafter has written, the last maybe for drafts
  NgramIndex ngrams;

  std::vector<double> pooled;  // the sum of its outputs so far

  Stopwatch age;
  std::optional<double> queued_seconds;
  int cached_tokens = 0;
  bool finished = false;
};

}  // namespace nybble
