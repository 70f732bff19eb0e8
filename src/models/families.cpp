#include "models/families.h"

#include <numeric>

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/config.h"
#include "ops/portable_op.h"
#include "ops/spread_logits/spread_logits.h"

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
    {"Qwen3NextForCausalLM", "qwen3_next", describe_qwen3_next},
    {"Qwen3_5ForConditionalGeneration", "qwen3_5", describe_qwen3_5},
    {"Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", describe_qwen3_5_moe},
    {"Qwen4ExpForConditionalGeneration", "qwen4_exp", describe_qwen4_exp},
    {"Qwen2_5OmniForConditionalGeneration", "qwen2_5_omni", describe_qwen2_5_omni},
    {"GptOssForCausalLM", "gpt_oss", describe_gpt_oss},
    {"DeepseekV3ForCausalLM", "deepseek_v3", describe_deepseek_v3},
    {"KimiK25ForConditionalGeneration", "kimi_k25", describe_kimi_k25},
    {"MiniMaxM3SparseForConditionalGeneration", "minimax_m3_vl", describe_minimax_m3},
    {"Gemma3ForConditionalGeneration", "gemma3", describe_gemma3},
    {"Gemma4ForConditionalGeneration", "gemma4", describe_gemma4},
    {"Gemma4UnifiedForConditionalGeneration", "gemma4_unified", describe_gemma4_unified},
    {"Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl", describe_qwen2_5_vl},
    {"Qwen3VLForConditionalGeneration", "qwen3_vl", describe_qwen3_vl},
    {"Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", describe_qwen3_vl_moe},
    {"MistralForCausalLM", "mistral", describe_mistral},
    {"Mistral3ForConditionalGeneration", "mistral3", describe_mistral3},
    {"Mistral4ForCausalLM", "mistral4", describe_mistral4},
    {"Llama4ForConditionalGeneration", "llama4", describe_llama4},
    {"MiniMaxM2ForCausalLM", "minimax_m2", describe_minimax_m2},
    {"Glm4MoeForCausalLM", "glm4_moe", describe_glm4_moe},
    {"Glm4MoeLiteForCausalLM", "glm4_moe_lite", describe_glm4_moe_lite},
    {"GraniteForCausalLM", "granite", describe_granite},
    {"GraniteMoeForCausalLM", "granitemoe", describe_granite_moe},
    {"GraniteMoeHybridForCausalLM", "granitemoehybrid", describe_granite_hybrid},
    {"NemotronHForCausalLM", "nemotron_h", describe_nemotron_h},
    {"DeepseekV32ForCausalLM", "deepseek_v32", describe_deepseek_v32},
    {"GlmMoeDsaForCausalLM", "glm_moe_dsa", describe_glm5},
    {"DeepseekV4ForCausalLM", "deepseek_v4", describe_deepseek_v4},
    {"Glm5NextForConditionalGeneration", "glm5_next", describe_glm5_flash},
    {"Phi3ForCausalLM", "phi3", describe_phi3},
    {"MuseGlimmerForConditionalGeneration", "muse_glimmer", describe_muse_glimmer},
    {"Idefics3ForConditionalGeneration", "idefics3", describe_smolvlm},
});

// The same families, as other classes and releases call them.
constexpr auto kOtherNames = std::to_array<Family>({
    {"Qwen3_5ForCausalLM", "qwen3_5_text", describe_qwen3_5},
    {"Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", describe_qwen3_5_moe},
    {"Qwen4ExpForCausalLM", "qwen4_exp_text", describe_qwen4_exp},
    {"Qwen2_5OmniModel", "qwen2_5_omni", describe_qwen2_5_omni},
    {"Qwen2_5OmniThinkerForConditionalGeneration", "qwen2_5_omni_thinker", describe_qwen2_5_omni},
    {"DeepseekV3ForCausalLM", "kimi_k2", describe_deepseek_v3},
    {"Kimi_K25ForConditionalGeneration", "kimi_k25", describe_kimi_k25},
    {"MiniMaxM3SparseForCausalLM", "minimax_m3", describe_minimax_m3},
    {"MiniMaxM3VLForCausalLM", "minimax_m3_vl_text", describe_minimax_m3},
    {"Gemma3ForCausalLM", "gemma3_text", describe_gemma3},
    {"Gemma4ForCausalLM", "gemma4_text", describe_gemma4},
    {"Gemma4UnifiedForCausalLM", "gemma4_unified_text", describe_gemma4_unified},
    {"MinistralForCausalLM", "ministral", describe_mistral},
    {"Ministral3ForCausalLM", "ministral3", describe_ministral3},
    {"Llama4ForCausalLM", "llama4_text", describe_llama4},
    {"SmolVLMForConditionalGeneration", "smolvlm", describe_smolvlm},
});

struct Unsupported {
  const char* architecture;
  const char* model_type;
  const char* needs;
};

constexpr auto kUnsupported = std::to_array<Unsupported>({
    {"DeepseekV41ForCausalLM", "deepseek_v41", "pooled KV that layers share, and n-gram tables"},
    {"KimiK3ForConditionalGeneration", "kimi_k3", "attention over earlier layers' residuals, and gated MLA"},
});

// The class of the decoder alone, and its classifier, are named as the language model is up to their endings.
std::string without_task(const std::string& architecture) {
  for (const std::string_view ending :
       {"forcausallm", "forconditionalgeneration", "forsequenceclassification", "textmodel", "model"}) {
    if (architecture.ends_with(ending)) return architecture.substr(0, architecture.size() - ending.size());
  }
  return architecture;
}

// The architecture decides where there is one: a classifier shares its model type with the language model.
const Family& family_of(const Setting& config, bool pools = false) {
  const std::vector<Setting> architectures = config["architectures"].items();
  const Setting name = architectures.empty() ? config["model_type"] : architectures.front();
  const auto matches = [&](const auto& family) {
    if (architectures.empty()) return name.keyword() == family.model_type;
    const std::string own = ascii_lower(family.architecture);
    return pools ? without_task(name.keyword()) == without_task(own) : name.keyword() == own;
  };
  std::vector<std::string> known;
  for (const Family& family : kFamilies) {
    if (matches(family)) return family;
    known.emplace_back(family.architecture);
  }
  if (const auto* family = std::ranges::find_if(kOtherNames, matches); family != kOtherNames.end()) return *family;
  if (const auto* family = std::ranges::find_if(kUnsupported, matches); family != kUnsupported.end())
    name.reject(fmt::format("is '{}', which is not supported: it needs {}", name.as<std::string>(), family->needs));
  name.reject(fmt::format("is '{}', an unknown architecture; {} are supported", name.as<std::string>(), join(known)));
}

}  // namespace

Program describe_model(Checkpoint& checkpoint, bool with_mtp, std::optional<int> max_model_len, Towers* towers) {
  const Family& family = family_of(checkpoint.config(), checkpoint.pooling().has_value());
  Program program;
  family.describe({checkpoint, program, program.main, with_mtp, max_model_len, towers});
  program.architecture = family.architecture;
  if (with_mtp && !program.drafter)
    fail("the method mtp needs a model with a layer for multi-token prediction, such as DeepSeek-V3 or Qwen3.5");
  checkpoint.finish();
  return program;
}

namespace {

// Has the drafter sample among the model's tokens.
void spread_draft_logits(Program& program, Stack& drafter) {
  std::vector<int32_t> tokens = std::move(drafter.token_of_logit);
  if (tokens.empty()) {
    if (drafter.vocabulary == program.main.vocabulary) return;
    tokens.resize(drafter.vocabulary);
    std::iota(tokens.begin(), tokens.end(), 0);
  }
  Node sample = program.nodes.back();
  program.nodes.pop_back();
  drafter.vocabulary = program.main.vocabulary;
  const View all = program.add_value({"logits of all tokens", ValueType::kFloat32, drafter.vocabulary, 1, true});
  program.add(SpreadLogitsOp(tokens, drafter.vocabulary), {drafter.logits}, all, sample.module);
  sample.output = drafter.logits = all;
  program.nodes.push_back(std::move(sample));
}

}  // namespace

void add_drafter(Program& program, Checkpoint& checkpoint, std::optional<int> max_model_len) {
  // Models of one tokenizer may pad their tables differently.
  constexpr int kMaxPadding = 1024;
  const int vocabulary = read_size(text_config(checkpoint.config())["vocab_size"]);
  if (std::abs(vocabulary - program.main.vocabulary) > kMaxPadding)
    fail("its vocabulary of {} tokens is not the model's of {}", vocabulary, program.main.vocabulary);
  program.passes = kDraftPasses;
  program.drafter.emplace().module_prefix = "draft.";
  (is_eagle3(checkpoint.config()) ? describe_eagle3 : family_of(checkpoint.config()).describe)(
      {checkpoint, program, *program.drafter, false, max_model_len});
  checkpoint.finish();
  spread_draft_logits(program, *program.drafter);
  for (const Node& node : program.nodes) {
    const auto* op = node.as<PortableOp>();
    if (node.passes == kDraftPasses && op != nullptr && op->state_floats() > 0)
      fail("it has recurrent layers, which a drafter cannot have; the methods mtp and ngram need no other model");
  }
}

}  // namespace nybble
