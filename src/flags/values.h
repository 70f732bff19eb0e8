#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"
#include "flags/flag.h"

namespace nybble::flags {

// A finite decimal number.
std::optional<double> parse_number(std::string_view text);

// 32k is 32,000 and 32K is 32,768; likewise m, g and t. Only the decimal units take a fraction.
std::optional<uint64_t> parse_size(std::string_view text);

// Whether the flag might as well have been left out.
bool is_neutral(const GivenFlag& given);

// The value of a flag that takes JSON. Anything but what its arity says is a usage error.
Json parse_json_flag(const GivenFlag& given);

// Applies --flag.a.b VALUE to the flag's object. A last key that ends in + appends VALUE's comma-separated items.
void set_dotted_key(Json& object, const GivenFlag& given);

// Never throws, whatever bytes the strings hold.
std::string print_json(const Json& value);

}  // namespace nybble::flags
