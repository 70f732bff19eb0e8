// write_texts(): `--calibration self`, for which no data set is needed.

#include "backends/registry/registry.h"
#include "base/error.h"
#include "base/integers.h"
#include "base/json_value.h"
#include "base/log.h"
#include "base/stopwatch.h"
#include "engine/engine.h"
#include "text/template/chat_template.h"
#include "text/tokenizer/tokenizer.h"
#include "tools/calibration/texts.h"

namespace nybble {
namespace {

// What the template writes before a user's first words. A model that goes on from there asks a question of its own, and
// then answers it.
std::vector<int32_t> chat_opening(const std::filesystem::path& folder, const Tokenizer& tokenizer) {
  constexpr std::string_view kWords = "QUESTION";
  try {
    const std::optional<ChatTemplate> chat = ChatTemplate::load(folder);
    if (!chat) return {};
    const Json message = {{"role", "user"}, {"content", kWords}};
    Prompt prompt = chat->render({{"messages", Json::array({message})}});
    prompt.erase(std::ranges::find(prompt, kWords, &PromptSpan::text), prompt.end());
    return tokenizer.encode(prompt);
  } catch (const Error& error) {
    notice("the model writes no conversations, since its chat template fails: {}", error.what());
    return {};
  }
}

class Openings {
 public:
  explicit Openings(const TextRequest& request) : vocabulary_(request.vocabulary) {
    const auto is_there = [&](const char* name) { return std::filesystem::exists(request.model_folder / name); };
    if (!is_there("tokenizer.json") && !is_there("tiktoken.model") && !is_there("tekken.json")) return;
    const Tokenizer tokenizer = Tokenizer::load(request.model_folder);
    plain_ = opening_of(tokenizer);
    chat_ = chat_opening(request.model_folder, tokenizer);
    for (int32_t id = 0; id < std::min(vocabulary_, tokenizer.size()); ++id) {
      const std::string_view word = tokenizer.token_bytes(id);
      if (word.size() > 2 && word[0] >= 'A' && word[0] <= 'Z' && word[1] >= 'a' && word[1] <= 'z') words_.push_back(id);
    }
  }

  // Plain text starts with a random word, which spreads it over many subjects.
  std::vector<int32_t> of(int index, int length) const {
    if (index % 2 == 1 && !chat_.empty() && std::ssize(chat_) < length / 2) return chat_;
    std::vector<int32_t> tokens = plain_;
    const uint64_t bits = random_bits(2, index);
    tokens.push_back(words_.empty() ? static_cast<int32_t>(bits % vocabulary_) : words_[bits % words_.size()]);
    return tokens;
  }

 private:
  int vocabulary_;
  std::vector<int32_t> plain_;
  std::vector<int32_t> chat_;
  std::vector<int32_t> words_;
};

}  // namespace

Texts write_texts(const EngineOptions& floats, const TextRequest& request, bool may_use_gpu) {
  constexpr int kMostAtOnce = 128;
  constexpr double kSecondsBetweenNotes = 10;
  const int length = std::min(request.sequence_length, std::max(request.calibration_tokens, request.held_out_tokens));
  const int held_out = ceil_div(request.held_out_tokens, length);
  const int count = held_out + ceil_div(request.calibration_tokens, length);
  // int8 samples much the same text, in half the time and memory.
  EngineOptions options = floats;
  options.checkpoint.quantization = "int8";
  options.longest_sequence = length;
  options.max_num_seqs = std::min(count, kMostAtOnce);
  const Openings openings(request);
  notice("the model writes {} tokens", count * length);
  Platform platform = detect_platform(may_use_gpu ? "cuda" : "cpu");
  if (may_use_gpu && !draft_plan(request.model_folder, platform, options).fits()) platform = detect_platform("cpu");
  Engine engine(make_plan(request.model_folder, platform, options));

  Sequences sequences;
  for (int index = 0; index < count; ++index) {
    const std::vector<int32_t>& prompt = sequences.emplace_back(openings.of(index, length));
    engine.add({.prompt = prompt, .sampling = {.seed = index, .max_tokens = length - std::ssize(prompt)}});
  }
  for (Stopwatch clock; engine.busy();) {
    for (const Output& output : engine.step()) {
      if (output.finish == Finish::kError) throw Error(output.error);
      if (output.token) sequences.at(output.request).push_back(*output.token);
    }
    if (clock.seconds() < kSecondsBetweenNotes) continue;
    notice("{}% of them are written", int64_t{100} * count_tokens(sequences) / (count * length));
    clock = {};
  }
  return {{sequences.begin() + held_out, sequences.end()}, {sequences.begin(), sequences.begin() + held_out}};
}

}  // namespace nybble
