#pragma once

// Works out a model's end-of-turn tokens, for ServedModel and `nybble run`.

#include <cstdint>
#include <vector>

#include "text/tokenizer/tokenizer.h"

namespace nybble {

// The ids that end a reply: those that the model's files declare, put right by what its vocabulary shows of its family.
// The config.json of gpt-oss and of Kimi names too few, and copies often lack generation_config.json.
std::vector<int32_t> end_tokens(const Tokenizer& tokenizer, std::vector<int32_t> declared);

}  // namespace nybble
