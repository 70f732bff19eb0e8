#pragma once

// Jinja's attribute, item and slice look-ups, for the interpreter and for filters such as `map` and `selectattr`.

#include "text/template/value.h"

namespace nybble::jinja {

// `subject.name` prefers a Python attribute to an item, and `subject[key]` the reverse. So `schema.items` is always
// the dict's method, and `schema['items']` is too where the key is missing. Published templates depend on both.
Value get_attribute(const Value& subject, const Value& name);
Value get_item(const Value& subject, const Value& key);

// Bounds that are left out are none.
Value get_slice(const Value& subject, const Value& start, const Value& stop, const Value& step);

}  // namespace nybble::jinja
