#pragma once

// Static checks and queries over a parsed template. ChatTemplate runs them on loading.

#include <set>

#include "text/template/syntax.h"

namespace nybble::jinja {

// Does what Jinja settles before it renders. After an error, `line` says where it lies.
// - Refuses an unknown filter or test, unless a condition guards it: then it is refused only if it is reached.
// - Refuses `break` and `continue` outside a loop, and the special variables of macros.
// - Fills in Block::hidden. A variable whose first use in a scope is an unconditional `set` belongs to that scope from
//   its start, so a loop or macro that reads it earlier finds it undefined, even if the request has it.
void resolve(Block& root, int& line);

// Whether any expression in the block, reached or not, reads a variable of this name.
bool reads(const Block& block, std::string_view variable);

// The text outside tags, and the string constants.
std::set<std::string_view> literals_of(const Block& block);

}  // namespace nybble::jinja
