#pragma once

#include "tokenizer/small_tokenizer.h"

namespace nybble::test {

inline constexpr int kChatVocabulary = 320;

inline constexpr const char* kChatTemplate =
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>{% endif %}";

// A model to run with --load-format dummy, which has the small tokenizer and a template with tools.
class ChatModel : public ScratchFolder {
 public:
  explicit ChatModel(const std::vector<std::string>& more_special_tokens = {}) {
    write("config.json", R"({"model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
        "num_attention_heads": 2, "vocab_size": 320, "max_position_embeddings": 4096, "eos_token_id": 261})");
    nlohmann::json tokenizer = small_document();
    for (const char* token : {"</think>", "<tool_call>", "</tool_call>"})
      tokenizer["added_tokens"].push_back({{"content", token}, {"special", false}});
    for (const std::string& token : more_special_tokens)
      tokenizer["added_tokens"].push_back({{"content", token}, {"special", true}});
    write("tokenizer.json", tokenizer.dump());
    write("chat_template.jinja", kChatTemplate);
  }
};

}  // namespace nybble::test
