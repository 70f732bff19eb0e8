// `nybble run`: answers one prompt, each line of a pipe, or a person at a terminal.

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <iostream>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "cli/chat.h"
#include "cli/line_editor.h"
#include "ops/device_error.h"
#include "options/values.h"

namespace nybble::cli {
namespace {

constexpr const char* kChatHelp =
    R"(  /system TEXT   Set the system message; with no text, remove it
  /clear         Forget the turns so far
  /save FILE     Write the messages as JSON
  /exit          End the chat, as Ctrl-D does
Alt-Enter, or a backslash at the end of a line, adds a line. Pasted text stays
one message. Up and Ctrl-R recall earlier input. Ctrl-C stops a reply. To send
a message that looks like a command, put a space before it.
)";

std::atomic<bool> wants_stop = false;  // Ctrl-C sets it, in a chat at a terminal

struct ChatCommand {
  std::string name;
  std::string argument;
};

// A path such as /etc/hosts starts a message, and no command.
std::optional<ChatCommand> as_command(const std::string& input) {
  const std::string word = input.substr(0, input.find_first_of(" \t\n"));
  if (!word.starts_with('/') || word.find_first_not_of("abcdefghijklmnopqrstuvwxyz?", 1) != std::string::npos)
    return std::nullopt;
  return ChatCommand{word, std::string(options::trim(std::string_view(input).substr(word.size())))};
}

void obey(const ChatCommand& command, Chat& chat) {
  const auto& [name, argument] = command;
  if (name == "/system") {
    chat.set_system(argument.empty() ? std::nullopt : std::optional(argument));
    notice("the system message is {}", argument.empty() ? "removed" : "set");
  } else if (name == "/clear") {
    chat.clear();
    notice("the turns are forgotten");
  } else if (name == "/save") {
    if (argument.empty()) fail("/save needs the name of a file");
    chat.save(expand_home(argument));
    notice("saved to {}", argument);
  } else if (name == "/help" || name == "/?") {
    std::fputs(kChatHelp, stderr);
  } else {
    fail("there is no command {}; /help lists them", name);
  }
}

// A message or a command that fails does not end the chat.
void chat_at_terminal(Chat& chat, Engine& engine, LineEditor& editor) {
  std::signal(SIGINT, [](int) { wants_stop = true; });
  std::fputs("Type a message, or /help. Ctrl-C stops a reply, and Ctrl-D ends the chat.\n", stderr);
  while (const std::optional<std::string> input = editor.read()) {
    if (options::trim(*input).empty()) continue;
    const std::optional<ChatCommand> command = as_command(*input);
    if (command && command->name == "/exit") return;
    wants_stop = false;
    try {
      command ? obey(*command, chat) : chat.answer(engine, *input, wants_stop);
    } catch (const DeviceError&) {
      throw;
    } catch (const Error& error) {
      if (engine.lost_rank()) throw;
      log_line("error", error.what());
      if (engine.busy()) engine.abandon();
    }
  }
}

void answer_lines(Chat& chat, Engine& engine) {
  for (std::string line; std::getline(std::cin, line);) {
    if (line.ends_with('\r')) line.pop_back();
    if (!line.empty()) chat.answer(engine, line, wants_stop);
  }
}

}  // namespace

void run(const ModelOptions& model, const RunOptions& options) {
  EngineOptions engine_options = model.resolved();
  engine_options.prefix_caching = !options.prompt;  // each turn's prompt starts with the last one's
  engine_options.media.is_wanted = !options.images.empty() || !options.sounds.empty();
  const Platform platform = model.platform();
  const std::filesystem::path folder =
      model.fetch_to_run(Fetch::kText, platform, engine_options, [](const auto& text) { Tokenizer::load(text); });
  Plan plan = make_plan(folder, platform, engine_options);
  const GenerationSources sources{.source = options.generation_config,
                                  .config_overrides = engine_options.checkpoint.config_overrides};
  Chat chat(folder, GenerationConfig::load(folder, sources), options);
  const ServedMedia media = ServedMedia::of(plan);
  for (const std::string& file : options.images) chat.attach(media, Modality::kImage, file);
  for (const std::string& file : options.sounds) chat.attach(media, Modality::kAudio, file);
  Engine engine(std::move(plan));
  if (options.prompt) return chat.answer(engine, *options.prompt, wants_stop);
  if (::isatty(STDIN_FILENO) == 0) return answer_lines(chat, engine);
  LineEditor editor(options.history_file);
  chat_at_terminal(chat, engine, editor);
}

}  // namespace nybble::cli
