#pragma once

// The interface of a dialect, which translates one producer's quantization config and tensors into a Scheme and a
// WeightSource. Checkpoint opens one and asks it about each linear layer. Each producer has a file in this folder.

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "base/json.h"
#include "checkpoint/tensor_store.h"
#include "formats/weights.h"

namespace nybble {

// A linear layer of the model, by the name that the checkpoint gives it.
struct Module {
  std::string name;
  int outputs = 0;
  int inputs = 0;
};

struct ModuleWeights {
  Scheme scheme;
  std::shared_ptr<const WeightSource> source;
};

// How one producer spells quantized layers, in the config and in tensors.
class Dialect {
 public:
  virtual ~Dialect() = default;

  // What --quantization may call it, the usual name first.
  virtual std::vector<std::string> names() const = 0;

  // What the config alone says of a module, which is all that dummy weights can go by.
  virtual bool skips(const std::string& module) const = 0;
  virtual Scheme declared_scheme(const Module& module) const = 0;
  // The entries of the config's skip lists that match none of these modules and tensors.
  virtual std::vector<std::string> unmatched_skips(const std::vector<std::string>& names) const = 0;
  // Producers leave most routers as floats, whether their skip lists say so or not.
  virtual bool can_quantize_router(const std::string& /*module*/) const { return false; }

  // Takes the tensors of a module that has no plain float weight.
  virtual ModuleWeights read(TensorStore& tensors, const Module& module) const = 0;

  // Adds the rotation of a module, which it may have whether it is quantized or not. Dummy weights have no tensors.
  virtual void add_rotation(TensorStore* /*tensors*/, const Module& /*module*/, Scheme& /*scheme*/) {}
  // Whether a tensor is a by-product of quantizing that the producer saves and never reads.
  virtual bool is_leftover(const std::string& /*tensor*/) const { return false; }

  // Whether the config asks for a dynamic scale over a whole batch. That would let requests change each other's
  // answers, so the scheme has one for each token.
  virtual bool shares_scales_across_tokens() const { return false; }
  // Any other way in which the schemes round inputs differently from the producer, as a notice for the user.
  virtual std::string rounding_note() const { return {}; }

  // Fails if the config gives an attention module a quantized cache other than E4M3 with one static scale.
  virtual void check_fp8_kv(const std::string& /*attention*/) const {}
};

[[noreturn]] void reject_kv_scheme(const Setting& scheme);
// For the `kv_cache_scheme` of compressed-tensors, and for those of ModelOpt and fp8, which may also be a keyword.
void check_kv_cache_scheme(const Setting& scheme);

// The reader for a model's quantization config, wherever its producer keeps that; null if there is none.
std::unique_ptr<Dialect> open_dialect(const std::filesystem::path& folder, const Setting& config);

std::unique_ptr<Dialect> open_auto_round(const Setting& quantization, const Setting& model);
std::unique_ptr<Dialect> open_awq(const Setting& quantization);
std::unique_ptr<Dialect> open_compressed_tensors(const Setting& quantization);
std::unique_ptr<Dialect> open_fbgemm(const Setting& quantization);
std::unique_ptr<Dialect> open_fp8(const Setting& quantization, const Setting& model);
std::unique_ptr<Dialect> open_gptq(const Setting& quantization);
std::unique_ptr<Dialect> open_modelopt(const Setting& quantization);
std::unique_ptr<Dialect> open_mxfp4(const Setting& quantization);
std::unique_ptr<Dialect> open_quark(const Setting& quantization);

}  // namespace nybble
