#include "tools/verify/verify.h"

#include <algorithm>

#include "base/error.h"
#include "base/files.h"
#include "base/json_value.h"
#include "base/log.h"
#include "cli/commands.h"
#include "text/tokenizer/tokenizer.h"

namespace nybble::cli {
namespace {

constexpr std::string_view kOpening =
    "The lighthouse keeper kept three notebooks: one for the weather, one for passing ships, and one, begun in 1887, "
    "for things that fitted neither. On the first page of the third she had written:";

Json divergence_json(const std::optional<Divergence>& divergence) {
  if (!divergence) return nullptr;
  return {{"tokens", divergence->tokens},
          {"kl", divergence->kl},
          {"worst_quarter_kl", divergence->worst_quarter_kl},
          {"top1_agreement", divergence->top1_agreement},
          {"perplexity", divergence->perplexity},
          {"reference_perplexity", divergence->reference_perplexity}};
}

std::string report_json(const Verification& result) {
  Json layers = Json::array();
  for (const LayerCheck& layer : result.layers) {
    layers.push_back({{"name", layer.name},
                      {"kernel", layer.kernel},
                      {"error", layer.error},
                      {"tolerance", layer.tolerance},
                      {"passed", layer.passed()}});
  }
  Json decode = divergence_json(result.decode);
  if (result.decode) decode.update({{"tolerance", result.decode_tolerance}, {"passed", result.decode_passed()}});
  return Json{{"passed", result.passed()},
              {"layers", layers},
              {"decode", decode},
              {"against", divergence_json(result.quantization)}}
             .dump(2) +
         "\n";
}

std::string report_text(const Verification& result) {
  constexpr size_t kShown = 8;
  const size_t shown = std::min(kShown, result.layers.size());
  size_t width = 50;
  for (const LayerCheck& layer : std::span(result.layers).first(shown)) width = std::max(width, layer.name.size());
  std::string text =
      fmt::format("{:<{}}  {:<14}{:>9}{:>11}\n", fmt::format("The worst {} of {} layers", shown, result.layers.size()),
                  width, "kernel", "error", "tolerance");
  for (const LayerCheck& layer : std::span(result.layers).first(shown)) {
    text += fmt::format("{:<{}}  {:<14}{:>9.1e}{:>11.1e}{}\n", layer.name, width, layer.kernel, layer.error,
                        layer.tolerance, layer.passed() ? "" : "  FAILED");
  }
  const auto summary = [](const char* title, const Divergence& divergence) {
    return fmt::format(
        "\n{}, over {} tokens\n  KL divergence    {:.3g}, and {:.3g} in the worst quarter\n  top-1 agreement  {:.1f}%\n"
        "  perplexity       {:.4g} against {:.4g}\n",
        title, divergence.tokens, divergence.kl, divergence.worst_quarter_kl, 100 * divergence.top1_agreement,
        divergence.perplexity, divergence.reference_perplexity);
  };
  if (result.decode)
    text += summary("Decode against a fresh prefill", *result.decode) +
            fmt::format("  tolerance        {:.3g}\n", result.decode_tolerance);
  if (result.quantization) text += summary("Against the float model", *result.quantization);
  return text + (result.passed() ? "\nPassed.\n" : "");
}

}  // namespace

void verify(const ModelOptions& model, const VerifyFlags& flags) {
  const EngineOptions engine_options = model.resolved();
  const Platform platform = model.platform();
  VerifyOptions options{.tokens = flags.tokens, .continues = flags.text_file.empty()};
  const std::string text = options.continues ? std::string(kOpening) : read_text_file(flags.text_file);
  EngineOptions shortest = engine_options;
  shortest.longest_sequence = 1;
  const std::filesystem::path folder = model.fetch_to_run(Fetch::kText, platform, shortest);
  try {
    options.text = Tokenizer::load(folder).encode(text, true);
  } catch (const Error& error) {
    if (!options.continues) throw;
    notice("starting from random token ids, since there is no tokenizer to use: {}", error.what());
  }
  if (!flags.against.empty()) {
    ModelOptions floats = model;
    floats.model = flags.against;
    floats.revision = "main";
    options.against = floats.fetch(Fetch::kConfig);
  }

  const Verification result = verify_model(folder, platform, engine_options, options);
  print(flags.json ? report_json(result) : report_text(result));
  if (const LayerCheck& worst = result.layers.front(); !worst.passed()) {
    fail("{} on {} is {:.2g} from the emulation, past the tolerance of {:.2g}", worst.name, worst.kernel, worst.error,
         worst.tolerance);
  }
  if (!result.decode) throw Error(result.failure);
  if (!result.decode_passed()) {
    fail("decode is {:.2g} nats from a fresh prefill, past the tolerance of {:.2g}", result.decode->worst_quarter_kl,
         result.decode_tolerance);
  }
}

}  // namespace nybble::cli
