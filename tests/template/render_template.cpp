// Renders chat templates for tests/python/test_chat_template.py, one JSON line for another.
// In: {"model": FOLDER, "template": SOURCE or absent, "requests": [...]}.
// Out: for each request, {"spans": [[TEXT, IS_USER], ...]} or {"error": MESSAGE}.

#include <iostream>
#include <string>

#include "base/error.h"
#include "base/json_value.h"
#include "text/template/chat_template.h"

namespace nybble {
namespace {

ChatTemplate load(const Json& job) {
  const std::string folder = job.at("model");
  if (job.contains("template")) return ChatTemplate::load(folder, job["template"].get<std::string>());
  return ChatTemplate::load(folder).value();
}

Json answer(const Json& job) {
  std::optional<ChatTemplate> chat_template;
  Json results = Json::array();
  for (const Json& request : job.at("requests")) {
    try {
      if (!chat_template) chat_template = load(job);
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
