#pragma once

// The list of modules that a config leaves unquantized. A dialect asks it about each layer, and Checkpoint asks which
// of its entries match nothing in the model.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/function_ref.h"
#include "checkpoint/dialects/names.h"

namespace nybble {

class SkipList {
 public:
  enum class Syntax {
    kParts,    // a glob over whole parts of the name, as matches_part() has it
    kGlob,     // a glob over the whole name
    kTargets,  // compressed-tensors: a name, a "re:" pattern or a class
    kSearch,   // a regular expression, found anywhere in the name
  };

  void add(const Setting& list, Syntax syntax);
  void add(std::string text, Syntax syntax);
  // An entry that is matched by `pattern` and reported as `text`.
  void add(std::string text, NameRegex pattern);

  bool matches(const std::string& module) const;
  // The entries that match none of the names, each once.
  std::vector<std::string> unmatched(const std::vector<std::string>& names) const;

 private:
  struct Entry {
    std::string text;
    Syntax syntax;
    std::optional<NameRegex> pattern;
    std::string literal;  // that every name it matches contains, which is far quicker to test than a glob

    bool matches(const std::string& name) const;
  };

  // Lists have hundreds of entries and models a hundred thousand modules, so only some entries are tried on a name.
  void for_each_candidate(std::string_view name, FunctionRef<void(size_t)> visit) const;

  std::vector<Entry> entries_;
  // By the whole parts that an entry starts with, which any name that it matches contains. Patterns have none.
  std::map<std::string, std::vector<size_t>, std::less<>> by_stem_;
  bool has_all_linears_ = false;
};

}  // namespace nybble
