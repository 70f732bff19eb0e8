#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/config.h"
#include "checkpoint/stored_kv_scales.h"
#include "checkpoint/stored_weights.h"
#include "formats/random_weights.h"

namespace nybble {
namespace {

// Describing a model takes memory for these before anything shows that its config is absurd.
constexpr int64_t kMaxLinearLayers = 1 << 20;
constexpr int64_t kMaxVectorValues = 1 << 27;

Element read_dtype(const Setting& config) {
  const std::string name = (config["dtype"] | config["torch_dtype"] | text_config(config)["dtype"]).keyword();
  if (name.ends_with("float32")) return Element::kF32;
  return name == "float16" || name == "torch.float16" ? Element::kF16 : Element::kBF16;
}

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& folder, CheckpointOptions options)
    : options_(std::move(options)),
      config_(load_config(folder, options_.config_overrides)),
      dtype_(read_dtype(config_)),
      pooling_(read_pooling(folder, config_, options_.pooling)),
      dialect_(open_dialect(folder, config_)) {
  if (!options_.dummy) tensors_.emplace(folder);
  if (!dialect_ && !options_.quantization.empty() && !is_quantizer_name(options_.quantization)) {
    fail("--quantization {} does not fit a checkpoint of floats, which can be quantized to {}", options_.quantization,
         quantizer_names());
  }
  if (options_.rotation != 0 && (dialect_ || options_.quantization.empty())) {
    fail("--rotation applies while floats are quantized, so it needs --quantization and a checkpoint of floats");
  }
}

bool Checkpoint::stores(const std::string& module) const { return tensors_ && tensors_->has_prefix(module + "."); }

std::string Checkpoint::first_stored(const std::vector<std::string>& names) const {
  const auto found = std::ranges::find_if(
      names, [&](const std::string& name) { return stores(name) || (tensors_ && tensors_->find(name) != nullptr); });
  return found == names.end() ? names.front() : *found;
}

void Checkpoint::unstack(const StackedExperts& stack) {
  if (!tensors_) return;
  for (const std::string& name : unstack_experts(*tensors_, stack)) {
    const auto is_named = [&](const StackedLayer& layer) {
      return name.ends_with(".experts." + layer.each.name) || name == layer.other_name + ".weight";
    };
    if (std::ranges::none_of(stack.layers, is_named)) unwritable_stack_ = name;
  }
}

std::map<std::string, ModuleWeights> Checkpoint::take_quantized() {
  if (!unwritable_stack_.empty())
    fail("tensor {} stacks all experts, which cannot be written quantized; -q at load can take it", unwritable_stack_);
  return std::move(quantized_);
}

void Checkpoint::leave_unread(const std::string& module, const std::string& reason) {
  not_run_.push_back(module);
  if (stores(module) && std::ranges::count(unread_[reason], module) == 0) unread_[reason].push_back(module);
}

ModuleWeights Checkpoint::linear(const Module& module) {
  if (++linear_layers_ > kMaxLinearLayers) fail("the config calls for more than {} linear layers", kMaxLinearLayers);
  ModuleWeights weights = as_stored(module);
  const std::string& named = options_.quantization;
  if (!dialect_ && !named.empty()) weights = quantized(module, weights.source);
  const WeightFormat& format = weights.scheme.weights;
  if (is_quantizer_name(named)) {
    const WeightFormat wanted = quantizer_format(named, module.inputs);
    stores_named_format_ |= bit_width(wanted.element) == bit_width(format.element) &&
                            is_integer(wanted.element) == is_integer(format.element) &&
                            wanted.is_mx() == format.is_mx();
  }

  std::optional<ActivationRounding>& rounding = weights.scheme.activations;
  const bool left_out_by_producer = dialect_ && !format.has_scales();
  if (options_.activations != "none" && options_.activations != "auto" && !left_out_by_producer) {
    // Naming the format that the checkpoint declares keeps the checkpoint's scale rule.
    const ActivationRounding asked = activation_rounding_named(options_.activations);
    if (!rounding || rounding->element != asked.element || rounding->group != asked.group) rounding = asked;
  }
  if (!dialect_ && !named.empty()) quantized_[module.name] = weights;
  return weights;
}

ModuleWeights Checkpoint::quantized(const Module& module, std::shared_ptr<const WeightSource> floats) {
  Scheme scheme{quantizer_format(options_.quantization, module.inputs)};
  if (options_.rotation != 0) {
    scheme.transform.rotation = block_hadamard(options_.rotation, module.inputs, module.name);
    floats = std::make_shared<RotatedWeights>(std::move(floats), options_.rotation);
  }
  if (options_.dummy) return random(module, scheme);
  std::shared_ptr<SharedOuterScale>& outer = outer_scales_[module.name.substr(0, module.name.rfind('.'))];
  if (!outer) outer = std::make_shared<SharedOuterScale>(options_.threads);
  return {scheme, std::make_shared<QuantizedWeights>(std::move(floats), scheme.weights, outer)};
}

ModuleWeights Checkpoint::as_stored(const Module& module) {
  if (!dialect_) return floats(module);
  // Skip lists name the head as it is called inside the language model, whatever wraps that.
  const bool skipped =
      dialect_->skips(module.name) || (module.name.ends_with(".lm_head") && dialect_->skips("lm_head"));
  const Tensor* weight = tensors_ ? tensors_->find(module.name + ".weight") : nullptr;
  const bool packed = stores(module.name) ? weight == nullptr || !weight->wide_float() : !skipped;
  if (packed == skipped) against_skip_list_.push_back(module.name);
  if (!packed) return with_rotation(module, floats(module));
  asked_for_.push_back(module.name);
  ModuleWeights weights =
      tensors_ ? dialect_->read(*tensors_, module) : random(module, dialect_->declared_scheme(module));
  if (weight != nullptr && weight->transposed) weights = read_down_columns(*tensors_, module, std::move(weights));
  if (options_.activations == "none") weights.scheme.activations.reset();
  return with_rotation(module, std::move(weights));
}

ModuleWeights Checkpoint::router(const Module& module) {
  const Tensor* weight = tensors_ ? tensors_->find(module.name + ".weight") : nullptr;
  const bool packed = dialect_ && (tensors_ ? stores(module.name) && (weight == nullptr || !weight->wide_float())
                                            : dialect_->can_quantize_router(module.name));
  if (!packed) return tensors_ ? with_rotation(module, floats(module)) : floats(module);
  return as_stored(module);
}

bool Checkpoint::stores_quantized_table(const Module& module) const {
  const Tensor* weight = tensors_ ? tensors_->find(module.name + ".weight") : nullptr;
  const bool packed = stores(module.name) && (weight == nullptr || !weight->wide_float());
  return packed && dialect_ && dialect_->names().front() == "compressed-tensors";
}

ModuleWeights Checkpoint::table(const Module& module) {
  if (!stores_quantized_table(module)) return floats(module);
  asked_for_.push_back(module.name);
  ModuleWeights weights = dialect_->read(*tensors_, module);
  const Scheme& scheme = weights.scheme;
  if (scheme.activations || !scheme.transform.empty() || scheme.weights.has_outer_scale()) {
    fail("{} is {}, but a table cannot be looked up in NVFP4, with actorder or with rounded inputs", module.name,
         to_string(scheme));
  }
  return weights;
}

void Checkpoint::share_codes(const Module& table, const Module& head) {
  const Tensor* codes = stores(head.name) ? tensors_->find(table.name + ".weight") : nullptr;
  if (codes == nullptr || codes->wide_float() || tensors_->has_prefix(head.name + ".weight_packed") ||
      tensors_->find(head.name + ".weight") != nullptr)
    return;
  Tensor view = *codes;
  view.name = head.name + ".weight";
  tensors_->add_view(view);
}

ModuleWeights Checkpoint::tied(const Module& head, const Module& stored) {
  asked_for_.push_back(head.name);
  ModuleWeights weights = table(stored);
  if (weights.scheme.weights.has_scales() && !dialect_->skips(head.name) && options_.activations != "none") {
    weights.scheme.activations = dialect_->declared_scheme(head).activations;
    if (weights.scheme.activations.value_or(ActivationRounding{}).has_stored_scale())
      fail("{} rounds its inputs by a stored scale, but the checkpoint has no tensor of it", head.name);
  }
  return with_rotation(head, std::move(weights));
}

ModuleWeights Checkpoint::with_rotation(const Module& module, ModuleWeights weights) {
  if (dialect_) dialect_->add_rotation(tensors_ ? &*tensors_ : nullptr, module, weights.scheme);
  return weights;
}

ModuleWeights Checkpoint::floats(const Module& module) { return floats_of(module, module.name + ".weight"); }

ModuleWeights Checkpoint::floats_of(const Module& module, const std::string& tensor) {
  asked_for_.push_back(module.name);
  if (!tensors_) return random(module, {{dtype_}});
  const auto source =
      std::make_shared<FloatWeights>(tensors_->take(tensor, kWideFloats, {module.outputs, module.inputs}));
  return {{source->format()}, source};
}

std::vector<float> Checkpoint::array(const std::string& name, const Shape& shape, float neutral) {
  const int64_t size = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
  asked_for_.insert(asked_for_.end(), {name, name.substr(0, name.rfind('.'))});
  vector_values_ += size;
  if (vector_values_ > kMaxVectorValues)
    fail("the config calls for more than {} values in norms and biases, by {}", kMaxVectorValues, name);
  std::vector<float> values = tensors_ ? read_numbers(tensors_->take(name, kWideFloats, shape)) : std::vector<float>{};
  values.resize(size, neutral);
  return values;
}

std::vector<float> Checkpoint::integers_if_stored(const std::string& name, int size) {
  if (!tensors_ || tensors_->find(name) == nullptr) return {};
  return read_numbers(tensors_->take(name, {"I64", "I32", "U8", "BOOL"}, {size}));
}

std::vector<float> Checkpoint::integers(const std::string& name, const Shape& shape) {
  return tensors_ ? read_numbers(tensors_->take(name, {"I64", "I32"}, shape)) : std::vector<float>{};
}

std::vector<int64_t> Checkpoint::longs_if_stored(const std::string& name, int size) {
  if (!tensors_ || tensors_->find(name) == nullptr) return {};
  const Tensor tensor = tensors_->take(name, {"I64"}, {size});
  std::vector<int64_t> values(size);
  tensor.fetch(tensor.bytes);
  std::memcpy(values.data(), tensor.bytes.data(), tensor.bytes.size());
  return values;
}

std::vector<Tensor> Checkpoint::mapped_table(const std::string& module, int64_t rows, int columns, int parts) {
  asked_for_.push_back(module);
  if (!tensors_) return {};
  Dtypes dtypes = kWideFloats;
  dtypes.emplace_back("F8_E4M3");
  if (tensors_->find(module + ".weight") != nullptr)
    return {tensors_->take(module + ".weight", dtypes, {rows, columns})};
  std::vector<Tensor> tensors;
  int64_t found = 0;
  for (int part = 0; part < parts; ++part) {
    const std::string name = fmt::format("{}.shard_{}.weight", module, part);
    const Tensor* stored = tensors_->find(name);
    if (stored == nullptr && found == rows) break;
    if (stored == nullptr) fail("missing tensor {}", name);
    const int64_t own_rows = stored->shape.size() == 2 ? stored->shape.front() : 1;
    tensors.push_back(tensors_->take(name, dtypes, {own_rows, columns}));
    if (stored->dtype != tensors.front().dtype)
      fail("tensor {} is {}, but the first part of its table is {}", name, stored->dtype, tensors.front().dtype);
    found += own_rows;
  }
  if (found != rows) fail("the {} parts of {} have {} rows, but the config calls for {}", parts, module, found, rows);
  return tensors;
}

std::optional<KvScales> Checkpoint::kv_scales(const std::string& attention, bool latent) {
  if (!options_.fp8_kv) return std::nullopt;
  if (dialect_) dialect_->check_fp8_kv(attention);
  return tensors_ ? take_kv_scales(*tensors_, attention, latent) : KvScales{};
}

ModuleWeights Checkpoint::random(const Module& module, const Scheme& scheme) {
  return {scheme, std::make_shared<RandomWeights>(scheme.weights, module.outputs, module.inputs, random_matrices_++)};
}

void Checkpoint::note_unmatched_skips() {
  // Skip lists name the head as it is called inside the language model, whatever wraps that.
  asked_for_.emplace_back("lm_head");
  asked_for_.insert(asked_for_.end(), not_run_.begin(), not_run_.end());
  std::vector<std::string> entries = dialect_->unmatched_skips(asked_for_);
  if (tensors_ && !entries.empty()) {
    for (const std::string& name : tensors_->names())
      asked_for_.insert(asked_for_.end(), {name, name.substr(0, name.rfind('.'))});
    entries = dialect_->unmatched_skips(asked_for_);
  }
  std::erase_if(entries, [&](const std::string& entry) {
    return std::ranges::any_of(not_run_,
                               [&](const std::string& module) { return entry.find(module) != std::string::npos; });
  });
  if (entries.empty()) return;
  constexpr size_t kShown = 5;
  const size_t count = entries.size();
  entries.resize(std::min(count, kShown));
  notices_.push_back(fmt::format("nothing in the model matches '{}'{} in the config's skip list", join(entries, "', '"),
                                 count > kShown ? fmt::format(" and {} more", count - kShown) : ""));
}

void Checkpoint::finish() {
  if (dialect_ && !options_.quantization.empty() && !stores_named_format_) {
    const std::vector<std::string> names = dialect_->names();
    if (std::ranges::find(names, options_.quantization) == names.end()) {
      fail("--quantization {} does not name this checkpoint, which is quantized with {}; leave the flag out",
           options_.quantization, names.front());
    }
  }
  if (dialect_ && dialect_->shares_scales_across_tokens() && options_.activations == "auto") {
    notices_.emplace_back(
        "the checkpoint asks for one dynamic scale over all tokens of a batch; each token gets its own, as in "
        "decoding");
  }
  if (dialect_ && !dialect_->rounding_note().empty() && options_.activations == "auto")
    notices_.push_back(dialect_->rounding_note());
  if (dialect_) note_unmatched_skips();
  if (!tensors_) return;
  std::vector<std::string> unread_scales;
  tensors_->audit([&](const std::string& name) {
    const auto holds_it = [&](const std::string& module) { return name.starts_with(module + "."); };
    if (std::ranges::any_of(unread_, [&](const auto& entry) { return std::ranges::any_of(entry.second, holds_it); }))
      return true;
    if (is_kv_scale(name)) unread_scales.push_back(name);
    return is_kv_scale(name) || name.ends_with("rotary_emb.inv_freq") || (dialect_ && dialect_->is_leftover(name));
  });
  for (const auto& [reason, modules] : unread_) {
    constexpr size_t kMaxNamed = 6;
    const std::string names = modules.size() <= kMaxNamed
                                  ? join(modules)
                                  : fmt::format("{} and {} more", modules.front(), modules.size() - 1);
    notices_.push_back(fmt::format("skipping {}, since {}", names, reason));
  }
  if (!unread_scales.empty()) {
    notices_.push_back(options_.fp8_kv
                           ? fmt::format("scales such as {} are left unread, since the FP8 cache has no use for them",
                                         unread_scales.front())
                           : "the checkpoint's KV scales are left unread, since KV is not 8-bit; "
                             "--kv-cache-dtype fp8 uses them");
  }
  if (!against_skip_list_.empty()) {
    notices_.push_back(
        fmt::format("the config's skip list is wrong about {} of the layers, such as {}; going by what is stored",
                    against_skip_list_.size(), against_skip_list_.front()));
  }
}

}  // namespace nybble
