#include "layers/rope.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/function_ref.h"
#include "checkpoint/config.h"
#include "layers/config_check.h"

namespace nybble {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr int kLongestContext = 1 << 30;

// The share of a frequency that is divided by the factor, by the turns that it makes over the original context.
void apply_llama3(const Setting& scaling, double original_context, std::vector<float>& frequencies) {
  const double factor = read_positive(scaling["factor"]);
  const double low = read_positive(scaling["low_freq_factor"]);
  const double high = read_positive(scaling["high_freq_factor"]);
  for (float& frequency : frequencies) {
    const double turns = original_context * frequency / kTurn;
    const double kept = turns >= high ? 1 : std::max(0.0, (turns - low) / std::max(high - low, 1e-9));
    frequency *= kept + (1 - kept) / factor;
  }
}

double yarn_magnitude(double factor, double scale) { return factor <= 1 ? 1 : 0.1 * scale * std::log(factor) + 1; }

void apply_yarn(const Setting& scaling, double theta, double original_context, double factor, Rope& rope) {
  const auto channels = static_cast<double>(2 * rope.frequencies.size());
  const auto channel_making = [&](double turns) {
    return channels * std::log(original_context / (turns * kTurn)) / (2 * std::log(theta));
  };
  double low = channel_making(read_positive(scaling["beta_fast"], 32));
  double high = channel_making(read_positive(scaling["beta_slow"], 1));
  if (is_not_turned_off(scaling, "truncate")) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, channels - 1);
  if (low == high) high += 0.001;
  for (size_t i = 0; i < rope.frequencies.size(); ++i) {
    const double ramp = std::clamp((static_cast<double>(i) - low) / (high - low), 0.0, 1.0);
    rope.frequencies[i] *= 1 - ramp + ramp / factor;
  }

  const auto magnitude = [&](double scale) { return yarn_magnitude(factor, scale); };
  const double own = scaling["mscale"].value_or(0.0);
  const double all = scaling["mscale_all_dim"].value_or(0.0);
  rope.factor =
      scaling["attention_factor"].value_or(own != 0 && all != 0 ? magnitude(own) / magnitude(all) : magnitude(1));
}

// transformers changes to the long factors once a sequence passes the original context, which leaves its cached keys
// wrong and makes the answer depend on the chunks. As in vLLM, the longest sequence that is allowed decides instead.
void apply_longrope(const Setting& scaling, double original_context, int context, double factor, Rope& rope) {
  for (const char* key : {"short_mscale", "long_mscale"}) require_among(scaling[key], Setting::parse("[]", ""));
  const Setting list = scaling[context > original_context ? "long_factor" : "short_factor"];
  const std::vector<Setting> factors = list.items();
  if (factors.size() != rope.frequencies.size())
    list.reject(fmt::format("must list {} factors, one for each pair of rotated channels", rope.frequencies.size()));
  for (size_t i = 0; i < factors.size(); ++i) rope.frequencies[i] /= read_positive(factors[i]);
  const double usual = factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(std::max(original_context, 2.0)));
  rope.factor = scaling["attention_factor"].value_or(usual);
}

void check_rope_keys(const Setting& scaling, bool scales_queries = false) {
  for (const auto& [key, value] : scaling.entries()) {
    if (value.is_object() && (value["rope_theta"] || value["rope_type"] || key.ends_with("_attention")))
      value.reject("sets RoPE for one kind of layer, which is not supported");
  }
  require_among(scaling["use_fope"], Setting::parse("[false]", ""));
  if (!scales_queries) require_among(scaling["llama_4_scaling_beta"], Setting::parse("[0]", ""));
  // For text, the three positions of M-RoPE are equal, so mrope_section does not matter.
  refuse_unknown_model_keys(scaling, {"rope_type", "rope_theta", "partial_rotary_factor"});
}

// `parameter` finds one that may also stand outside `scaling`.
RopeConfig make_rope(const Setting& scaling, FunctionRef<Setting(const char*)> parameter, const Setting& config,
                     const Setting& defaults, const RopeUse& use) {
  const float theta = read_positive(parameter("rope_theta"), 10000);
  const float share = read_positive(parameter("partial_rotary_factor"), 1);
  if (share > 1) parameter("partial_rotary_factor").reject("must be at most 1");
  const int channels = static_cast<int>(use.head_dim * share);
  if (share < 1 && (channels == 0 || channels % 2 != 0))
    parameter("partial_rotary_factor").reject(fmt::format("leaves {} channels, but they rotate in pairs", channels));

  RopeConfig result{.max_context = read_size(config.over(defaults)["max_position_embeddings"], 2048, kLongestContext)};
  // In fp32, as transformers computes them.
  for (int i = 0; i + 1 < channels; i += 2) {
    result.rope.frequencies.push_back(1 / std::pow(theta, static_cast<float>(i) / static_cast<float>(channels)));
  }

  const Setting type = scaling["rope_type"] | scaling["type"];
  const std::string kind = type.keyword("default");
  // Unlike the others, this key wins when it stands outside.
  constexpr const char* kOriginal = "original_max_position_embeddings";
  const double original = read_size(config[kOriginal] | parameter(kOriginal), result.max_context, kLongestContext);
  if (kind == "linear") {
    for (float& frequency : result.rope.frequencies) frequency /= read_positive(scaling["factor"]);
  } else if (kind == "llama3") {
    apply_llama3(scaling, original, result.rope.frequencies);
  } else if (kind == "longrope" || kind == "su" || (kind == "yarn" && scaling["long_factor"])) {
    // The last two are its names in the first releases of Phi-3.
    apply_longrope(scaling, original, use.max_model_len.value_or(result.max_context),
                   read_positive(scaling["factor"], result.max_context / original), result.rope);
  } else if (kind == "yarn") {
    const double factor = read_positive(scaling["factor"], result.max_context / original);
    apply_yarn(scaling, theta, original, factor, result.rope);
    result.max_context = static_cast<int>(std::clamp<double>(original * factor, result.max_context, kLongestContext));
  } else if (kind != "default" && kind != "mrope") {
    type.reject(fmt::format("is '{}'; default, linear, llama3, yarn and longrope are supported", kind));
  }
  if (kind != "default" && kind != "mrope") {
    const double magnitude = yarn_magnitude(read_positive(scaling["factor"], result.max_context / original),
                                            scaling["mscale_all_dim"].value_or(0.0));
    result.score_factor = magnitude * magnitude;
  }
  return result;
}

// Pairs are those of the whole head, and so are their frequencies, but only a share of the pairs turns.
RopeConfig make_proportional_rope(const Setting& scaling, FunctionRef<Setting(const char*)> parameter,
                                  const Setting& config, const Setting& defaults, const RopeUse& use) {
  const Setting share = parameter("partial_rotary_factor");
  if (read_positive(share, 1) > 1) share.reject("must be at most 1");
  const auto theta_alone = [&](std::string_view key) {
    return key == "rope_theta" ? parameter("rope_theta") : Setting();
  };
  RopeConfig result = make_rope({}, theta_alone, config, defaults, use);
  const auto turning = static_cast<size_t>(share.value_or(1.0) * use.head_dim / 2);
  const float factor = read_positive(scaling["factor"], 1);
  for (size_t i = 0; i < result.rope.frequencies.size(); ++i)
    result.rope.frequencies[i] = i < turning ? result.rope.frequencies[i] / factor : 0;
  return result;
}

}  // namespace

RopeConfig read_rope(const Setting& config, const Setting& defaults, const RopeUse& use) {
  const Setting scaling = config["rope_scaling"].entries().empty()
                              ? config["rope_parameters"] | defaults["rope_parameters"]
                              : config["rope_scaling"];
  check_rope_keys(scaling, use.scales_queries);
  const auto parameter = [&](const char* key) {
    return scaling[key] | config[key] | config["rope_parameters"][key] | defaults[key];
  };
  RopeConfig result = make_rope(scaling, parameter, config, defaults, use);
  if (const Setting beta = scaling["llama_4_scaling_beta"]; beta.value_or(0.0) != 0) {
    const int period = read_size(parameter("original_max_position_embeddings"), 0, kLongestContext);
    result.query_scale = {read_positive(beta), period};
  }
  return result;
}

RopeConfig read_rope_of_layer_type(const Setting& config, const Setting& defaults, bool slides, const RopeUse& use) {
  const char* type = slides ? "sliding_attention" : "full_attention";
  const Setting older = config["rope_scaling"];
  const bool is_renamed = older["full_attention"] || older["sliding_attention"];
  const Setting by_type = is_renamed ? older : config["rope_parameters"];
  for (const auto& [key, value] : by_type.entries()) {
    if (key != "sliding_attention" && key != "full_attention")
      value.reject("must stand inside full_attention or sliding_attention, since this family has a RoPE for each");
  }
  const Setting usual = defaults["rope_parameters"][type];
  Setting scaling = by_type[type];
  check_rope_keys(scaling);
  // A default theta yields to one that stands outside.
  const Setting theta =
      scaling["rope_theta"] | config[slides ? "rope_local_base_freq" : "rope_theta"] | usual["rope_theta"];
  scaling = scaling | usual;
  const bool is_scaled = !slides && !is_renamed && !older.entries().empty();
  if (is_scaled) {
    check_rope_keys(older);
    scaling = older["type"] ? older : older.over(scaling);
  }
  const auto parameter = [&](const char* key) {
    return std::string_view(key) == "rope_theta" ? (is_scaled ? older[key] | theta : theta)
                                                 : scaling[key] | config[key];
  };
  if ((scaling["rope_type"] | scaling["type"]).keyword() == "proportional")
    return make_proportional_rope(scaling, parameter, config, defaults, use);
  if (parameter("partial_rotary_factor").value_or(1.0) != 1)
    parameter("partial_rotary_factor").reject("must be 1 in this family, unless rope_type is proportional");
  return make_rope(scaling, parameter, config, defaults, use);
}

}  // namespace nybble
