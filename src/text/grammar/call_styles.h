#pragma once

// How each family writes its calls, byte for byte as its chat template does. The grammars of forced and strict calls
// are made from this table. The parsers in reply/calls/ read all that it describes, and more.

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "text/grammar/grammar.h"
#include "text/grammar/token_index.h"
#include "text/reply/syntax.h"

namespace nybble {

// A row of calls is: section.open, trigger, CALL, then for each further one between, trigger, CALL, and section.close.
// A list is: trigger, list.open, CALL, then for each further one a comma and CALL, and list.close.
// A CALL is: name.open, NAME, name.close, the arguments, end.
struct CallStyle {
  enum class Arguments {
    kWholeJson,  // the CALL is {"name": ..., "arguments": ...}
    kLlama,      // the same, with no trigger and with keys that vary
    kJson,
    kNumberedJson,    // a colon and a number follow the NAME
    kElements,        // for each parameter its key, and then raw text or JSON
    kNestedElements,  // at every depth, with a marker before each tag
    kGemma,
    kPython,
  };

  ToolSyntax syntax;
  Arguments arguments;
  Frame section;
  std::string_view between;
  std::string_view trigger;        // after which a model that is free must write a call
  std::string_view other_trigger;  // of a list, which some models write in its place
  Frame list;
  Frame name;
  std::string_view end;
  Frame key;
  StringNode::Raw text;
  Frame json;

  bool is_list() const { return !list.close.empty(); }
};

// Null for harmony, whose calls are found by their tokens alone.
const CallStyle* find_call_style(ToolSyntax syntax);

// The special tokens in its markup.
std::vector<int32_t> special_tokens_of(const CallStyle& style, const TokenIndex& index);

}  // namespace nybble
