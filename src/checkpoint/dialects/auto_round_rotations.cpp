#include "checkpoint/dialects/auto_round_rotations.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "checkpoint/config.h"
#include "checkpoint/dialects/fields.h"
#include "checkpoint/dialects/module_reader.h"
#include "checkpoint/dialects/names.h"

namespace nybble {
namespace {

// The values of a layer's spinquant_r1_type and spinquant_r4_type.
constexpr int kSpinHadamard = 0;
constexpr int kSpinSigns = 1;
constexpr int kSpinTrained = 2;

bool is_down(const Module& module) { return module.name.ends_with(".down_proj"); }

// Whether it reads the normalised residual stream.
bool follows_norm(const Module& module) {
  return matches_any_glob({"*.[qkv]_proj", "*.gate_proj", "*.up_proj"}, module.name);
}

// Both of these methods look for a dense MLP in each layer, and leave other weights as they were.
void refuse_experts(const Setting& config, const Module& module) {
  if (matches_part("*experts", module.name))
    config.reject(fmt::format("would rotate {}, but auto-round does not rotate experts in this way", module.name));
}

int block_of(const Setting& setting, const Module& module) {
  const int size = setting.value_or(0) <= 0 ? module.inputs : read_size(setting);
  if (module.inputs % size != 0)
    setting.reject(fmt::format("does not divide the {} inputs of {}", module.inputs, module.name));
  return size;
}

// auto-round takes other sizes from a table of its own, which it does not save.
Rotation sylvester_for(const Setting& setting, int size, const Module& module) {
  if (!std::has_single_bit<unsigned>(size)) {
    setting.reject(
        fmt::format("gives {} a Hadamard matrix of {}, which is neither a power of two nor stored", module.name, size));
  }
  return Rotation::hadamard(size);
}

// Whether auto-round, rotating in place, fuses the rotation into this family's weights unless it is told otherwise.
bool fuses_by_default(const Setting& model) {
  const std::string family = model["model_type"].keyword();
  return family == "llama" || family == "qwen2" || family == "qwen3";
}

// Rotating in place fails on a model that lacks any of these layers, so such a model was not rotated that way.
bool has_llama_blocks(const TensorStore& tensors, int layers) {
  for (int layer = 0; layer < layers; ++layer) {
    for (const char* name :
         {"self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"}) {
      if (!tensors.has_prefix(fmt::format("model.layers.{}.{}_proj.", layer, name))) return false;
    }
  }
  return true;
}

// Fusing moves the weights of every norm of the residual stream into the layers after it, and leaves exact ones.
bool has_folded_norms(const TensorStore& tensors, int layers) {
  const auto is_all_ones = [&](const std::string& norm) {
    const Tensor* weight = tensors.find(norm + ".weight");
    return weight != nullptr && weight->wide_float() && weight->shape.size() == 1 &&
           std::ranges::count(read_numbers(*weight), 1.0F) == weight->shape[0];
  };
  for (int layer = 0; layer < layers; ++layer) {
    for (const char* norm : {"input_layernorm", "post_attention_layernorm"}) {
      if (!is_all_ones(fmt::format("model.layers.{}.{}", layer, norm))) return false;
    }
  }
  return is_all_ones("model.norm");
}

// `fallback` if the tensor is missing, which fails the audit later.
int take_integer(TensorStore& tensors, const std::string& name, int fallback) {
  const std::vector<float> value = read_numbers(tensors.take(name, {"I32", "I64"}, {1}));
  return value.empty() ? fallback : static_cast<int>(std::clamp(value[0], -1e9F, 1e9F));
}

}  // namespace

AutoRoundRotations::AutoRoundRotations(const Setting& quantization, Setting model) : model_(std::move(model)) {
  const Setting hadamard = quantization["rotation_config"];
  if (const Setting spin = quantization["spinquant_config"]; !is_unset(spin)) {
    refuse_if_set(hadamard, "adds a second rotation to that of spinquant_config");
    require_one_of(spin["algorithm"], {"spinquant"});
    kind_ = Kind::kSpinQuant;
    config_ = spin;
  }
  if (is_unset(hadamard)) return;
  config_ = hadamard;
  block_ = hadamard["block_size"];
  require_one_of(hadamard["algorithm"], {"hadamard"});
  require_one_of(hadamard["backend"], {"auto", "inplace", "transform"});
  require_one_of(hadamard["hadamard_type"],
                 {"hadamard", "random_hadamard", "quarot_hadamard", "inplace_hadamard", "inplace_quarot_hadamard"});
  const std::string type = hadamard["hadamard_type"].keyword("hadamard");
  const std::string backend = hadamard["backend"].keyword("auto");
  const std::string data = quantization["data_type"].keyword("int");
  const Setting fuse = hadamard["fuse_online_to_weight"];
  random_ = type == "random_hadamard";
  const bool has_blocks = data.starts_with("mx_fp") || data.starts_with("nv_fp");
  if (backend != "inplace" && (type == "hadamard" || random_) && has_blocks && !fuse.value_or(false)) {
    kind_ = Kind::kEachQuantized;
    block_ = block_ | quantization["group_size"];
    may_be_in_place_ = backend == "auto" && !random_;
    return;
  }
  if (backend == "transform")
    hadamard["backend"].reject("is 'transform', which needs MX or NV floats and nothing fused");
  if (random_)
    hadamard["hadamard_type"].reject(
        "is 'random_hadamard', whose matrices auto-round does not save when it rotates in place");
  kind_ = fuse.value_or(fuses_by_default(model_)) ? Kind::kFused : Kind::kEachInBlock;
  if (kind_ == Kind::kEachInBlock && !hadamard["allow_online_rotation"].value_or(true))
    hadamard["allow_online_rotation"].reject("is false, but the rotations were not fused into the weights");
}

std::optional<Rotation> AutoRoundRotations::rotation_of(TensorStore* tensors, const Module& module, bool quantized) {
  if (tensors != nullptr && std::exchange(may_be_in_place_, false)) tell_backend(*tensors);
  if (kind_ == Kind::kEitherUnfused) require_backends_agree(module, quantized);
  if (kind_ == Kind::kSpinQuant) return spinquant(tensors, module, quantized);
  if (kind_ == Kind::kFused || kind_ == Kind::kEachInBlock) return in_place(module);
  // auto-round rotates a weight as it rounds it. So a quantized head is rotated and a layer of floats is not,
  // although its own loader does the opposite with both.
  if (kind_ == Kind::kNone || !quantized) return std::nullopt;
  return random_ ? stored_random(tensors, module) : sylvester_for(block_, block_of(block_, module), module);
}

bool AutoRoundRotations::is_leftover(const std::string& tensor) const {
  return kind_ == Kind::kSpinQuant && tensor.starts_with("spinquant_R") && tensor.find('.') == std::string::npos;
}

// R3 turns queries and keys alike, which cancels in their product unless the keys are rounded in between.
void AutoRoundRotations::check_fp8_kv() const {
  if (kind_ == Kind::kSpinQuant && config_["r3"].value_or(false))
    config_["r3"].reject(
        "rotates the keys before they are cached, which --kv-cache-dtype fp8 does not; leave the flag out");
}

// auto-round strips "inplace_" from hadamard_type before it saves the config, and leaves the backend as "auto". A
// checkpoint made with inplace_hadamard then has the very config of one whose layers were rotated one by one.
void AutoRoundRotations::tell_backend(const TensorStore& tensors) {
  const int layers = read_size(model_["num_hidden_layers"]);
  if (!has_llama_blocks(tensors, layers)) return;
  const Setting fuse = config_["fuse_online_to_weight"];  // absent or false
  // Fusing also unties the head. AR_FUSE_ONLINE_ROTATION makes it the default for every family.
  if (!fuse && !model_["tie_word_embeddings"].value_or(false) && has_folded_norms(tensors, layers)) {
    kind_ = Kind::kFused;
    block_ = config_["block_size"];
  } else if (!fuse.value_or(fuses_by_default(model_))) {
    kind_ = Kind::kEitherUnfused;
  }
}

// With nothing fused, the backends store the same for a block's quantized layers, and leave no mark of their own.
void AutoRoundRotations::require_backends_agree(const Module& module, bool quantized) const {
  const bool is_in_block = follows_norm(module) || is_down(module) || module.name.ends_with(".o_proj");
  if (is_in_block == quantized && (!quantized || config_["block_size"])) return;
  config_["backend"].reject(fmt::format(
      "does not say how auto-round rotated the weights, and its two ways differ for {}. Add --hf-overrides "
      R"('{{"quantization_config": {{"rotation_config": {{"backend": "transform"}}}}}}', with "inplace" if the )"
      "checkpoint was made with inplace_hadamard",
      module.name));
}

std::optional<Rotation> AutoRoundRotations::in_place(const Module& module) {
  refuse_experts(config_, module);
  const bool attention_output = module.name.ends_with(".o_proj");
  if (!attention_output && !is_down(module) && (kind_ == Kind::kFused || !follows_norm(module))) return std::nullopt;
  if (attention_output && kind_ == Kind::kFused && block_.value_or(0) <= 0) return across_heads(module);
  return sylvester_for(block_, block_of(block_, module), module);
}

// Without blocks, the rotation inside each head is folded into v_proj, and that which mixes the heads is left.
Rotation AutoRoundRotations::across_heads(const Module& module) {
  const int heads = read_size(model_["num_attention_heads"]);
  const Rotation mixing = sylvester_for(block_, heads, module);
  const int width = std::max(module.inputs / heads, 1);
  return shared(fmt::format("heads of {}", width), [&] {
    return Rotation::of_matrix(module.inputs, 1, [&](int i, std::span<float> row) {
      for (int j = 0; j < module.inputs; ++j) row[j] = i % width == j % width ? mixing.at(i / width, j / width) : 0;
    });
  });
}

Rotation AutoRoundRotations::stored_random(TensorStore* tensors, const Module& module) {
  const int size = block_of(block_, module);
  if (tensors == nullptr) return shared(fmt::format("dense {}", size), [&] { return dummy_rotation(size, false); });
  const std::string name = find_shared(*tensors, module, ".hadamard_matrix", {size, size});
  return shared(name, [&] { return read_rotation(tensors->take(name, kWideFloats, {size, size}), 1, true); });
}

std::optional<Rotation> AutoRoundRotations::spinquant(TensorStore* tensors, const Module& module, bool quantized) {
  const bool r1 = follows_norm(module) && config_["r1"].value_or(true) && config_["online_r1_rotation"].value_or(true);
  if (!r1 && !(is_down(module) && config_["r4"].value_or(false))) return std::nullopt;
  refuse_experts(config_, module);
  const int size = block_of(config_["rotation_size"], module);
  const bool random = config_[r1 ? "random_r1" : "random_r4"].value_or(false);
  // A layer of floats has rotated weights too, but no tensors of its own to say how.
  if (tensors == nullptr || !quantized) {
    if (!random) return spinquant_hadamard(tensors, module, size);
    if (tensors == nullptr) return shared(fmt::format("dense {}", size), [&] { return dummy_rotation(size, false); });
    const std::string name = r1 ? "spinquant_R1" : "spinquant_R4_matrix";
    return shared(name, [&] { return read_rotation(tensors->take(name, kWideFloats, {size, size}), 1); });
  }
  const std::string stem = module.name + (r1 ? ".spinquant_r1_" : ".spinquant_r4_");
  if (const int stored = take_integer(*tensors, stem + "size", size); stored != size)
    fail("tensor {}size is {}, but the config's spinquant_config.rotation_size calls for {}", stem, stored, size);
  const int type = take_integer(*tensors, stem + "type", kSpinHadamard);
  if (type == kSpinHadamard) return spinquant_hadamard(tensors, module, size);
  if (type == kSpinSigns)
    return read_rotation(tensors->take(stem + "matrix", {"I8"}, {size, size}), 1 / std::sqrt(size));
  if (type != kSpinTrained) fail("tensor {}type is {}, an unknown kind of rotation", stem, type);
  return read_rotation(tensors->take(stem + "matrix", kWideFloats, {size, size}), 1);
}

// Where the size is not a power of two, the matrix is the transpose of a small stored one, times Sylvester's.
Rotation AutoRoundRotations::spinquant_hadamard(TensorStore* tensors, const Module& module, int size) {
  if (tensors == nullptr) return shared(fmt::format("hadamard {}", size), [&] { return dummy_rotation(size, true); });
  const Tensor* stored = tensors->find("spinquant_R4_had_K");
  const int64_t side = stored == nullptr || stored->shape.size() != 2 ? 0 : stored->shape[0];
  if (std::has_single_bit<unsigned>(size) || !is_down(module) || side == 0 || size % side != 0)
    return sylvester_for(config_["rotation_size"], size, module);
  return shared(fmt::format("hadamard {}", size), [&] {
    const Rotation small = read_rotation(tensors->take(stored->name, kWideFloats, {side, side}), 1, true);
    const Rotation fast = sylvester_for(config_["rotation_size"], size / small.size(), module);
    std::vector<float> signs(fast.size());
    return Rotation::of_matrix(size, 1 / std::sqrt(side), [&](int i, std::span<float> row) {
      for (int j = 0; j < fast.size(); ++j) signs[j] = fast.at(i % fast.size(), j);
      for (int block = 0; block < small.size(); ++block) {
        const float factor = small.at(i / fast.size(), block);
        for (int j = 0; j < fast.size(); ++j) row[block * fast.size() + j] = factor * signs[j];
      }
    });
  });
}

const Rotation& AutoRoundRotations::shared(const std::string& key, FunctionRef<Rotation()> make) {
  const auto found = made_.find(key);
  return found != made_.end() ? found->second : made_.emplace(key, make()).first->second;
}

}  // namespace nybble
