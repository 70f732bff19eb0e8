#pragma once

// The tree-walking interpreter, the last stage after the lexer, parser and resolver. ChatTemplate::render() calls it.

#include "text/template/syntax.h"

namespace nybble::jinja {

// Renders a resolved template, under the caller's Budget. After an error, `line` says where it lies.
Text interpret(const Block& root, Dict variables, int& line);

}  // namespace nybble::jinja
