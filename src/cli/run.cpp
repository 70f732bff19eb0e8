#include <unistd.h>

#include <cstdio>
#include <iostream>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "base/json_value.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/stopwatch.h"
#include "base/terminal.h"
#include "cli/commands.h"
#include "engine/engine.h"
#include "engine/generation_config.h"
#include "text/reply/end_tokens.h"
#include "text/reply/reply_splitter.h"
#include "text/template/chat_prompt.h"

namespace nybble::cli {
namespace {

SamplingParams sampling_for(const GenerationConfig& generation, const Tokenizer& tokenizer, const RunOptions& options) {
  SamplingParams sampling = generation.defaults;
  // As in transformers, a model that asks for no sampling is greedy. But whoever gives a filter or a seed expects it.
  if (!generation.asks_for_sampling) sampling.temperature = 0;
  if (sampling.temperature == 0 && (options.top_k || options.top_p || options.min_p || options.seed))
    sampling.temperature = 1;
  sampling.temperature = options.temperature.value_or(sampling.temperature);
  sampling.top_k = options.top_k.value_or(sampling.top_k);
  sampling.top_p = options.top_p.value_or(sampling.top_p);
  sampling.min_p = options.min_p.value_or(sampling.min_p);
  sampling.repetition_penalty = options.repetition_penalty.value_or(sampling.repetition_penalty);
  sampling.presence_penalty = options.presence_penalty.value_or(sampling.presence_penalty);
  sampling.frequency_penalty = options.frequency_penalty.value_or(sampling.frequency_penalty);
  sampling.seed = options.seed;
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

class Conversation {
 public:
  Conversation(const std::filesystem::path& folder, const GenerationConfig& generation, const RunOptions& options)
      : tokenizer_(Tokenizer::load(folder)),
        template_(template_for(folder, options)),
        sampling_(sampling_for(generation, tokenizer_, options)),
        stop_(options.stop.empty() ? generation.stop_strings : options.stop) {
    if (options.system && !template_) fail("--system needs a chat template");
    if (options.system) request_["messages"].push_back({{"role", "system"}, {"content", *options.system}});
    if (options.reasoning_effort) {
      if (!template_ || !template_->reads("reasoning_effort")) {
        fail("--reasoning-effort needs a chat template that uses reasoning_effort, as that of gpt-oss does");
      }
      request_["reasoning_effort"] = *options.reasoning_effort;
    }
  }

  // Streams the reply, and keeps its answer. After a failure the conversation is as it was.
  void answer(Engine& engine, const std::string& text) {
    Json request = request_;
    Json& messages = request["messages"];
    messages.push_back({{"role", "user"}, {"content", text}});
    ChatPrompt prompt =
        template_ ? make_chat_prompt(*template_, tokenizer_, request) : ChatPrompt{tokenizer_.encode(text, true)};
    if (prompt.omits_instructions) fail("--system needs a chat template that shows a system message");
    messages.push_back({{"role", "assistant"}, {"content", stream(engine, std::move(prompt))}});
    request_ = std::move(request);
  }

 private:
  std::string stream(Engine& engine, ChatPrompt prompt) const {
    const size_t prompt_tokens = prompt.tokens.size();
    ReplySplitter splitter =
        template_ ? ReplySplitter(tokenizer_, stop_, prompt.reply_opening) : ReplySplitter(tokenizer_, stop_);
    ReplyPrinter printer;
    const Stopwatch clock;
    engine.add({std::move(prompt.tokens), sampling_});
    int tokens = 0;
    double first = 0;
    double last = 0;
    Finish finish = Finish::kNotYet;
    while (engine.busy()) {
      for (const Output& output : engine.step()) {
        if (output.finish == Finish::kError) {
          printer.end_reasoning();
          throw Error(output.error);
        }
        last = clock.seconds();
        if (tokens++ == 0) first = last;
        finish = output.finish;
        if (finish != Finish::kStop) printer.show(splitter.push(output.token.value()));
        if (splitter.stopped()) {
          engine.cancel(output.request);
          finish = Finish::kStop;
          break;
        }
      }
    }
    using enum ReplySplitter::Ending;
    printer.show(splitter.finish(finish == Finish::kStop ? kEndOfTurn : kCutShort));
    printer.end_reasoning();
    print("\n");
    if (finish == Finish::kLength && tokens != sampling_.max_tokens) {
      notice("the reply ended because the context of {} tokens is full", engine.max_context());
    }
    std::string speed = fmt::format("prompt: {} tokens, {:.0f} tokens/s; reply: {} token", prompt_tokens,
                                    prompt_tokens / first, tokens);
    if (tokens > 1) speed += fmt::format("s, {:.1f} tokens/s", (tokens - 1) / (last - first));
    fmt::print(stderr, "[{}]\n", speed);
    return printer.answer();
  }

  Tokenizer tokenizer_;
  std::optional<ChatTemplate> template_;
  SamplingParams sampling_;
  std::vector<std::string> stop_;
  Json request_ = {{"messages", Json::array()}};
};

// A line is a message. At a terminal, a message that fails does not end the chat.
void chat(Conversation& conversation, Engine& engine) {
  const bool interactive = ::isatty(STDIN_FILENO) != 0;
  if (interactive) fmt::print(stderr, "Type a message; Ctrl-D ends the chat.\n");
  for (std::string line;;) {
    if (interactive) fmt::print(stderr, "> ");
    if (!std::getline(std::cin, line)) break;
    if (line.ends_with('\r')) line.pop_back();
    if (line.empty()) continue;
    try {
      conversation.answer(engine, line);
    } catch (const Error& error) {
      if (!interactive) throw;
      log_line("error", error.what());
    }
  }
  if (interactive) fmt::print(stderr, "\n");
}

}  // namespace

void run(const ModelOptions& model, const RunOptions& options) {
  const EngineOptions engine_options = model.resolved();
  const Platform platform = model.platform();
  const std::filesystem::path folder =
      model.fetch_to_run(Fetch::kText, platform, engine_options, [](const auto& text) { Tokenizer::load(text); });
  Plan plan = make_plan(folder, platform, engine_options);
  const GenerationSources sources{.source = options.generation_config,
                                  .config_overrides = engine_options.checkpoint.config_overrides};
  Conversation conversation(folder, GenerationConfig::load(folder, sources), options);
  Engine engine(std::move(plan));
  if (options.prompt) {
    conversation.answer(engine, *options.prompt);
  } else {
    chat(conversation, engine);
  }
}

}  // namespace nybble::cli
