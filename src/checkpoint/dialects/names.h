#pragma once

// Matches module names against the globs, parts and regular expressions that quantization configs use, for the dialects
// and their skip lists.

#include <memory>
#include <string>
#include <vector>

#include "base/json.h"

namespace nybble {

std::vector<std::string> read_names(const Setting& list);

// What transformers calls a module once it has loaded a model that is stored under "language_model.", such as Gemma 3.
std::string name_in_memory(const std::string& module);

// Another name by which configs know a module, or else its own. An MLP's layers are w1, w3 and w2 in some checkpoints
// and gate_proj, up_proj and down_proj in vLLM, which also fuses two projections of DeepSeek-V4's attention.
std::string other_name(const std::string& module);

// Whether the module is inside one of an MoE's routed experts, and not a shared one.
bool is_routed_expert(const std::string& module);
bool is_embedding_table(const std::string& module);

bool matches_glob(const std::string& pattern, const std::string& module);
bool matches_any_glob(const std::vector<std::string>& patterns, const std::string& module);

// Whether the pattern, which may be a glob, matches whole parts of the dotted name: "mlp.gate" is not in
// "mlp.gate_proj".
bool matches_part(const std::string& pattern, const std::string& module);
bool matches_any_part(const std::vector<std::string>& patterns, const std::string& module);

// A regular expression that, like Python's re.match, must match from the start of a name.
class NameRegex {
 public:
  // `where` is blamed if the pattern is invalid.
  NameRegex(const std::string& pattern, const Setting& where);

  bool matches(const std::string& module) const;

 private:
  std::string pattern_;
  std::shared_ptr<void> code_;
};

}  // namespace nybble
