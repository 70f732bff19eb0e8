#pragma once

// Parses a Jinja template into the tree of syntax.h. ChatTemplate calls it once, on loading.

#include <string_view>

#include "text/template/syntax.h"

namespace nybble::jinja {

// `source` is valid UTF-8. After an error, `line` says where it lies.
Block parse(std::string_view source, int& line);

}  // namespace nybble::jinja
