#include "models/families.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/config.h"

namespace nybble {
namespace {

struct Family {
  const char* architecture;
  const char* model_type;
  void (*describe)(const Blueprint&);
};

constexpr auto kFamilies = std::to_array<Family>({
    {"LlamaForCausalLM", "llama", describe_llama},
    {"Qwen2ForCausalLM", "qwen2", describe_qwen2},
    {"Qwen3ForCausalLM", "qwen3", describe_qwen3},
    {"Qwen3MoeForCausalLM", "qwen3_moe", describe_qwen3_moe},
    {"Qwen2_5OmniForConditionalGeneration", "qwen2_5_omni", describe_qwen2_5_omni},
    {"GptOssForCausalLM", "gpt_oss", describe_gpt_oss},
    {"DeepseekV3ForCausalLM", "deepseek_v3", describe_deepseek_v3},
    {"KimiK25ForConditionalGeneration", "kimi_k25", describe_kimi_k25},
    {"MiniMaxM3SparseForConditionalGeneration", "minimax_m3_vl", describe_minimax_m3},
});

// The same families, as other classes and releases call them.
constexpr auto kOtherNames = std::to_array<Family>({
    {"Qwen2_5OmniModel", "qwen2_5_omni", describe_qwen2_5_omni},
    {"Qwen2_5OmniThinkerForConditionalGeneration", "qwen2_5_omni_thinker", describe_qwen2_5_omni},
    {"DeepseekV3ForCausalLM", "kimi_k2", describe_deepseek_v3},
    {"Kimi_K25ForConditionalGeneration", "kimi_k25", describe_kimi_k25},
    {"MiniMaxM3SparseForCausalLM", "minimax_m3", describe_minimax_m3},
    {"MiniMaxM3VLForCausalLM", "minimax_m3_vl_text", describe_minimax_m3},
});

// The architecture decides where there is one: a classifier shares its model type with the language model.
const Family& family_of(const Setting& config) {
  const std::vector<Setting> architectures = config["architectures"].items();
  const Setting name = architectures.empty() ? config["model_type"] : architectures.front();
  const auto matches = [&](const Family& family) {
    return name.keyword() == ascii_lower(architectures.empty() ? family.model_type : family.architecture);
  };
  std::vector<std::string> known;
  for (const Family& family : kFamilies) {
    if (matches(family)) return family;
    known.emplace_back(family.architecture);
  }
  if (const auto* family = std::ranges::find_if(kOtherNames, matches); family != kOtherNames.end()) return *family;
  name.reject(fmt::format("is '{}', an unknown architecture; {} are supported", name.as<std::string>(), join(known)));
}

}  // namespace

std::unique_ptr<Model> describe_model(Checkpoint& checkpoint, const Placement& placement, bool with_mtp) {
  const Family& family = family_of(checkpoint.config());
  auto model = std::make_unique<Model>(placement);
  family.describe({checkpoint, *model, model->main, with_mtp});
  model->architecture = family.architecture;
  if (with_mtp && !model->drafter)
    fail("the method mtp needs a DeepSeek-style model with num_nextn_predict_layers above 0");
  checkpoint.finish();
  return model;
}

void add_drafter(Model& model, Checkpoint& checkpoint) {
  // Models of one tokenizer may pad their tables differently.
  constexpr int kMostPadding = 1024;
  const int vocabulary = read_size(text_config(checkpoint.config())["vocab_size"]);
  if (std::abs(vocabulary - model.main.vocabulary) > kMostPadding)
    fail("its vocabulary of {} tokens is not the model's of {}", vocabulary, model.main.vocabulary);
  const size_t linears = model.linears.size();
  const size_t attentions = model.attentions.size();
  model.placement.offload_bytes = 0;
  (is_eagle3(checkpoint.config()) ? describe_eagle3 : family_of(checkpoint.config()).describe)(
      {checkpoint, model, model.drafter.emplace()});
  checkpoint.finish();
  for (size_t i = linears; i < model.linears.size(); ++i) {
    for (std::string& module : model.linears[i].modules) module.insert(0, "draft.");
  }
  for (size_t i = attentions; i < model.attentions.size(); ++i) model.attentions[i].module.insert(0, "draft.");
}

}  // namespace nybble
