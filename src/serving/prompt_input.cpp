#include "serving/prompt_input.h"

#include <algorithm>

#include "serving/request_error.h"

namespace nybble {
namespace {

// Counts of the tokens at the ends of a prompt that the tokenizer or the template put around its text.
struct Frame {
  int64_t before = 0;
  int64_t after = 0;
};

Frame frame_of(const ServedModel& model, const PromptInput& prompt) {
  if (prompt.came_as_ids) return {};
  const Tokenizer& tokenizer = model.require_tokenizer();
  const std::vector<int32_t> added = tokenizer.encode("", true);
  const auto rest = std::ranges::mismatch(added, prompt.tokens).in1;
  const std::span<const int32_t> suffix(rest, added.end());
  Frame frame{rest - added.begin()};
  if (added.size() <= prompt.tokens.size() && std::ranges::equal(suffix, std::span(prompt.tokens).last(suffix.size())))
    frame.after = std::ssize(suffix);
  const AddedToken* start = model.tokenizer_settings.named("bos_token");
  if (frame.before == 0 && start != nullptr && tokenizer.find(start->content) == prompt.tokens.front())
    frame.before = 1;
  return frame;
}

// A model that loses its BOS answers nonsense, so only the text between the special tokens is cut.
void truncate(const ServedModel& model, const Truncation& truncation, int reply_tokens, PromptInput& prompt) {
  if (!truncation.fits_context && !truncation.max_tokens) return;
  const bool cuts_end = truncation.cuts_end;
  const int64_t kept = truncation.fits_context ? model.limits.context - reply_tokens : *truncation.max_tokens;
  if (kept < 1) fail("the prompt cannot be truncated, since the reply leaves no room for even one token of it");
  if (std::ssize(prompt.tokens) <= kept) return;
  Frame frame = frame_of(model, prompt);
  frame.after = std::max<int64_t>(frame.after, truncation.kept_at_end);
  const int64_t head =
      cuts_end ? std::max(kept - frame.after, std::min(frame.before, kept)) : std::min(frame.before, kept);
  // Pictures and sounds go with their tokens, but none can lose a part.
  const int64_t cut = std::ssize(prompt.tokens) - kept;
  std::erase_if(prompt.media, [&](const MediaSpan& span) {
    return span.position >= head && span.position + span.input->tokens <= head + cut;
  });
  for (MediaSpan& span : prompt.media) {
    if (span.position + span.input->tokens <= head) continue;
    if (span.position < head + cut) fail("the prompt cannot be truncated, since that would cut an image or a sound");
    span.position -= static_cast<int>(cut);
  }
  prompt.tokens.erase(prompt.tokens.begin() + head, prompt.tokens.end() - (kept - head));
  prompt.tokens.shrink_to_fit();
  prompt.text.clear();
  if (cuts_end) prompt.reply_opening.clear();
}

}  // namespace

void fit_prompt(const ServedModel& model, const Truncation& truncation, int reply_tokens, PromptInput& prompt) {
  truncate(model, truncation, reply_tokens, prompt);
  if (std::ssize(prompt.tokens) + reply_tokens <= model.limits.context) return;
  // Clients know this error by its first words.
  throw RequestError(
      RequestError::Kind::kContextFull,
      fmt::format("This model's maximum context length is {} tokens, but the prompt has {}{}.", model.limits.context,
                  prompt.tokens.size(), reply_tokens > 0 ? fmt::format(" and the reply needs {}", reply_tokens) : ""));
}

}  // namespace nybble
