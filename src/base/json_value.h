#pragma once

// The definition of Json. Include this, and never the library's own header.

// First, since base/json.h instantiates Json as soon as the library has defined it.
#include "base/json_object.h"

#include <nlohmann/json.hpp>

#include "base/json.h"

// The library allocates in its destructor, which ends the process when memory is short. Our documents nest so little
// that they can be freed by recursion.
template <>
inline void nybble::Json::json_value::destroy(value_t t) {
  if (t == value_t::object) delete object;
  if (t == value_t::array) delete array;
  if (t == value_t::string) delete string;
  if (t == value_t::binary) delete binary;
}

// The library's own comparison copies the text, in a function that may not throw.
template <>
template <>
inline bool nybble::Json::operator==(const char* rhs) const noexcept {
  return is_string() && get_ref<const std::string&>() == rhs;
}
