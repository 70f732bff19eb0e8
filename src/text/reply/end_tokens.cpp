#include "text/reply/end_tokens.h"

#include "text/reply/harmony.h"
#include "text/reply/muse_messages.h"

namespace nybble {

std::vector<int32_t> end_tokens(const Tokenizer& tokenizer, std::vector<int32_t> declared) {
  const auto add = [&](std::optional<int32_t> id) {
    if (id) declared.push_back(*id);
  };
  add(tokenizer.eos());
  if (speaks_harmony(tokenizer)) {
    for (const char* token : {"<|return|>", "<|call|>", "<|endoftext|>"}) add(tokenizer.find(token));
    // It stands between the reasoning and the answer.
    std::erase(declared, *tokenizer.find("<|end|>"));
  }
  if (speaks_muse(tokenizer)) {
    add(tokenizer.find("<|eot|>"));
    std::erase(declared, *tokenizer.find(kMuseMessageEnd));
  }
  // Kimi's. Base models of other families have an <|im_end|> that ends nothing.
  if (tokenizer.find("<|im_middle|>")) add(tokenizer.find("<|im_end|>"));
  add(tokenizer.find("[e~["));  // MiniMax's
  // Gemma 3's and Gemma 4's. After its calls, Gemma 4 opens the response that it waits for.
  for (const char* token : {"<end_of_turn>", "<turn|>", "<|tool_response>"}) add(tokenizer.find(token));
  return declared;
}

}  // namespace nybble
