// Lets the Python tests drive the tokenizer: one JSON request a line in, one JSON answer a line out.
//   {"load": FOLDER}                                           -> {"size", "strips", "eos"}
//   {"text": TEXT, "add_special_tokens": BOOL}                 -> {"ids"}
//   {"spans": [[TEXT, IS_USERS], ...]}                         -> {"ids"}
//   {"ids": [...], "stop": [...], "skip_special_tokens": BOOL} -> {"texts", "stopped"}
// Every answer has "seconds". A failure answers {"error"}.

#include <iostream>
#include <optional>
#include <string>

#include "base/error.h"
#include "base/json_value.h"
#include "base/stopwatch.h"
#include "text/tokenizer/text_stream.h"
#include "text/tokenizer/tokenizer.h"

namespace nybble {
namespace {

using nlohmann::json;

json decode(const Tokenizer& tokenizer, const json& request) {
  TextStream stream(tokenizer, request.at("stop"), request.at("skip_special_tokens"));
  std::vector<std::string> texts;
  for (const json& id : request.at("ids")) texts.push_back(stream.push(id));
  texts.push_back(stream.finish());
  return {{"texts", texts}, {"stopped", stream.stopped()}};
}

json answer(std::optional<Tokenizer>& tokenizer, const json& request) {
  if (request.contains("load")) {
    tokenizer = Tokenizer::load(request.at("load").get<std::string>());
    return {{"size", tokenizer->size()},
            {"strips", tokenizer->strips_first_space()},
            {"eos", tokenizer->eos() ? json(*tokenizer->eos()) : json()}};
  }
  if (!tokenizer) fail("no tokenizer is loaded");
  if (request.contains("ids")) return decode(*tokenizer, request);
  if (request.contains("text")) {
    return {{"ids", tokenizer->encode(request.at("text").get<std::string>(), request.at("add_special_tokens"))}};
  }
  Prompt prompt;
  for (const json& span : request.at("spans")) {
    prompt.push_back({span.at(0), span.at(1).get<bool>() ? Author::kUser : Author::kTemplate});
  }
  return {{"ids", tokenizer->encode(prompt)}};
}

std::string answer_line(std::optional<Tokenizer>& tokenizer, const std::string& line) {
  try {
    const json request = json::parse(line);
    const Stopwatch stopwatch;
    json reply = answer(tokenizer, request);
    reply["seconds"] = stopwatch.seconds();
    return reply.dump();
  } catch (const Error& error) {
    return json{{"error", error.what()}}.dump();
  }
}

}  // namespace
}  // namespace nybble

int main() try {
  std::ios::sync_with_stdio(false);
  std::optional<nybble::Tokenizer> tokenizer;
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << nybble::answer_line(tokenizer, line) << '\n' << std::flush;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
