#pragma once

// Reads the `structural_tag` of a request into rules, for bound_answer.cpp: free text in which certain tags must hold a
// certain form, such as JSON. The formats are xgrammar's, which vLLM passes on.

#include <string>
#include <vector>

#include "base/json.h"
#include "text/grammar/rules.h"

namespace nybble {

// Takes {"format": ...}, or the older {"structures": ..., "triggers": ...}. The constant texts are added to `literals`.
RuleId read_structural_tag(const Setting& tag, RuleBuilder& builder, std::vector<std::string>& literals);

}  // namespace nybble
