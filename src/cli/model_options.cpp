#include "cli/model_options.h"

#include <cerrno>
#include <cstdio>
#include <system_error>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/strings.h"

namespace nybble::cli {

EngineOptions ModelOptions::resolved() const {
  if (tensor_parallel_size != 1) fail("-tp {} is not supported: a model runs on one device", tensor_parallel_size);
  const bool fp8_kv = kv_cache_dtype == "fp8" || kv_cache_dtype == "fp8_e4m3";
  if (!fp8_kv && kv_cache_dtype != "auto" && kv_cache_dtype != "bfloat16") {
    fail("--kv-cache-dtype {} is not supported; use auto or fp8", kv_cache_dtype);
  }
  EngineOptions options = engine;
  options.threads = threads > 0 ? threads : usable_cores();
  options.checkpoint.threads = options.threads;
  options.checkpoint.dummy = load_format == "dummy";
  options.checkpoint.fp8_kv = fp8_kv;
  options.asked_for_half = dtype == "half" || dtype == "float16";
  options.arithmetic.float32 = dtype == "float32" || dtype == "float";
  options.arithmetic.may_approximate = !options.arithmetic.float32 && options.checkpoint.activations == "auto";
  options.arithmetic.batch_invariant |= environment_flag("VLLM_BATCH_INVARIANT");
  for (const char* variable : {"NYBBLE_DISABLED_KERNELS", "VLLM_DISABLED_KERNELS"}) {
    for (const std::string& name : split_list(environment_variable(variable).value_or(""))) {
      options.kernels.disabled.push_back(name);
    }
  }
  options.tiles = TileTable(tiles_file());
  return options;
}

std::filesystem::path tiles_file() {
  return environment_path("NYBBLE_TILES").value_or(cache_home() / "nybble/tiles.json");
}

std::filesystem::path ModelOptions::fetch(Fetch without_weights) const {
  HubOptions hub = HubOptions::from_environment();
  hub.revision = revision;
  return resolve_model(model, load_format == "dummy" ? without_weights : Fetch::kEverything, hub);
}

Plan ModelOptions::plan_from_headers(const Platform& platform) const {
  EngineOptions options = resolved();
  ModelOptions config_only = *this;
  config_only.load_format = "dummy";
  const std::filesystem::path folder = config_only.fetch(Fetch::kConfig);
  const bool weights_absent = !options.checkpoint.dummy && !TensorStore::is_complete(folder);
  options.checkpoint.dummy |= weights_absent;
  Plan plan = make_plan(folder, platform, options);
  if (weights_absent) notice("the weights are not all here, so this goes by config.json alone");
  return plan;
}

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail("cannot write to standard output: {}", std::generic_category().message(errno));
  }
}

}  // namespace nybble::cli
