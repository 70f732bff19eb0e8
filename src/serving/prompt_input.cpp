#include "serving/prompt_input.h"

#include <algorithm>

#include "base/json_value.h"
#include "checkpoint/config.h"
#include "serving/job.h"
#include "serving/request_fields.h"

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
void truncate(const ServedModel& model, const Setting& body, int reply_tokens, PromptInput& prompt) {
  const Setting limit = body["truncate_prompt_tokens"];
  const bool cuts_end = body["truncation_side"] && is_one_of(body["truncation_side"], {"right"}, {"left"});
  if (!limit) return;
  int64_t kept = limit.is_string() ? parse_whole_number(limit.as<std::string>(), limit) : limit.as<int64_t>();
  if (kept == -1) kept = model.limits.context - reply_tokens;
  if (kept < 1) limit.reject("must leave at least one token");
  if (std::ssize(prompt.tokens) <= kept) return;
  const Frame frame = frame_of(model, prompt);
  const int64_t head =
      cuts_end ? std::max(kept - frame.after, std::min(frame.before, kept)) : std::min(frame.before, kept);
  prompt.tokens.erase(prompt.tokens.begin() + head, prompt.tokens.end() - (kept - head));
  prompt.tokens.shrink_to_fit();
  prompt.text.clear();
  if (cuts_end) prompt.reply_opening.clear();
}

}  // namespace

std::vector<PromptInput> read_prompts(const ServedModel& model, const Setting& prompt, bool add_special_tokens) {
  if (prompt.json().empty()) prompt.reject(prompt ? "is empty" : "is missing");
  if (prompt.is_array() && prompt.json().front().is_number())
    return {{.tokens = read_token_ids(prompt), .came_as_ids = true}};
  if (prompt.json().size() > kMaxChoicesOfRequest)
    prompt.reject(fmt::format("may hold {} prompts", kMaxChoicesOfRequest));
  std::vector<PromptInput> prompts;
  for (const Setting& item : prompt.items()) {
    PromptInput& input = prompts.emplace_back();
    input.came_as_ids = item.is_array();
    if (!item.is_array()) input.text = item.as<std::string>();
    input.tokens =
        item.is_array() ? read_token_ids(item) : model.require_tokenizer().encode(input.text, add_special_tokens);
  }
  if (prompts.size() != prompt.json().size()) prompt.reject("holds a null");
  return prompts;
}

void fit_prompt(const ServedModel& model, const Setting& body, int reply_tokens, PromptInput& prompt) {
  truncate(model, body, reply_tokens, prompt);
  if (std::ssize(prompt.tokens) + reply_tokens <= model.limits.context) return;
  // Clients know this error by its first words.
  fail("This model's maximum context length is {} tokens, but the prompt has {} and the reply needs {}.",
       model.limits.context, prompt.tokens.size(), reply_tokens);
}

}  // namespace nybble
