#pragma once

// A tool as gpt-oss reads it: a TypeScript declaration, byte for byte as the openai-harmony library spells it, quirks
// included. harmony_prompt.cpp lists these in the developer message.

#include <string>

#include "base/json.h"

namespace nybble {

// Of an object with a name, a description and parameters. No schema is an error: what has no spelling is `any`.
std::string harmony_declaration(const Json& function);

}  // namespace nybble
