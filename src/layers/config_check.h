#pragma once

// Refuses a model's config if it asks for arithmetic that its family does not have. The Decoder calls it once, before
// it reads any size. What a family does have, that family reads and checks itself.

#include <string_view>
#include <vector>

#include "base/json.h"

namespace nybble {

// What a family adds to the rules that hold for all.
struct ConfigRules {
  // A JSON object of transformers' values for absent keys, where they are not Llama's.
  std::string_view defaults = "{}";
  // The keys that it reads, of those that other families refuse; separated by commas.
  std::string_view reads;
  // A JSON object of more keys that it does not read, each with a list of the values that describe what it does.
  std::string_view fixed = "{}";
};

// `config` is the whole of config.json.
void check_config(const Setting& config, const ConfigRules& rules);

// As refuse_unknown_keys(), for a part of a model's config, in which RoPE is one more rotation.
void refuse_unknown_model_keys(const Setting& object, const std::vector<std::string_view>& known = {});

// Fails if the setting is there, and is none of the JSON list of `values`.
void require_among(const Setting& setting, const Setting& values);

// Whether the key is there with the value null, which transformers does not replace by its default.
bool is_null_in(const Setting& object, const char* key);
// A flag that is true if it is absent, and false if it is null.
bool is_not_turned_off(const Setting& object, const char* key);

}  // namespace nybble
