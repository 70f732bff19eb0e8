#include "text/template/history.h"

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <vector>

#include "base/error.h"
#include "base/json_value.h"

namespace nybble {
namespace {

// With the levels of the message around them, deeper arguments would pass a template's limit.
constexpr int kMaxArgumentsDepth = 100;

bool nests_within(const Json& value, int depth) {
  if (!value.is_structured()) return true;
  return depth > 0 && std::ranges::all_of(value, [&](const Json& inner) { return nests_within(inner, depth - 1); });
}

Json as_arguments(Json given) {
  try {
    if (given.is_string()) given = parse_json(given.get_ref<const std::string&>(), "");
  } catch (const Error&) {
    return Json::object();
  }
  return given.is_object() && nests_within(given, kMaxArgumentsDepth) ? std::move(given) : Json::object();
}

class ResultPairer {
 public:
  Json pair(Json& messages) {
    for (Json& message : messages) message["role"] == "tool" ? add_result(std::move(message)) : add(std::move(message));
    Json paired = Json::array();
    for (size_t index = 0; index < turns_.size(); ++index) emit(turns_[index], index < last_with_results_, paired);
    return paired;
  }

 private:
  struct Turn {
    Json message;                 // null before the first
    std::vector<Json> results;    // one for each call, or null
    std::vector<Json> unclaimed;  // results that followed the turn, and whose ids name no call
  };
  // The calls of the latest turn that has a certain id.
  struct Claim {
    size_t turn = 0;
    std::deque<size_t> calls;  // the last stays when it has been answered
  };

  void add(Json message) {
    const size_t count = count_calls(message);
    for (size_t call = 0; call < count; ++call) {
      Claim& claim = claims_[std::string(text_in(message["tool_calls"][call], "id"))];
      if (claim.turn != turns_.size()) claim = {turns_.size()};
      claim.calls.push_back(call);
    }
    turns_.push_back({std::move(message), std::vector<Json>(count)});
  }

  void add_result(Json result) {
    const std::string id(text_in(result, "tool_call_id"));
    const auto found = id.empty() ? claims_.end() : claims_.find(id);
    if (found != claims_.end()) {
      auto& [turn, calls] = found->second;
      Json& known = turns_[turn].results[calls.front()];
      if (calls.size() > 1) calls.pop_front();
      last_with_results_ = std::max(last_with_results_, turn);
      if (known.is_null()) return known.swap(result);
      if (known["content"].is_string() && result["content"].is_string()) {
        known["content"].get_ref<std::string&>().append("\n").append(text_in(result, "content"));
        return;
      }
    }
    last_with_results_ = turns_.size() - 1;
    turns_.back().unclaimed.push_back(std::move(result));
  }

  void emit(Turn& turn, bool has_later_results, Json& paired) {
    auto unclaimed = turn.unclaimed.begin();
    std::set<std::string> ids;
    size_t needed = has_later_results ? turn.results.size() : 0;
    for (size_t index = 0; index < turn.results.size(); ++index, ++calls_) {
      Json& call = turn.message["tool_calls"][index];
      Json& result = turn.results[index];
      if (result.is_null() && unclaimed != turn.unclaimed.end()) result.swap(*unclaimed++);
      if (!result.is_null()) needed = std::max(needed, index + 1);
      if (result.is_null()) result = {{"role", "tool"}, {"content", ""}};
      if (!call.is_object()) continue;
      // Some templates find a result's function by the id.
      if (text_in(call, "id").empty() || !ids.emplace(text_in(call, "id")).second)
        call["id"] = fmt::format("anon{:05}", calls_);
      result["tool_call_id"] = call["id"];
    }
    if (!turn.message.is_null()) paired.push_back(std::move(turn.message));
    for (size_t index = 0; index < needed; ++index) paired.push_back(std::move(turn.results[index]));
    for (; unclaimed != turn.unclaimed.end(); ++unclaimed) paired.push_back(std::move(*unclaimed));
  }

  std::vector<Turn> turns_ = std::vector<Turn>(1);
  std::map<std::string, Claim> claims_;
  size_t last_with_results_ = 0;
  size_t calls_ = 0;
};

}  // namespace

size_t count_calls(const Json& message) {
  return message.contains("tool_calls") && message["tool_calls"].is_array() ? message["tool_calls"].size() : 0;
}

std::string_view text_in(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found != object.end() && found->is_string() ? found->get_ref<const std::string&>() : std::string_view();
}

void for_each_call(Json& messages, FunctionRef<void(Json& function)> visit) {
  for (Json& message : messages) {
    if (count_calls(message) == 0) continue;
    for (Json& call : message["tool_calls"]) {
      if (call.contains("function") && call["function"].is_object()) visit(call["function"]);
    }
  }
}

void parse_call_arguments(Json& messages) {
  for_each_call(messages, [](Json& function) {
    Json& arguments = function["arguments"];
    arguments = as_arguments(std::move(arguments));
  });
}

void pair_results_with_calls(Json& messages) { messages = ResultPairer().pair(messages); }

void rename_calls(Json& messages,
                  FunctionRef<std::string(std::string_view name, size_t in_all, size_t in_turn)> id_of) {
  size_t in_all = 0;
  for (size_t turn = 0; turn < messages.size(); ++turn) {
    bool is_answered = true;
    for (size_t index = 0; index < count_calls(messages[turn]); ++index) {
      Json& call = messages[turn]["tool_calls"][index];
      const size_t result = turn + 1 + index;
      is_answered = is_answered && result < messages.size() && messages[result]["role"] == "tool";
      if (!call.contains("function")) continue;
      const std::string id = id_of(text_in(call["function"], "name"), in_all++, index);
      call["id"] = id;
      if (is_answered) messages[result]["tool_call_id"] = id;
    }
  }
}

}  // namespace nybble
