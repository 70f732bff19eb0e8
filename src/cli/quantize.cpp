// `nybble quantize`: chooses the layers, calibrates them if asked to, writes the checkpoint, and says what it cost.

#include <csignal>

#include "base/atomic_folder.h"
#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "checkpoint/dialects/names.h"
#include "checkpoint/export/choices.h"
#include "checkpoint/export/export.h"
#include "checkpoint/export/stacks.h"
#include "cli/commands.h"
#include "models/families.h"
#include "tools/calibration/bit_budget.h"
#include "tools/calibration/blas.h"
#include "tools/calibration/calibrate.h"
#include "tools/calibration/evaluate.h"
#include "tools/calibration/static_scales.h"

namespace nybble::cli {
namespace {

constexpr std::string_view kOwnText = "self";

std::atomic<bool> interrupted = false;

extern "C" void note_interruption(int /*signal*/) { interrupted = true; }

EngineOptions without_quantization(EngineOptions options) {
  options.checkpoint = {.config_overrides = options.checkpoint.config_overrides, .threads = options.threads};
  options.arithmetic.may_approximate = true;
  return options;
}

bool changes_layers(const QuantizeOptions& options) {
  return options.quantizes_head || !options.table_format.empty() || !options.ignored.empty() || options.group_size != 0;
}

// gpt-oss's method has no settings.
void keep_to_experts(const QuantizeOptions& options, QuantizedModules& modules) {
  if (modules.begin()->second.scheme != Scheme{mx_format(Element::kE2M1)} || changes_layers(options) ||
      options.bits != 0 || options.static_activations || options.kv_scales) {
    fail(
        "this checkpoint stacks all experts as gpt-oss does, which other engines read only from -q mxfp4 with no flag "
        "that changes layers or activations; -q at load takes any format");
  }
  std::erase_if(modules, [](const auto& entry) { return !is_routed_expert(entry.first); });
  notice("only the experts are quantized, as in gpt-oss's published checkpoints");
}

void choose_layers(const FloatModel& source, const std::string& format, const QuantizeOptions& options,
                   QuantizedModules& modules, Additions& additions) {
  std::vector<std::string> layers = {"lm_head"};
  for (const Node& node : source.program.nodes) {
    const auto* gemm = node.as<GemmOp>();
    if (gemm == nullptr) continue;
    for (const Part& part : gemm->members.front()) layers.push_back(part.module);
    if (gemm->role != GemmRole::kHead) continue;
    const Part& head = gemm->members.front().front();
    if (gemm->table != nullptr && !options.table_format.empty()) {
      additions.tied_head = head.module;
    } else if (options.quantizes_head) {
      if (gemm->table != nullptr) fail("this head is also the embedding table, so it needs --quantize-embeddings");
      add_head(modules, source.checkpoint, {head.module, head.outputs(), head.inputs()}, format);
    }
  }
  leave_as_floats(modules, options.ignored, std::move(layers));
  if (options.group_size != 0) regroup(modules, source.checkpoint, options.group_size);
  if (options.static_activations) make_activations_static(modules);
  if (options.kv_scales) {
    require_compressed_tensors(modules, "--kv-scales");
    require_plain_kv(source.program);
  }
  for (const auto& [name, module] : modules) require_whole_groups(name, module);
  const Stack& main = source.program.main;
  if (!options.table_format.empty()) {
    add_table(modules, source.checkpoint, TensorStore(source.folder), options.table_format, main.vocabulary,
              main.hidden_size);
  }
  if (options.bits == 0) return;
  require_compressed_tensors(modules, "--bits");
  require_within_budget(modules, options.bits);
}

// Files come first, so that a bad one is refused before the model has written anything.
Texts gather_texts(const FloatModel& source, const QuantizeOptions& options) {
  constexpr int kSequenceLength = 512;
  constexpr int kHeldOutTokens = 2048;
  const auto take = [&](const std::string& from, int calibration_tokens, int held_out_tokens) {
    if (from.empty()) return Texts{};
    const TextRequest request{source.folder, source.program.main.vocabulary,
                              std::min(kSequenceLength, source.program.max_context), calibration_tokens,
                              held_out_tokens};
    return from == kOwnText ? write_texts(source.options, request, source.accelerator != nullptr)
                            : read_texts(from, request);
  };
  std::error_code unreadable;
  if (options.evaluation.empty() || options.evaluation == options.calibration ||
      std::filesystem::equivalent(options.evaluation, options.calibration, unreadable))
    return take(options.calibration, options.calibration_tokens, kHeldOutTokens);
  Texts texts;
  if (options.evaluation != kOwnText) texts = take(options.evaluation, 0, kHeldOutTokens);
  texts.calibration = take(options.calibration, options.calibration_tokens, 0).calibration;
  if (options.evaluation == kOwnText) texts.held_out = take(options.evaluation, 0, kHeldOutTokens).held_out;
  return texts;
}

// The checkpoint is complete by now, so a model that is too large to measure is no failure.
void report_divergence(const std::filesystem::path& source, const EngineOptions& floats, const Sequences& text,
                       const QuantizeOptions& options) {
  if (text.empty()) return notice("{} has no text to spare; name other text with --evaluation", options.calibration);
  try {
    const Divergence divergence = evaluate(options.output, source, floats, text, options.kv_scales);
    const std::string& from = options.evaluation.empty() ? options.calibration : options.evaluation;
    print(
        fmt::format("against the source, over {} tokens {}{}\n  KL divergence    {:.3g}\n  top-1 agreement  {:.1f}%\n"
                    "  perplexity       {:.4g}, from {:.4g}\n",
                    divergence.tokens, from == kOwnText ? "that the model wrote" : "of " + from,
                    options.calibration.empty() ? "" : ", which calibration did not see", divergence.kl,
                    100 * divergence.top1_agreement, divergence.perplexity, divergence.reference_perplexity));
  } catch (const Error& error) {
    warning("the checkpoint is written, but could not be measured: {}", error.what());
  }
}

}  // namespace

void quantize(const ModelOptions& model, const QuantizeOptions& options) {
  const EngineOptions engine_options = model.resolved();
  const EngineOptions float_options = without_quantization(engine_options);
  const bool has_text = !options.calibration.empty() || !options.evaluation.empty();
  std::unique_ptr<Accelerator> accelerator;
  if (!options.calibration.empty()) {
    blas::require();
    accelerator = Accelerator::open(model.device, engine_options.threads);
  }
  for (const std::string& text : {options.calibration, options.evaluation}) {
    std::error_code cause;
    if (!text.empty() && text != kOwnText && !exists(std::filesystem::status(text, cause)))
      fail("cannot read {}: {}", text, cause.message());
  }
  const auto describe = [&](Checkpoint& checkpoint) {
    if (checkpoint.is_quantized()) fail("{} is quantized already; start from a checkpoint of floats", model.model);
    describe_model(checkpoint);
  };
  const std::filesystem::path folder = model.fetch(Fetch::kEverything, [&](const std::filesystem::path& configs) {
    CheckpointOptions without_weights = engine_options.checkpoint;
    without_weights.dummy = true;
    Checkpoint checkpoint(configs, without_weights);
    describe(checkpoint);
    const AtomicFolder can_be_written(options.output);
  });
  Checkpoint checkpoint(folder, engine_options.checkpoint);
  describe(checkpoint);
  QuantizedModules modules = checkpoint.take_quantized();

  Texts texts;
  Additions additions{.stacked_experts = count_stacked_experts(TensorStore(folder))};
  if (additions.stacked_experts > 0) keep_to_experts(options, modules);
  if (has_text || changes_layers(options)) {
    Checkpoint floats(folder, float_options.checkpoint);
    const Program program = describe_model(floats);
    const FloatModel source{folder, float_options, floats, program, accelerator.get()};
    choose_layers(source, engine_options.checkpoint.quantization, options, modules, additions);
    {
      const AtomicFolder can_be_written(options.output);
    }
    texts = gather_texts(source, options);
    if (!texts.calibration.empty()) {
      if (options.bits != 0) spend_bits(source, texts.calibration, options.bits, modules);
      notice("calibrating on {} tokens{}", count_tokens(texts.calibration), accelerator ? ", with the GPU" : "");
      calibrate(source, texts.calibration, modules, additions, options.kv_scales);
    }
  }

  const double bits = bits_a_weight(modules);
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, note_interruption);
  const ExportSize size = export_checkpoint(folder, checkpoint.config(), std::move(modules), additions, options.output,
                                            engine_options.threads, interrupted);
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, SIG_DFL);
  print(fmt::format("wrote {} to {}\n  bits a weight    {:.2f} in the quantized layers, {:.2f} in all\n",
                    format_bytes(size.bytes), options.output, bits, 8.0 * size.bytes / size.weights));
  if (has_text) report_divergence(folder, float_options, texts.held_out, options);
}

}  // namespace nybble::cli
