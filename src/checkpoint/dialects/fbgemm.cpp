// The method fbgemm_fp8, in which Meta published Llama 3.1 405B: FP8 weights with a scale for each row.

#include "checkpoint/dialects/module_reader.h"
#include "checkpoint/dialects/skip_list.h"

namespace nybble {
namespace {

class Fbgemm : public Dialect {
 public:
  explicit Fbgemm(const Setting& config) { skipped_.add(config["modules_to_not_convert"], SkipList::Syntax::kParts); }

  std::vector<std::string> names() const override { return {"fbgemm_fp8"}; }
  bool skips(const std::string& module) const override {
    return matches_part("lm_head", module) || skipped_.matches(module);
  }
  std::vector<std::string> unmatched_skips(const std::vector<std::string>& names) const override {
    return skipped_.unmatched(names);
  }

  // FBGEMM rounds each token to FP8, and clips it at activation_scale_ub so that an outlier cannot flush the rest to
  // zero. No kernel of ours clips, and rounding without that would be worse than either.
  Scheme declared_scheme(const Module& /*module*/) const override { return {{Element::kE4M3}}; }
  std::string rounding_note() const override {
    return "the checkpoint rounds inputs to FP8 after clipping them at activation_scale_ub, which is not supported; "
           "they are left unrounded, and --activations fp8 rounds them without the clip";
  }

  ModuleWeights read(TensorStore& tensors, const Module& module) const override {
    ModuleReader reader(tensors, module, declared_scheme(module));
    reader.codes("weight");
    reader.scales("weight_scale");
    return reader.finish();
  }

 private:
  SkipList skipped_;
};

}  // namespace

std::unique_ptr<Dialect> open_fbgemm(const Setting& quantization) { return std::make_unique<Fbgemm>(quantization); }

}  // namespace nybble
