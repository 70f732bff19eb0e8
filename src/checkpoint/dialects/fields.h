#pragma once

// Keeps a config from changing the arithmetic unnoticed. A dialect reads the fields that it applies; these checks
// refuse the fields that it cannot apply, and unknown keys that may matter. open_dialect() runs the check of a method
// over every file that holds its settings. tests/python/quantization_fields.py has the verdict on each field.

#include <initializer_list>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace nybble {

// Fails on a key of the object that is not `known` and whose name speaks of a rotation, a transform, a data type or an
// algorithm. Any other key is taken to be harmless, so `known` need only list names of that kind.
void refuse_unknown_keys(const Setting& object, const std::vector<std::string_view>& known = {});

// Whether a setting is absent, or an empty object or list.
bool is_unset(const Setting& setting);

// Fails unless it is unset or false. `does` says what it asks for: "adds a low-rank branch".
void refuse_if_set(const Setting& setting, std::string_view does);

// Fails if a keyword is there and is none of these. A data type may have "torch." before it.
void require_one_of(const Setting& setting, std::initializer_list<std::string_view> supported);

void check_auto_round_fields(const Setting& config);
void check_awq_fields(const Setting& config);
void check_compressed_tensors_fields(const Setting& config);
void check_fbgemm_fields(const Setting& config);
void check_fp8_fields(const Setting& config);
void check_gptq_fields(const Setting& config);
void check_modelopt_fields(const Setting& config);
void check_mxfp4_fields(const Setting& config);
void check_quark_fields(const Setting& config);

}  // namespace nybble
