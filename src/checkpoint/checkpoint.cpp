#include "checkpoint/checkpoint.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/config.h"
#include "checkpoint/stored_weights.h"
#include "formats/quantizer.h"
#include "formats/random_weights.h"

namespace nybble {
namespace {

Element read_dtype(const Setting& config) {
  const std::string name = (config["dtype"] | config["torch_dtype"]).keyword();
  if (name.ends_with("float32")) return Element::kF32;
  return name == "float16" || name == "torch.float16" ? Element::kF16 : Element::kBF16;
}

bool is_kv_scale(const std::string& name) {
  constexpr std::array kEndings = {".k_scale", ".v_scale",           ".kv_scale",
                                   ".q_scale", "_proj.output_scale", ".prob_output_scale"};
  return std::ranges::any_of(kEndings, [&](const char* ending) { return name.ends_with(ending); });
}

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& folder, CheckpointOptions options)
    : options_(std::move(options)),
      config_(load_config(folder, options_.config_overrides)),
      dtype_(read_dtype(config_)),
      dialect_(open_dialect(config_["quantization_config"])) {
  if (!options_.dummy) tensors_.emplace(folder);
  if (!dialect_ && !options_.quantization.empty() && !is_quantizer_name(options_.quantization)) {
    fail("--quantization {} does not fit a checkpoint of floats, which can be quantized to {}", options_.quantization,
         quantizer_names());
  }
}

bool Checkpoint::stores(const std::string& module) const { return tensors_ && tensors_->has_prefix(module + "."); }

ModuleWeights Checkpoint::linear(const Module& module) {
  ModuleWeights weights = as_stored(module);
  const std::string& named = options_.quantization;
  if (!dialect_ && !named.empty()) {
    const Scheme scheme{quantizer_format(named, module.inputs)};
    weights = options_.dummy
                  ? random(module, scheme)
                  : ModuleWeights{scheme, std::make_shared<QuantizedWeights>(weights.source, scheme.weights)};
  }
  const WeightFormat& format = weights.scheme.weights;
  if (is_quantizer_name(named)) {
    const WeightFormat wanted = quantizer_format(named, module.inputs);
    stores_named_format_ |= wanted.element == format.element && wanted.is_mx() == format.is_mx();
  }

  std::optional<ActivationRounding>& rounding = weights.scheme.activations;
  const bool left_out_by_producer = dialect_ && !format.has_scales();
  if (options_.activations == "none") {
    rounding.reset();
  } else if (options_.activations != "auto" && !left_out_by_producer) {
    // Naming the format that the checkpoint declares keeps the checkpoint's scale rule.
    const ActivationRounding asked = activation_rounding_named(options_.activations);
    if (!rounding || rounding->element != asked.element || rounding->group != asked.group) rounding = asked;
  }
  return weights;
}

ModuleWeights Checkpoint::as_stored(const Module& module) {
  if (!dialect_) return floats(module);
  const bool skipped = dialect_->skips(module.name);
  if (!tensors_) return skipped ? floats(module) : random(module, dialect_->declared_scheme(module));
  const Tensor* weight = tensors_->find(module.name + ".weight");
  const bool packed = stores(module.name) ? weight == nullptr || !weight->wide_float() : !skipped;
  if (packed == skipped) against_skip_list_.push_back(module.name);
  return packed ? dialect_->read(*tensors_, module) : floats(module);
}

ModuleWeights Checkpoint::floats(const Module& module) {
  if (!tensors_) return random(module, {{dtype_}});
  const auto source = std::make_shared<FloatWeights>(
      tensors_->take(module.name + ".weight", kWideFloats, {module.outputs, module.inputs}));
  return {{source->format()}, source};
}

std::vector<float> Checkpoint::vector(const std::string& name, int size, float neutral) {
  std::vector<float> values(size, neutral);
  if (!tensors_) return values;
  const Tensor tensor = tensors_->take(name, kWideFloats, {size});
  if (!tensor.bytes.empty()) read_floats(tensor, tensor.wide_float().value(), 0, size, values.data());
  MappedFile::evict(tensor.bytes);
  return values;
}

ModuleWeights Checkpoint::random(const Module& module, const Scheme& scheme) {
  return {scheme, std::make_shared<RandomWeights>(scheme.weights, module.outputs, module.inputs, random_matrices_++)};
}

void Checkpoint::finish() const {
  if (dialect_ && !options_.quantization.empty() && !stores_named_format_) {
    const std::vector<std::string> names = dialect_->names();
    if (std::ranges::find(names, options_.quantization) == names.end()) {
      fail("--quantization {} does not name this checkpoint, which is quantized with {}; leave the flag out",
           options_.quantization, names.front());
    }
  }
  if (!tensors_) return;
  bool has_kv_scales = false;
  tensors_->audit([&](const std::string& name) {
    has_kv_scales |= is_kv_scale(name);
    return is_kv_scale(name) || name.ends_with("rotary_emb.inv_freq");
  });
  if (has_kv_scales) notice("the checkpoint's KV scales are left unread, since KV is not 8-bit");
  if (!against_skip_list_.empty()) {
    notice("the config's skip list is wrong about {} of the layers, such as {}; going by what is stored",
           against_skip_list_.size(), against_skip_list_.front());
  }
}

}  // namespace nybble
