#pragma once

#include "base/json.h"
#include "text/template/value.h"

namespace nybble::jinja {

// The variables that transformers would hand a template for this request, on top of `special_tokens`.
Dict request_variables(const Json& request, const Dict& special_tokens);

}  // namespace nybble::jinja
