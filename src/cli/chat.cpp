#include "cli/chat.h"

#include <unistd.h>

#include <cstdio>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "base/json_value.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/stopwatch.h"
#include "base/terminal.h"
#include "text/reply/end_tokens.h"
#include "text/reply/reply_splitter.h"

namespace nybble::cli {
namespace {

SamplingParams sampling_for(const GenerationConfig& generation, const Tokenizer& tokenizer, const RunOptions& options) {
  const Sampling& asked = options.sampling;
  SamplingParams defaults = generation.defaults;
  // As in transformers, a model that asks for no sampling is greedy. But whoever gives a filter or a seed expects it.
  if (!generation.asks_for_sampling) defaults.temperature = 0;
  if (defaults.temperature == 0 && (asked.top_k || asked.top_p || asked.min_p || asked.seed)) defaults.temperature = 1;
  SamplingParams sampling = asked.over(std::move(defaults));
  if (options.max_tokens) sampling.max_tokens = options.max_tokens;
  sampling.min_tokens = std::min(sampling.min_tokens, sampling.max_tokens.value_or(sampling.min_tokens));
  sampling.stop_token_ids = end_tokens(tokenizer, generation.end_tokens);
  sampling.validate();
  return sampling;
}

std::optional<ChatTemplate> template_for(const std::filesystem::path& folder, const RunOptions& options) {
  if (options.raw) return std::nullopt;
  if (!options.chat_template.empty()) return ChatTemplate::load(folder, read_text_file(options.chat_template));
  std::optional<ChatTemplate> own = ChatTemplate::load(folder);
  if (!own) notice("the model has no chat template, so it continues the prompt as it is");
  return own;
}

std::string after_marks(const std::vector<MediaItem>& items, const std::string& text) {
  std::string marks;
  for (const MediaItem& item : items) marks += item.mark;
  return marks + text;
}

// Keeps reasoning off standard output, so that a pipe gets the answer alone.
class ReplyPrinter {
 public:
  void show(const ReplyText& text) {
    if (!text.reasoning.empty()) {
      // Each piece restores the terminal, since Ctrl-C may come at any time.
      fmt::print(stderr, "{}{}{}", dim_ ? "\033[2m" : "",
                 terminal_ ? escape_for_terminal(text.reasoning) : text.reasoning, dim_ ? "\033[0m" : "");
      inside_line_ = !text.reasoning.ends_with('\n');
    }
    if (text.answer.empty()) return;
    end_reasoning();
    print(text.answer);
    answer_ += text.answer;
  }

  void end_reasoning() {
    if (std::exchange(inside_line_, false)) fmt::print(stderr, "\n");
  }

  const std::string& answer() const { return answer_; }

 private:
  bool terminal_ = ::isatty(STDERR_FILENO) != 0;
  bool dim_ = terminal_ && environment_variable("NO_COLOR").value_or("").empty();
  bool inside_line_ = false;
  std::string answer_;
};

// Times one reply. The prompt's rate is over the tokens that were computed, and the reply's over all but its first.
class ReplyMeter {
 public:
  explicit ReplyMeter(size_t prompt_tokens) : prompt_tokens_(prompt_tokens) {}

  void count(const Output& output) {
    last_ = clock_.seconds();
    if (tokens_++ > 0) return;
    first_ = last_;
    cached_tokens_ = output.cached_tokens;
  }

  int tokens() const { return tokens_; }

  std::string text() const {
    std::string line = fmt::format("prompt: {} tokens", prompt_tokens_);
    if (cached_tokens_ > 0) line += fmt::format(", {} cached", cached_tokens_);
    if (tokens_ == 0) return line;
    line += fmt::format(", {:.0f} tokens/s; reply: {} token", (prompt_tokens_ - cached_tokens_) / first_, tokens_);
    return tokens_ == 1 ? line : line + fmt::format("s, {:.1f} tokens/s", (tokens_ - 1) / (last_ - first_));
  }

 private:
  Stopwatch clock_;
  size_t prompt_tokens_;
  int cached_tokens_ = 0;
  int tokens_ = 0;
  double first_ = 0;
  double last_ = 0;
};

}  // namespace

Chat::Chat(const std::filesystem::path& folder, const GenerationConfig& generation, const RunOptions& options)
    : tokenizer_(Tokenizer::load(folder)),
      template_(template_for(folder, options)),
      sampling_(sampling_for(generation, tokenizer_, options)),
      stop_strings_(options.stop.empty() ? generation.stop_strings : options.stop),
      reasoning_effort_(options.reasoning_effort),
      system_(options.system) {
  if (system_ && !template_) fail("--system needs a chat template");
  if (reasoning_effort_ && !(template_ && template_->reads("reasoning_effort")))
    fail("--reasoning-effort needs a chat template that uses reasoning_effort, as that of gpt-oss does");
}

void Chat::attach(const ServedMedia& media, Modality modality, const std::string& file) {
  const Processor* processor = media.processor_of(modality);
  if (processor == nullptr) fail("--{0} needs a model with an {0} encoder", to_string(modality));
  if (!template_) fail("--{} needs a chat template", to_string(modality));
  const std::string bytes = read_file(file);
  try {
    attached_.push_back({processor, processor->process(bytes, {}, [](uint64_t) {}), new_media_mark()});
  } catch (const Error& error) {
    fail("{}: {}", file, error.what());
  }
}

void Chat::answer(Engine& engine, const std::string& text, const std::atomic<bool>& stop) {
  const int context = engine.max_context();
  const size_t limit = context - std::min(context / 4, sampling_.max_tokens.value_or(context));
  size_t first_turn = first_turn_;
  Rendered prompt = render(system_, first_turn, text);
  if (prompt.omits_instructions) fail("--system needs a chat template that shows a system message");
  if (template_ && prompt.tokens.size() > limit) {
    first_turn = trim(text, limit);
    prompt = render(system_, first_turn, text);
  }
  if (first_turn > first_turn_ && std::ssize(prompt.tokens) < context) {
    notice("the context of {} tokens is nearly full, so the model no longer sees the first {} of {} turns", context,
           first_turn, turns_.size());
  }
  std::optional<std::string> reply = stream(engine, std::move(prompt), stop);
  if (reply) turns_.push_back({text, std::move(*reply), std::exchange(attached_, {})});
  first_turn_ = first_turn;
}

void Chat::set_system(std::optional<std::string> text) {
  if (text && (!template_ || render(text, turns_.size(), "?").omits_instructions))
    fail("/system needs a chat template that shows a system message");
  system_ = std::move(text);
}

void Chat::clear() {
  turns_.clear();
  first_turn_ = 0;
}

void Chat::save(const std::filesystem::path& file) const {
  const Json body = {{"messages", messages(system_, 0, false)}};
  AtomicFile saved(file);
  saved.write(body.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
  saved.commit();
}

Json Chat::messages(const std::optional<std::string>& system, size_t first_turn, bool with_marks) const {
  Json list = Json::array();
  if (system) list.push_back({{"role", "system"}, {"content", *system}});
  for (const Turn& turn : std::span(turns_).subspan(first_turn)) {
    list.push_back(
        {{"role", "user"}, {"content", with_marks ? after_marks(turn.items, turn.question) : turn.question}});
    list.push_back({{"role", "assistant"}, {"content", turn.answer}});
  }
  return list;
}

Chat::Rendered Chat::render(const std::optional<std::string>& system, size_t first_turn,
                            const std::string& question) const {
  if (!template_) return {{tokenizer_.encode(question, true)}};
  Json request = {{"messages", messages(system, first_turn, true)}};
  request["messages"].push_back({{"role", "user"}, {"content", after_marks(attached_, question)}});
  if (reasoning_effort_) request["reasoning_effort"] = *reasoning_effort_;
  std::vector<MediaItem> items = attached_;
  for (const Turn& turn : std::span(turns_).subspan(first_turn))
    items.insert(items.end(), turn.items.begin(), turn.items.end());
  std::vector<MediaSpan> media;
  ChatPrompt prompt = make_media_chat_prompt(*template_, tokenizer_, std::move(request), {}, items, media);
  if (prompt.omission && !items.empty() && !prompt.omits_instructions) fail("{}", *prompt.omission);
  return {std::move(prompt), std::move(media)};
}

// A trimmed prompt misses the prefix cache. Freeing half of the turns' room at once lets the next ones hit it again.
size_t Chat::trim(const std::string& question, size_t limit) const {
  const auto length_from = [&](size_t turn) { return render(system_, turn, question).tokens.size(); };
  const size_t target = (length_from(turns_.size()) + limit) / 2;
  size_t too_long = first_turn_;
  size_t fitting = turns_.size();
  while (too_long + 1 < fitting) {
    const size_t turn = (too_long + fitting) / 2;
    (length_from(turn) <= target ? fitting : too_long) = turn;
  }
  return fitting;
}

std::optional<std::string> Chat::stream(Engine& engine, Rendered prompt, const std::atomic<bool>& stop) const {
  ReplySplitter splitter = template_ ? ReplySplitter(tokenizer_, stop_strings_, prompt.reply_opening)
                                     : ReplySplitter(tokenizer_, stop_strings_);
  ReplyPrinter printer;
  ReplyMeter meter(prompt.tokens.size());
  const uint64_t request =
      engine.add({.prompt = std::move(prompt.tokens), .sampling = sampling_, .media = std::move(prompt.media)});
  Finish finish = Finish::kNotYet;
  while (finish == Finish::kNotYet && !stop) {
    for (const Output& output : engine.step()) {
      if (output.finish == Finish::kError) {
        printer.end_reasoning();
        throw Error(output.error);
      }
      meter.count(output);
      if (output.finish != Finish::kStop) printer.show(splitter.push(output.token.value()));
      finish = splitter.stopped() ? Finish::kStop : output.finish;
      if (finish != Finish::kNotYet) break;
    }
  }
  engine.cancel(request);
  while (engine.busy()) engine.step();  // a GPU is a step ahead

  using enum ReplySplitter::Ending;
  printer.show(splitter.finish(finish == Finish::kStop ? kEndOfTurn : kCutShort));
  printer.end_reasoning();
  print("\n");
  if (finish == Finish::kLength && meter.tokens() != sampling_.max_tokens)
    notice("the reply ended because the context of {} tokens is full", engine.max_context());
  fmt::print(stderr, "[{}{}]\n", finish == Finish::kNotYet ? "stopped; " : "", meter.text());
  if (finish == Finish::kNotYet && printer.answer().empty()) return std::nullopt;
  return printer.answer();
}

}  // namespace nybble::cli
