#include "checkpoint/pooling.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/config.h"
#include "checkpoint/dialects/fields.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTransformerFile = "sentence_bert_config.json";
constexpr const char* kPipelineFile = "config_sentence_transformers.json";

// Its package has moved between releases.
std::string class_of_module(const Setting& module) {
  const auto type = module["type"].as<std::string>();
  return type.starts_with("sentence_transformers.") ? type.substr(type.rfind('.') + 1) : type;
}

Setting find_module(const Setting& modules, std::string_view name) {
  const std::vector<Setting> all = modules.items();
  const auto found = std::ranges::find(all, name, class_of_module);
  return found == all.end() ? Setting() : *found;
}

std::string config_of_module(const Setting& module) {
  const auto path = module["path"].as<std::string>();
  if (path.empty() || path.starts_with('.') || path.find('/') != std::string::npos)
    module["path"].reject("must name a folder beside it");
  return path + "/config.json";
}

// Older releases have a switch for each mode, and take the mean if none is on.
bool pools_by_mean(const Setting& config) {
  constexpr std::string_view kSwitch = "pooling_mode_";
  std::vector<std::string> modes;
  for (const Setting& mode : config["pooling_mode"].items()) modes.push_back(mode.keyword());
  for (const auto& [key, value] : config.entries()) {
    if (!config["pooling_mode"] && key.starts_with(kSwitch) && value.as<bool>())
      modes.push_back(key.substr(kSwitch.size()));
  }
  const std::string mode = join(modes, " and ");
  if (mode == "lasttoken") return false;
  if (!mode.empty() && mode != "mean" && mode != "mean_tokens")
    config["pooling_mode"].reject(fmt::format("is {:.80}; only lasttoken and mean are supported", mode));
  if (!config["include_prompt"].value_or(true)) config["include_prompt"].reject("must be true for a mean");
  return true;
}

bool is_sigmoid(const Setting& activation) {
  const std::string name = activation.keyword("sigmoid");
  if (!name.ends_with("sigmoid") && !name.ends_with("identity")) activation.reject("must be a Sigmoid or an Identity");
  return name.ends_with("sigmoid");
}

void read_pipeline(const fs::path& folder, const Setting& modules, Pooling& pooling) {
  for (const Setting& module : modules.items()) {
    const std::string name = class_of_module(module);
    const bool is_known = name == "Transformer" ? module["path"].value_or<std::string>("").empty()
                                                : name == "Pooling" || name == "Normalize" || name == "LogitScore";
    if (!is_known) module["type"].reject(fmt::format("is '{:.80}', a module that is not supported", name));
  }
  const Setting transformer = Setting::load_if_present(folder / kTransformerFile);
  refuse_if_set(transformer["do_lower_case"], "lowers the case of texts");
  refuse_if_set(transformer["query_expansion"], "pads queries");
  pooling.uses_template = static_cast<bool>(transformer["modality_config"]["message"]);
  pooling.template_variables = transformer["processing_kwargs"]["chat_template"];

  const Setting pipeline = Setting::load_if_present(folder / kPipelineFile);
  pooling.prompts = pipeline["prompts"];
  if (const Setting name = pipeline["default_prompt_name"])
    pooling.default_prompt = pooling.prompts[name.as<std::string>()].as<std::string>();
  if (pooling.task == Pooling::Task::kEmbed) {
    if (const Setting module = find_module(modules, "Pooling")) {
      pooling.takes_mean = pools_by_mean(Setting::load(folder / config_of_module(module)));
      pooling.activates = static_cast<bool>(find_module(modules, "Normalize"));
    }
    if (pipeline["truncate_dim"]) pooling.dimensions = read_size(pipeline["truncate_dim"]);
    return;
  }
  if (pipeline["activation_fn"]) pooling.activates = is_sigmoid(pipeline["activation_fn"]);
  if (const Setting module = find_module(modules, "LogitScore")) {
    const Setting tokens = Setting::load(folder / config_of_module(module));
    if (tokens["false_token_id"]) pooling.label_tokens.push_back(tokens["false_token_id"].as<int>());
    pooling.label_tokens.push_back(tokens["true_token_id"].as<int>());
  }
}

// vLLM's way to score with a language model's head. Its prompts are then vLLM's too, whatever other files say.
void read_label_names(const Setting& config, const Setting& names, Pooling& pooling) {
  for (const Setting& name : names.items()) pooling.label_names.push_back(name.as<std::string>());
  const size_t count = pooling.label_names.size();
  if (count != 1 && count != 2) names.reject("must be the token for yes, or those for no and yes");
  require_keyword(config["method"], count == 2 ? "from_2_way_softmax" : "no_post_processing");
  pooling.joins_pair = true;
}

void apply_pooler_config(const Setting& config, Pooling& pooling) {
  for (const auto& [key, value] : config.entries()) {
    if (key == "pooling_type" || key == "seq_pooling_type") {
      pooling.takes_mean = is_one_of(value, {"mean"}, {"last"});
    } else if (key == "use_activation" || key == "normalize" || key == "activation") {
      pooling.activates = value.as<bool>();
    } else if (key == "dimensions") {
      pooling.dimensions = read_size(value);
    } else {
      refuse_if_set(value, "changes the pooler");
    }
  }
}

}  // namespace

std::optional<Pooling> read_pooling(const fs::path& folder, const Setting& config, const PoolingOptions& options) {
  const bool converts = options.convert == "embed" || options.convert == "classify";
  const auto generates = [&]() -> std::optional<Pooling> {
    if (converts || !options.config.empty()) fail("--convert and --pooler-config need --runner pooling");
    return std::nullopt;
  };
  if (options.runner == "generate") return generates();
  const Setting modules = Setting::load_if_present(folder / "modules.json");
  const std::vector<Setting> architectures = config["architectures"].items();
  const std::string architecture = architectures.empty() ? "" : architectures.front().keyword();
  const bool scores = options.convert != "embed" && (converts || architecture.ends_with("forsequenceclassification") ||
                                                     find_module(modules, "LogitScore"));
  // Qwen2.5-Omni's class for generation has such a name too.
  const bool lacks_head = architecture.ends_with("model") && !config["thinker_config"];
  if (options.runner == "auto" && !converts && !scores && !lacks_head && !find_module(modules, "Pooling"))
    return generates();

  Pooling pooling{scores ? Pooling::Task::kScore : Pooling::Task::kEmbed};
  for (const Setting& size : config["matryoshka_dimensions"].items())
    pooling.allowed_dimensions.push_back(read_size(size));
  if (scores) pooling.activates = is_sigmoid(config["sentence_transformers"]["activation_fn"]);
  if (const Setting names = config["classifier_from_token"] | text_config(config)["classifier_from_token"];
      scores && names) {
    read_label_names(config, names, pooling);
  } else if (modules) {
    read_pipeline(folder, modules, pooling);
  }
  if (scores && pooling.label_names.empty() && pooling.label_tokens.empty()) {
    const int labels =
        config["num_labels"].value_or(config["id2label"] ? static_cast<int>(config["id2label"].entries().size()) : 2);
    if (labels != 1) {
      config["architectures"].reject(fmt::format(
          "is a classifier that has {} labels; a reranker has one, or names its tokens in classifier_from_token",
          labels));
    }
  }
  if (!options.config.empty()) apply_pooler_config(Setting::parse(options.config, "--pooler-config"), pooling);
  return pooling;
}

std::vector<std::string> pooling_files(const fs::path& folder) {
  std::vector<std::string> names = {kTransformerFile, kPipelineFile};
  const Setting modules = Setting::load(folder / "modules.json");
  for (const char* name : {"Pooling", "LogitScore"}) {
    if (const Setting module = find_module(modules, name)) names.push_back(config_of_module(module));
  }
  return names;
}

}  // namespace nybble
