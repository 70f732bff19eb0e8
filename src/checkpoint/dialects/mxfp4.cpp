// The method mxfp4, in which gpt-oss is published. Only experts are quantized.

#include "checkpoint/dialects/module_reader.h"
#include "checkpoint/dialects/skip_list.h"

namespace nybble {
namespace {

class Mxfp4 : public Dialect {
 public:
  explicit Mxfp4(const Setting& config) { skipped_.add(config["modules_to_not_convert"], SkipList::Syntax::kParts); }

  std::vector<std::string> names() const override { return {"mxfp4", "gpt_oss_mxfp4"}; }
  bool skips(const std::string& module) const override {
    return !matches_part("experts", module) || skipped_.matches(module);
  }
  std::vector<std::string> unmatched_skips(const std::vector<std::string>& names) const override {
    return skipped_.unmatched(names);
  }
  Scheme declared_scheme(const Module& /*module*/) const override { return {mx_format(Element::kE2M1)}; }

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

std::unique_ptr<Dialect> open_mxfp4(const Setting& quantization) { return std::make_unique<Mxfp4>(quantization); }

}  // namespace nybble
