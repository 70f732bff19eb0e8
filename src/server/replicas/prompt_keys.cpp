#include "server/replicas/prompt_keys.h"

#include <algorithm>

#include "base/interruption.h"
#include "base/json_value.h"

namespace nybble::server {
namespace {

// A prefix ends with each message, since a chat's next turn repeats those whole. Others end at steps, for a long text
// that grows. The steps lengthen with the text, which bounds their number.
class KeyWriter {
 public:
  void add(const Json& value) {
    interruption_.step();
    if (value.is_string()) return add_bytes(value.get_ref<const std::string&>());
    if (value.is_number_unsigned()) {
      const auto token = value.get<uint32_t>();
      return add_bytes({reinterpret_cast<const char*>(&token), sizeof token});
    }
    if (!value.is_structured()) return;
    for (auto item = value.begin(); item != value.end(); ++item) {
      // Clients move marks of caching from turn to turn, and write one text now as a string and now as a typed part.
      const bool is_markup =
          value.is_object() && (item.key() == "role" || item.key() == "type" || item.key() == "cache_control");
      if (!is_markup) add(*item);
    }
  }

  // For what sets a prompt apart without being any of its text.
  void add_salt(const Json& value) {
    if (value.is_string()) mix(value.get_ref<const std::string&>());
  }

  void end_message() {
    if (!piece_.empty() && keys_.size() < kMaxMessages) end_piece();
  }

  std::vector<PromptKey> take() { return std::move(keys_); }

 private:
  static constexpr size_t kMaxMessages = 1024;
  static constexpr size_t kShortestStep = 128;  // about a page of KV

  void add_bytes(std::string_view text) {
    while (!text.empty()) {
      const size_t count = std::min(text.size(), next_step_ - bytes_);
      piece_ += text.substr(0, count);
      text.remove_prefix(count);
      bytes_ += count;
      if (bytes_ < next_step_) return;
      end_piece();
      next_step_ += std::max(kShortestStep, bytes_ / 64);
    }
  }

  void mix(std::string_view text) {
    constexpr uint64_t kOddMultiplier = 0x9E3779B97F4A7C15;
    hash_ = hash_ * kOddMultiplier + std::hash<std::string_view>()(text);
  }

  void end_piece() {
    mix(piece_);
    piece_.clear();
    keys_.push_back({hash_, bytes_});
  }

  std::vector<PromptKey> keys_;
  std::string piece_;  // since the last key
  uint64_t hash_ = 0;
  size_t bytes_ = 0;
  size_t next_step_ = kShortestStep;
  CheckEvery interruption_;
};

}  // namespace

std::vector<PromptKey> prompt_keys(const Json& body) {
  KeyWriter writer;
  for (const char* name : {"model", "cache_salt"}) {
    if (body.contains(name)) writer.add_salt(body[name]);
  }
  // In the order in which templates write them.
  for (const char* name : {"tools", "system", "instructions", "messages", "input", "prompt", "text", "input_ids"}) {
    if (!body.contains(name)) continue;
    const Json& field = body[name];
    if (field.is_string()) writer.add(field);
    for (size_t index = 0; field.is_array() && index < field.size(); ++index) {
      writer.add(field[index]);
      if (!field[index].is_number()) writer.end_message();
    }
    writer.end_message();
  }
  return writer.take();
}

}  // namespace nybble::server
