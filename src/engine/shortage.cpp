#include "engine/shortage.h"

#include <algorithm>

#include "backends/registry/registry.h"
#include "base/error.h"
#include "base/json_value.h"
#include "base/strings.h"

namespace nybble {
namespace {

constexpr int kSmallStep = 256;
constexpr double kNearlyAll = 0.97;

class Remedies {
 public:
  Remedies(const Plan& plan, std::filesystem::path folder, EngineOptions options)
      : plan_(plan), folder_(std::move(folder)), options_(std::move(options)) {}

  std::optional<std::string> find() const {
    for (const auto remedy : {&Remedies::less_overhead, &Remedies::more_gpus, &Remedies::fewer_bits, &Remedies::offload,
                              &Remedies::the_host, &Remedies::fewer_layers}) {
      if (std::optional<std::string> flags = (this->*remedy)()) return flags;
    }
    return std::nullopt;
  }

 private:
  bool fits(const EngineOptions& options, const Platform& platform) const {
    try {
      return draft_plan(folder_, platform, options).fits();
    } catch (const Error&) {
      return false;  // such as a forced kernel that does not take the other format
    }
  }
  bool fits(const EngineOptions& options) const { return fits(options, plan_.platform); }

  std::optional<std::string> less_overhead() const {
    if (plan_.memory.weights >= plan_.platform.memory_bytes) return std::nullopt;
    EngineOptions options = options_;
    std::vector<std::string> flags;
    if (plan_.backend.limits.rows > kSmallStep) {
      options.max_num_batched_tokens = kSmallStep;
      flags.push_back(fmt::format("--max-num-batched-tokens {}", kSmallStep));
      if (fits(options)) return flags.front();
    }
    options.gpu_memory_utilization = kNearlyAll;
    flags.push_back(fmt::format("--gpu-memory-utilization {}", kNearlyAll));
    return fits(options) ? std::optional(join(flags, " ")) : std::nullopt;
  }

  std::optional<std::string> fewer_bits() const {
    if (Checkpoint(folder_, options_.checkpoint).is_quantized()) return std::nullopt;
    EngineOptions options = options_;
    for (const char* name : {"int8", "mxfp6", "int4"}) {
      options.checkpoint.quantization = name;
      if (fits(options)) return fmt::format("--quantization {}", name);
    }
    return std::nullopt;
  }

  std::optional<std::string> more_gpus() const {
    constexpr int kUsualGpus = 8;
    EngineOptions options = options_;
    for (int& count = options.ranks.count; (count *= 2) <= std::min(plan_.platform.devices, kUsualGpus);) {
      options.ranks.on_host = count;
      if (fits(options)) return fmt::format("-tp {}", count);
    }
    return std::nullopt;
  }

  std::optional<std::string> offload() const {
    constexpr uint64_t kGiB = uint64_t{1} << 30;
    const MemoryPlan& memory = plan_.memory;
    if (plan_.platform.device == Device::kCpu || !plan_.model->has_experts()) return std::nullopt;
    EngineOptions options = options_;
    const uint64_t excess = std::max(memory.total(), memory.available) - memory.available;
    const uint64_t gib = ceil_div(memory.offloaded + excess, kGiB) + 1;
    options.offload_bytes = gib * kGiB;
    const bool holds_it = options.offload_bytes * options.ranks.on_host < detect_platform("cpu").memory_bytes * 3 / 4;
    return holds_it && fits(options) ? std::optional(fmt::format("--cpu-offload-gb {}", gib)) : std::nullopt;
  }

  std::optional<std::string> the_host() const {
    const Platform host = detect_platform("cpu");
    const bool holds_it =
        plan_.platform.device != Device::kCpu && host.memory_bytes > plan_.memory.weights && fits(options_, host);
    return holds_it ? std::optional("--device cpu") : std::nullopt;
  }

  // Only dummy weights can be cut short.
  std::optional<std::string> fewer_layers() const {
    if (!options_.checkpoint.dummy || options_.weights_to_come) return std::nullopt;
    EngineOptions options = options_;
    std::string& overrides = options.checkpoint.config_overrides;
    Json changes = overrides.empty() ? Json::object() : parse_json(overrides, "--hf-overrides");
    const double share = static_cast<double>(plan_.memory.available) / static_cast<double>(plan_.memory.weights);
    for (int layers = std::min(plan_.model->layers - 1, static_cast<int>(share * plan_.model->layers)); layers > 0;
         layers = layers * 7 / 8) {
      changes["num_hidden_layers"] = layers;
      overrides = changes.dump();
      if (fits(options)) return fmt::format("--load-format dummy --hf-overrides '{}'", overrides);
    }
    return std::nullopt;
  }

  const Plan& plan_;
  std::filesystem::path folder_;
  EngineOptions options_;
};

}  // namespace

std::string describe_shortage(const Plan& plan, const std::filesystem::path& folder, const EngineOptions& options) {
  const MemoryPlan& memory = plan.memory;
  if (memory.longest_context > 0) {
    return fmt::format("KV for {} tokens does not fit in the {} that it may take; --max-model-len {} would",
                       plan.backend.limits.context, format_bytes(memory.kv), memory.longest_context);
  }
  if (options.kv_cache_bytes && memory.total() < memory.available) {
    return fmt::format("--kv-cache-memory-bytes {} does not hold one page of {} tokens", *options.kv_cache_bytes,
                       kPageTokens);
  }
  const std::optional<std::string> flags = Remedies(plan, folder, options).find();
  const std::string state = memory.state > 0 ? fmt::format(", {} for recurrent state", format_bytes(memory.state)) : "";
  return fmt::format("{} needs {} for weights{} and {} for activations, but {} has {}; {}",
                     options.ranks.count > 1 ? "a rank" : "the model", format_bytes(memory.weights), state,
                     format_bytes(memory.activations), plan.platform.name, format_bytes(memory.available),
                     flags ? "it fits with " + *flags : "no setting makes it fit, so use a device with more memory");
}

}  // namespace nybble
