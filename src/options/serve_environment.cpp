#include "options/serve_environment.h"

#include "base/strings.h"
#include "options/usage_error.h"
#include "options/values.h"

namespace nybble::options {
namespace {

void set_kv_cache_space(const std::string& value, EngineOptions& engine) {
  const std::optional<double> gibibytes = parse_number(value);
  if (!gibibytes || *gibibytes < 0 || *gibibytes > 0x1p20) fail_usage("VLLM_CPU_KVCACHE_SPACE must be a number of GiB");
  if (*gibibytes > 0) engine.cpu_kv_cache_bytes = static_cast<uint64_t>(*gibibytes * 0x1p30);
}

// Returns whether the variable has a meaning here.
bool apply_variable(const std::string& name, const std::string& value, ServeCommand& command) {
  if (name == "VLLM_API_KEY") {
    if (!command.listen.api_keys.empty()) return true;
    // vLLM would let everyone in, and say nothing.
    if (trim(value).empty()) fail_usage("{} {}", name, kEmptyValue);
    command.listen.api_keys = {value};
  } else if (value.empty()) {
    return true;
  } else if (name == "VLLM_ALLOW_LONG_MAX_MODEL_LEN") {
    command.model.engine.allows_long_context = parse_truth(trim(value)).value_or(false);
  } else if (name == "VLLM_CPU_KVCACHE_SPACE") {
    set_kv_cache_space(value, command.model.engine);
  } else {
    return name == "VLLM_BATCH_INVARIANT" || name == "VLLM_DISABLED_KERNELS";  // ModelOptions reads these
  }
  return true;
}

}  // namespace

Environment read_environment(const char* const* entries) {
  Environment environment;
  for (; *entries != nullptr; ++entries) {
    const std::string_view entry = *entries;
    const size_t equals = entry.find('=');
    if (equals != std::string_view::npos) environment.emplace(entry.substr(0, equals), entry.substr(equals + 1));
  }
  return environment;
}

void apply_environment(const Environment& environment, ServeCommand& command) {
  std::vector<std::string> ignored;
  for (const auto& [name, value] : environment) {
    if (name.starts_with("VLLM_") && !apply_variable(name, value, command)) ignored.push_back(name);
  }
  if (!ignored.empty()) command.notices.push_back("ignoring variables that only tune vLLM: " + join(ignored));
}

}  // namespace nybble::options
