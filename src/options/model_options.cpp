#include "options/model_options.h"

#include <cmath>
#include <cstdlib>

#include "backends/registry/registry.h"
#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/strings.h"
#include "options/usage_error.h"
#include "options/values.h"
#include "ranks/mpi_binding.h"
#include "ranks/mpi_group.h"

namespace nybble::options {
namespace {

RankOptions resolved_ranks(RankOptions options, int count) {
  options.count = count;
  options.on_host = options.leader_alone ? 1 : count;
  const std::optional<ranks::Launch> launch = ranks::mpi_launch();
  if (!launch || count == 1 || !options.owns_process || options.leader_alone) return options;
  if (launch->rank.count != count) fail("mpirun started {} processes, but -tp asks for {}", launch->rank.count, count);
  options.under_mpirun = true;
  options.on_host = launch->on_host.count;
  return options;
}

// It changes answers, so an empty or misspelt value does not count as off.
bool batch_invariance_variable() {
  const char* value = std::getenv("VLLM_BATCH_INVARIANT");
  const std::optional<bool> is_on = value == nullptr ? false : parse_truth(trim(value));
  if (!is_on) fail_usage("VLLM_BATCH_INVARIANT must be 0 or 1, or not be set");
  return *is_on;
}

// Each is a count, or an object with one. Video is never taken, so any limit on it is met.
void read_media_limits(const Setting& limits, MediaOptions& media) {
  for (const auto& [key, value] : limits.entries()) {
    if (key != "image" && key != "audio") continue;
    int& limit = key == "image" ? media.max_images : media.max_sounds;
    limit = (value.is_object() ? value["count"] : value).value_or(limit);
    if (limit < 0) value.reject("must be 0 or more");
  }
}

}  // namespace

Platform ModelOptions::platform() const {
  Platform own = detect_platform(device);
  const int on_host = resolved_ranks(engine.ranks, tensor_parallel_size).on_host;
  // The plan divides a device's memory among the ranks that share it.
  const uint64_t least =
      least_rank_memory ? *least_rank_memory * ceil_div(on_host, own.devices) : least_free_memory(own, on_host);
  if (least < own.memory_bytes / 20 * 19) {
    notice("another rank's device has less free memory, so the plan counts on {} of the first one's {}",
           format_bytes(least), format_bytes(own.memory_bytes));
  }
  own.memory_bytes = std::min({own.memory_bytes, least, memory_share.value_or(least)});
  return own;
}

EngineOptions ModelOptions::resolved() const {
  const bool fp8_kv = kv_cache_dtype == "fp8" || kv_cache_dtype == "fp8_e4m3";
  if (!fp8_kv && kv_cache_dtype != "auto" && kv_cache_dtype != "bfloat16") {
    fail("--kv-cache-dtype {} is not supported; use auto or fp8", kv_cache_dtype);
  }
  EngineOptions options = engine;
  options.ranks = resolved_ranks(options.ranks, tensor_parallel_size);
  options.threads = std::max(1, (threads > 0 ? threads : usable_cores()) / options.ranks.on_host);
  if (threads == 0 && options.ranks.under_mpirun) options.threads = ranks::cores_of_rank(ranks::mpi_launch().value());
  options.offload_bytes = static_cast<uint64_t>(std::ceil(std::ldexp(cpu_offload_gb, 30)));
  options.speculation = speculation.resolved([&] { return hub_options(); }, load_format == "dummy");
  if (!media_limits.empty()) read_media_limits(Setting::parse(media_limits, "--limit-mm-per-prompt"), options.media);
  options.media.shards_encoders = encoder_tp_mode == "weights";
  options.lora.slots = enables_lora ? max_loras : 0;
  options.checkpoint.threads = options.threads;
  options.checkpoint.dummy = load_format == "dummy";
  options.checkpoint.fp8_kv = fp8_kv;
  options.asked_for_half = dtype == "half" || dtype == "float16";
  options.arithmetic.float32 = dtype == "float32" || dtype == "float";
  options.arithmetic.may_approximate = !options.arithmetic.float32 && options.checkpoint.activations == "auto";
  options.arithmetic.batch_invariant |= batch_invariance_variable();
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

HubOptions ModelOptions::hub_options() const {
  HubOptions hub = HubOptions::from_environment();
  if (!hub_token.empty()) hub.set_token(hub_token);
  if (!download_dir.empty()) hub.cache = expand_home(download_dir);
  return hub;
}

Plan ModelOptions::plan_from_headers(const Platform& platform) const {
  ModelOptions config_only = *this;
  config_only.load_format = "dummy";
  EngineOptions options = config_only.resolved();
  options.media.is_wanted = true;
  options.checkpoint.pooling = pooling;
  const std::filesystem::path folder = config_only.fetch(Fetch::kConfig);
  const bool dummy = load_format == "dummy";
  const bool weights_absent = !dummy && !TensorStore::is_complete(folder);
  options.checkpoint.dummy = dummy || weights_absent;
  SpeculationOptions& drafter = options.speculation;
  drafter.dummy_weights = dummy || drafter.folder.empty() || !TensorStore::is_complete(drafter.folder);
  Plan plan = make_plan(folder, platform, options);
  if (weights_absent) notice("the weights are not all here, so this goes by config.json alone");
  return plan;
}

}  // namespace nybble::options
