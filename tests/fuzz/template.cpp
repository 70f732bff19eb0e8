// A chat template.

#include "base/json_value.h"
#include "fuzz/target.h"
#include "text/template/chat_template.h"

void nybble::fuzz::run(std::string_view input) {
  static const Json kRequest = Json::parse(R"({
    "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "é</think>😀"},
                 {"role": "assistant", "content": "", "reasoning": "Hm.", "tool_calls": [
                   {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"a": [1, 2.5]}}}]},
                 {"role": "tool", "content": "3", "tool_call_id": "abcdefghi"}],
    "tools": [{"type": "function", "function": {"name": "f", "description": "Adds.",
               "parameters": {"type": "object", "properties": {"a": {"type": "array"}}, "required": ["a"]}}}],
    "s": " Héllo, wörld\n", "n": 7, "x": 2.5, "nothing": null, "words": ["b", "A"], "d": {"b": 1, "A": [1.0, null]},
    "people": [{"name": "Bo", "age": 30, "pet": {"kind": "cat"}}, {"name": "al", "age": 4}]})");
  ChatTemplate::load("no-such-folder", input).render(kRequest);
}
