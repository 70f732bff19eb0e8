#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json_value.h"
#include "support/scratch_folder.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/unicode.h"

namespace nybble::test {

// Ids 0 to 255 are the bytes.
enum SmallToken { kAb = 256, kAbc, kSpaceA, kAa, kStart, kEnd, kThink, kSmallSize };

// How tokenizer.json spells bytes.
inline std::string spell(std::string_view bytes) {
  std::string spelling;
  for (const unsigned char byte : bytes) {
    const bool middle = byte >= 0x7F && byte <= 0xA0;
    append_utf8(spelling, byte <= ' ' ? 0x100 + byte : middle ? 0x121 + byte - 0x7F : byte == 0xAD ? 0x143 : byte);
  }
  return spelling;
}

inline nlohmann::json small_document() {
  nlohmann::json document = nlohmann::json::parse(R"({
    "added_tokens": [{"id": 260, "content": "<s>", "special": true, "normalized": false},
                     {"id": 261, "content": "</s>", "special": true, "normalized": true},
                     {"id": 262, "content": "<think>", "special": false, "normalized": false}],
    "normalizer": {"type": "NFC"},
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
    "post_processor": {"type": "TemplateProcessing",
                       "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
                       "special_tokens": {"<s>": {"ids": [260]}}},
    "decoder": {"type": "ByteLevel"},
    "model": {"type": "BPE", "vocab": {"ab": 256, "abc": 257, "Ġa": 258, "aa": 259},
              "merges": ["a b", "ab c", "Ġ a", "a a"]}})");
  for (int byte = 0; byte < 256; ++byte) document["model"]["vocab"][spell(std::string(1, byte))] = byte;
  return document;
}

inline Tokenizer load_text(std::string_view tokenizer_json) {
  const ScratchFolder folder;
  folder.write("tokenizer.json", tokenizer_json);
  return Tokenizer::load(folder.path());
}

// The small tokenizer, changed by a JSON merge patch.
inline Tokenizer small_tokenizer(std::string_view patch = "{}") {
  nlohmann::json document = small_document();
  document.merge_patch(nlohmann::json::parse(patch));
  return load_text(document.dump());
}

// The small tokenizer, in which most bytes are a token each, with these tokens added.
inline Tokenizer with_tokens(const std::vector<std::string>& special, const std::vector<std::string>& ordinary = {}) {
  nlohmann::json document = small_document();
  auto& added = document["added_tokens"] = nlohmann::json::array();
  for (const std::string& token : special) added.push_back({{"content", token}, {"special", true}});
  for (const std::string& token : ordinary) added.push_back({{"content", token}, {"special", false}});
  document.erase("post_processor");
  return load_text(document.dump());
}

}  // namespace nybble::test
