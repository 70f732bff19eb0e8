#include "models/families.h"

#include <fmt/core.h>

#include <array>

#include "base/strings.h"

namespace nybble {
namespace {

struct Family {
  const char* architecture;
  const char* model_type;
  std::unique_ptr<Model> (*describe)(Checkpoint&);
};

constexpr std::array<Family, 3> kFamilies = {{
    {"LlamaForCausalLM", "llama", describe_llama},
    {"Qwen2ForCausalLM", "qwen2", describe_qwen2},
    {"Qwen3ForCausalLM", "qwen3", describe_qwen3},
}};

// The architecture decides where there is one: a classifier shares its model type with the language model.
const Family& family_of(const Setting& config) {
  const std::vector<Setting> architectures = config["architectures"].items();
  const Setting name = architectures.empty() ? config["model_type"] : architectures.front();
  std::vector<std::string> known;
  for (const Family& family : kFamilies) {
    if (name.keyword() == ascii_lower(architectures.empty() ? family.model_type : family.architecture)) return family;
    known.emplace_back(family.architecture);
  }
  name.reject(fmt::format("is '{}', an unknown architecture; {} are supported", name.as<std::string>(), join(known)));
}

}  // namespace

std::unique_ptr<Model> describe_model(Checkpoint& checkpoint) {
  const Family& family = family_of(checkpoint.config());
  std::unique_ptr<Model> model = family.describe(checkpoint);
  model->architecture = family.architecture;
  checkpoint.finish();
  return model;
}

}  // namespace nybble
