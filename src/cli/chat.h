#pragma once

// The conversation of `nybble run`: its turns, the prompt that fits them into the context, and the printing of each
// reply. run.cpp feeds it messages.

#include <atomic>
#include <filesystem>

#include "cli/commands.h"
#include "engine/engine.h"
#include "engine/generation_config.h"
#include "serving/media_prompt.h"

namespace nybble::cli {

class Chat {
 public:
  Chat(const std::filesystem::path& folder, const GenerationConfig& generation, const RunOptions& options);

  // Decodes a file for the next message. `media` must outlive the chat.
  void attach(const ServedMedia& media, Modality modality, const std::string& file);
  // Streams the reply until it ends or `stop` is set, and keeps its answer. After a failure the chat is as it was.
  void answer(Engine& engine, const std::string& text, const std::atomic<bool>& stop);
  // Fails unless the template would show it.
  void set_system(std::optional<std::string> text);
  // Forgets the turns, and keeps the system message.
  void clear();
  // All messages, trimmed ones too but without pictures and sounds, as the body of a chat completion.
  void save(const std::filesystem::path& file) const;

 private:
  struct Turn {
    std::string question;
    std::string answer;
    std::vector<MediaItem> items;
  };
  struct Rendered : ChatPrompt {
    std::vector<MediaSpan> media;
  };

  Json messages(const std::optional<std::string>& system, size_t first_turn, bool with_marks) const;
  Rendered render(const std::optional<std::string>& system, size_t first_turn, const std::string& question) const;
  // The first turn to keep, once the prompt has passed `limit` tokens.
  size_t trim(const std::string& question, size_t limit) const;
  // Nothing, if it was stopped before any answer came.
  std::optional<std::string> stream(Engine& engine, Rendered prompt, const std::atomic<bool>& stop) const;

  Tokenizer tokenizer_;
  std::optional<ChatTemplate> template_;
  SamplingParams sampling_;
  std::vector<std::string> stop_strings_;
  std::optional<std::string> reasoning_effort_;
  std::optional<std::string> system_;
  std::vector<Turn> turns_;
  std::vector<MediaItem> attached_;  // for the next turn
  size_t first_turn_ = 0;            // those before it no longer fit the context
};

}  // namespace nybble::cli
