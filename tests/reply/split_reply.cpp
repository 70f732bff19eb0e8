// Splits one reply for tests/python/test_tool_calls.py, in the syntax that the model and the template suggest.
// In: {"model": FOLDER, "template": SOURCE, "tools": [...], "prompt": TEXT, "reply": TEXT}.
// Out: {"reasoning", "answer", "calls": [{"name", "arguments"}, ...]}.

#include <iostream>
#include <string>

#include "base/json_value.h"
#include "text/reply/choose_syntax.h"
#include "text/reply/reply_splitter.h"

namespace nybble {
namespace {

Json split(const Json& job) {
  const auto field = [&](const char* key) { return job.at(key).get<std::string>(); };
  const Tokenizer tokenizer = Tokenizer::load(field("model"));
  const ReplyOptions options{.syntax = choose_syntax(tokenizer, field("template"), "", ""),
                             .tools = std::make_shared<const Json>(job.at("tools"))};
  ReplySplitter splitter(tokenizer, options, tokenizer.encode(field("prompt"), false));
  std::string reasoning;
  std::string answer;
  Json calls = Json::array();
  const auto add = [&](const ReplyText& text) {
    reasoning += text.reasoning;
    answer += text.answer;
    for (const ToolCallDelta& delta : text.calls) {
      if (!delta.name.empty()) calls.push_back({{"name", delta.name}, {"arguments", ""}});
      calls.at(delta.index).at("arguments").get_ref<std::string&>() += delta.arguments;
    }
  };
  for (const int32_t id : tokenizer.encode(field("reply"), false)) add(splitter.push(id));
  add(splitter.finish(ReplySplitter::Ending::kEndOfTurn));
  return {{"reasoning", reasoning}, {"answer", answer}, {"calls", calls}};
}

}  // namespace
}  // namespace nybble

int main() try {
  std::cout << nybble::split(nybble::Json::parse(std::cin)) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
