#pragma once

// Parses the values of flags and variables as vLLM spells them: numbers, sizes, truth values and JSON with dotted keys.
// The other files of options/ share these.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"
#include "options/flag.h"

namespace nybble::options {

// A finite decimal number.
std::optional<double> parse_number(std::string_view text);

// 32k is 32,000 and 32K is 32,768; likewise m, g and t. Only the decimal units take a fraction.
std::optional<uint64_t> parse_size(std::string_view text);

// 1, true, yes or on, and their opposites, in any letter case.
std::optional<bool> parse_truth(std::string_view text);

// Without the white space at its ends.
std::string_view trim(std::string_view text);

// Why an empty value is an error; it follows the name of a flag or variable.
inline constexpr const char* kEmptyValue =
    "is empty, as when a shell variable is not set; give it a value or leave it out";

// Whether the flag might as well have been left out.
bool is_neutral(const GivenFlag& given);

// The value of a flag that takes JSON. Anything but what its arity says is a usage error.
Json parse_json_flag(const GivenFlag& given);

// Applies --flag.a.b VALUE to the flag's object. A last key that ends in + appends VALUE's comma-separated items.
void set_dotted_key(Json& object, const GivenFlag& given);

// Never throws, whatever bytes the strings hold.
std::string print_json(const Json& value);

}  // namespace nybble::options
