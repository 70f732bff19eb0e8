#include "engine/sequence.h"

#include <algorithm>

namespace nybble {

Sequence::Sequence(uint64_t own_id, Request own_request, uint64_t own_seed, const StepLimits& limits)
    : id(own_id),
      request(std::move(own_request)),
      seed(own_seed),
      tokens(std::move(request.prompt)),
      prompt_length(static_cast<int>(tokens.size())),
      max_length(prompt_length +
                 std::min(limits.context - prompt_length, request.sampling.max_tokens.value_or(limits.context))),
      media(media_of_sequence(request.media, request.cache_salt)) {
  if (request.pool == Pool::kLast) scored = prompt_length - 1;
  if (!request.constraint) return;
  masks = std::make_shared<Masks>();
  masks->constraint = std::move(request.constraint);
}

void Sequence::prepare_sampling(const StepLimits& limits) {
  if (!seen.empty()) return;
  SamplingParams& params = request.sampling;
  std::ranges::sort(params.stop_token_ids);
  for (const int32_t token : params.stop_token_ids) {
    if (params.min_tokens > 0 && token >= 0 && token < limits.vocabulary) seen[token] = {token, -1};
  }
  for (const auto& [token, bias] : params.logit_bias) seen[token] = {token, -1, bias};
  for (const int32_t token : params.banned_tokens) seen[token] = {token, -1, kBannedLogit};
  if (!params.penalizes()) return;
  for (const int32_t token : tokens) seen[token] = {token, 0, seen[token].bias};
}

int Sequence::first_unscored() const {
  const int end = !request.generates() ? prompt_length : (request.sampling.prompt_logprobs ? prompt_length - 1 : 0);
  return scored < end ? scored : std::numeric_limits<int>::max();
}

int Sequence::room_for_drafts(int most) const {
  const bool decodes = !finished && length() > prompt_length && computed == length() - 1;
  return decodes ? std::clamp(max_length - length() - 1, 0, most) : 0;
}

SamplingRow Sequence::plain_sampling(int after_drafts) const {
  // Dividing by less would overflow, and could not change the draw. More noise could undo a mask.
  constexpr float kColdest = 1e-5F;
  constexpr float kHottest = 1e6F;
  const SamplingParams& params = request.sampling;
  return {.temperature = params.temperature < kColdest ? 0 : std::min(params.temperature, kHottest),
          .min_p = params.min_p,
          .top_k = std::max(params.top_k, 0),
          .top_p = params.top_p,
          .noise_key = random_bits(mix_bits(seed), length() + after_drafts)};
}

SamplingRow Sequence::sampling_row(Step& step, int after_drafts) const {
  // A stronger penalty could overflow a logit, or push it under a banned one, and would draw the same token.
  constexpr float kStrongestPenalty = 1e15F;
  const SamplingParams& params = request.sampling;
  const int first_seen = static_cast<int>(step.seen.size());
  const bool too_soon = length() + after_drafts - prompt_length < params.min_tokens;
  for (const auto& [token, entry] : seen) {
    step.seen.push_back(entry);
    if (too_soon && std::ranges::binary_search(params.stop_token_ids, token)) step.seen.back().bias = kBannedLogit;
  }
  for (const int32_t draft : std::span(drafts).first(params.penalizes() ? after_drafts : 0)) {
    if (draft < 0) {
      step.seen.push_back({draft});
      continue;
    }
    auto entry = std::ranges::find(step.seen.begin() + first_seen, step.seen.end(), draft, &SeenToken::token);
    if (entry == step.seen.end()) entry = step.seen.insert(entry, {draft});
    *entry = entry->generated_again();
  }
  if (params.penalizes() && awaited > 0) step.seen.push_back({token_sampled_before(last_output)});
  SamplingRow row = plain_sampling(after_drafts);
  row.repetition_penalty = std::clamp(params.repetition_penalty, 1 / kStrongestPenalty, kStrongestPenalty);
  row.presence_penalty = params.presence_penalty;
  row.frequency_penalty = params.frequency_penalty;
  row.seen = {first_seen, static_cast<int>(step.seen.size())};
  row.logprobs = params.logprobs.value_or(-1);
  const auto add_words = [&](const auto& words) {
    step.masks.insert(step.masks.end(), words.begin(), words.end());
    return static_cast<int>(step.masks.size() - words.size());
  };
  if (params.logprobs && !params.logprob_token_ids.empty()) {
    row.logprobs = static_cast<int>(params.logprob_token_ids.size());
    row.listed = add_words(params.logprob_token_ids);
  }
  if (masks && !masks->rows[after_drafts].empty()) row.mask = add_words(masks->rows[after_drafts]);
  return row;
}

void Sequence::accept(int32_t token) {
  tokens.push_back(token);
  --awaited;
  if (!request.sampling.penalizes()) return;
  SeenToken& entry = seen.try_emplace(token, SeenToken{token}).first->second;
  entry = entry.generated_again();
}

std::span<SequenceMedia> Sequence::media_in(Range positions) {
  const auto first = std::ranges::partition_point(
      media, [&](const SequenceMedia& one) { return one.positions.end <= positions.begin; });
  return {first, std::find_if(first, media.end(),
                              [&](const SequenceMedia& one) { return one.positions.begin >= positions.end; })};
}

int Sequence::rope_shift(int position) const {
  const auto next =
      std::ranges::partition_point(media, [&](const SequenceMedia& one) { return one.positions.end <= position; });
  return next == media.begin() ? 0 : std::prev(next)->shift_after;
}

// The secret keeps anyone from making up a prompt whose key is that of another.
void Sequence::extend_keys(const PageKey& secret) {
  for (size_t first = keys.size() * kPageTokens;
       first + kPageTokens <= tokens.size() && std::ssize(keys) < shareable_pages; first += kPageTokens) {
    const uint64_t adapted = request.adapter ? request.adapter->digest : 0;
    PageKey key = keys.empty() ? PageKey{random_bits(secret[0], adapted), random_bits(secret[1], request.cache_salt)}
                               : keys.back();
    const auto mix_in = [&](uint64_t word) {
      key[0] = mix_bits(key[0] + key[1] + word);
      key[1] = mix_bits(key[1] ^ secret[0]) + key[0];
    };
    for (const int32_t token : std::span(tokens).subspan(first, kPageTokens)) mix_in(token);
    // All pictures of one size have the same tokens.
    for (const SequenceMedia& one : media_in({static_cast<int>(first), static_cast<int>(first) + kPageTokens})) {
      for (const uint64_t word : {one.input->digest[0], one.input->digest[1], uint64_t{1} * one.positions.begin})
        mix_in(word);
    }
    keys.push_back(key);
  }
}

}  // namespace nybble
