#pragma once

// Shows the Responses API's kinds of tools to the model as plain functions, which are all that templates know.
// read_response() adds the request's tools, and the writer asks what kind of item each call must become.

#include <map>

#include "serving/conversation.h"

namespace nybble::server {

struct ToolOrigin {
  enum class Kind {
    kFunction,
    kCustom,  // takes free text, which the model gives as the argument `input`
    kSearch,  // the client's tool_search
  };

  Kind kind = Kind::kFunction;
  std::string name;
  std::string space;  // its namespace, or empty

  bool operator==(const ToolOrigin&) const = default;
};

class ResponseTools {
 public:
  // Appends a function to `shown` for each tool of the list that is not there yet.
  void add(const Setting& list, std::vector<Tool>& shown);
  // A name that no tool has is taken for a function's.
  ToolOrigin origin_of(const std::string& shown_name) const;
  // The names that the model sees for the tool, or the namespace, that a tool_choice refers to.
  std::vector<std::string> names_meant_by(const Setting& reference) const;

 private:
  void add_one(const Setting& tool, const std::string& space, std::vector<Tool>& shown);

  std::map<std::string, ToolOrigin> origins_;  // by the name that the model sees
};

inline constexpr const char* kToolSearchName = "tool_search";

// The name that the model sees.
std::string joined_name(const std::string& space, const std::string& name);

}  // namespace nybble::server
