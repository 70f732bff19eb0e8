// Renders chat templates for tests/python/test_chat_template.py, one JSON line for another.
// In: {"model": FOLDER, "template": SOURCE or absent, "requests": [...]}.
// Out: for each request, {"spans": [[TEXT, IS_USER], ...]} or {"error": MESSAGE}.
// With "encode": true in the job, for test_prompts.py: {"ids": [...], "omission": TEXT or null} in place of the spans.
// A request may then also name ChatPromptOptions, as keys.

#include <iostream>
#include <string>

#include "base/error.h"
#include "base/json_value.h"
#include "text/template/chat_prompt.h"

namespace nybble {
namespace {

ChatTemplate load(const Json& job) {
  const std::string folder = job.at("model");
  if (job.contains("template")) return ChatTemplate::load(folder, job["template"].get<std::string>());
  return ChatTemplate::load(folder).value();
}

Json encode(const ChatTemplate& chat_template, const Tokenizer& tokenizer, Json request) {
  const ChatPromptOptions options{.continue_final_message = request.erase("continue_final_message") > 0,
                                  .ids_name_functions = request.erase("ids_name_functions") > 0,
                                  .keeps_instructions_in_place = request.erase("keeps_instructions_in_place") > 0};
  const ChatPrompt prompt = make_chat_prompt(chat_template, tokenizer, std::move(request), options);
  return {{"ids", prompt.tokens}, {"omission", prompt.omission ? Json(*prompt.omission) : Json()}};
}

Json answer(const Json& job) {
  std::optional<Tokenizer> tokenizer;
  if (job.contains("encode")) tokenizer = Tokenizer::load(job.at("model").get<std::string>());
  std::optional<ChatTemplate> chat_template;
  Json results = Json::array();
  for (const Json& request : job.at("requests")) {
    try {
      if (!chat_template) chat_template = load(job);
      if (tokenizer) {
        results.push_back(encode(*chat_template, *tokenizer, request));
        continue;
      }
      Json spans = Json::array();
      for (const PromptSpan& span : chat_template->render(request)) {
        spans.push_back(Json::array({span.text, span.author == Author::kUser}));
      }
      results.push_back({{"spans", spans}});
    } catch (const Error& error) {
      results.push_back({{"error", error.what()}});
    }
  }
  return results;
}

}  // namespace
}  // namespace nybble

int main() try {
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << nybble::answer(nybble::parse_json(line, "the input")) << '\n' << std::flush;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
