#include "options/model_flags.h"

#include "base/strings.h"
#include "ops/lora.h"
#include "options/usage_error.h"
#include "options/values.h"

namespace nybble::options {
namespace {

CLI::Validator one_of(const std::vector<std::string>& names) { return CLI::IsMember(names, CLI::ignore_case); }

std::string read_device(std::string& name) {
  name = ascii_lower(name);
  const std::string kind = name.starts_with("opencl:") ? "opencl" : name;
  if (kind == "auto" || kind == "cpu" || kind == "cuda" || kind == "opencl") return "";
  return name + " not in {auto,cpu,cuda,opencl}";
}

void add_placement_options(CLI::App& command, ModelOptions& options) {
  command.option_defaults()->group("Models larger than one device");
  command
      .add_option("--tensor-parallel-size", options.tensor_parallel_size,
                  "Also -tp. Processes that share the model, one for each GPU")
      ->check(CLI::Range(1, kMaxRanks).description(""));
  command.add_flag("--enable-expert-parallel", options.engine.ranks.whole_experts,
                   "Also -ep. Each of them gets whole experts");
  const auto gibibytes = [](const std::string& text) {
    const double value = parse_number(text).value_or(-1);
    return value >= 0 && value <= 1e6 ? "" : "takes 0 to 1000000 GiB";
  };
  command.add_option("--cpu-offload-gb", options.cpu_offload_gb, "GiB of each GPU's experts to run on the CPU instead")
      ->check(CLI::Validator(gibibytes, ""));
}

void add_speculation_options(CLI::App& command, SpeculationFlags& flags) {
  command.option_defaults()->group("Speculative decoding");
  command.add_option("--speculative-config", flags.config,
                     R"(Also -sc. JSON, such as {"method": "ngram", "num_speculative_tokens": 4})");
  command.add_option("--spec-method", flags.method, "Its method: ngram, draft_model, eagle3 or mtp");
  command.add_option("--spec-model", flags.model, "Its model: the drafter's directory or Hugging Face id");
  command.add_option("--spec-tokens", flags.tokens, "Its num_speculative_tokens: drafts a step");
}

void add_media_options(CLI::App& command, ModelOptions& options) {
  MediaOptions& media = options.engine.media;
  command.option_defaults()->group("Images and sound");
  command.add_flag("--language-model-only", media.language_model_only, "Load no encoder, and take only text");
  command.add_option("--limit-mm-per-prompt", options.media_limits,
                     R"(The most of each kind in a prompt, such as {"image": 4, "audio": 0})");
  command.add_option("--mm-processor-kwargs", media.processor_kwargs,
                     R"(Changes to preprocessor_config.json, such as {"max_pixels": 1000000})");
  command
      .add_option("--mm-encoder-tp-mode", options.encoder_tp_mode,
                  "Under -tp, ranks share out an encoder's weights, or each has all and takes some of the data")
      ->transform(one_of({"weights", "data"}));
}

}  // namespace

const CLI::Validator& count() {
  static const CLI::Validator kCount = CLI::Range(1, 1 << 24).description("");
  return kCount;
}

CLI::Option* option_named(CLI::App& app, const std::string& name) {
  return app.get_options([&](const CLI::Option* option) { return option->check_name(name); }).at(0);
}

void refuse_empty_values(CLI::App& app, const std::vector<std::string>& words) {
  // CLI11 would give --flag= the next word.
  for (auto word = words.begin(); word != words.end() && *word != "--"; ++word) {
    if (word->starts_with("--") && word->find_first_of("= ") == word->size() - 1 && word->ends_with('='))
      fail_usage("{} {}", word->substr(0, word->size() - 1), kEmptyValue);
  }
  const CLI::Validator has_value([](const std::string& text) { return trim(text).empty() ? kEmptyValue : ""; }, "");
  for (CLI::Option* option : app.get_options()) {
    const bool takes_any_text = option->check_lname("system") || option->check_lname("stop");
    if (option->nonpositional() && !takes_any_text) option->transform(has_value);
  }
  for (CLI::App* command : app.get_subcommands({})) refuse_empty_values(*command, {});
}

std::string lower(const std::string& text) { return ascii_lower(text); }

void add_threads_and_rounding(CLI::App& command, ModelOptions& options) {
  command
      .add_option("--threads", options.threads,
                  "CPU threads, of all ranks on a machine; default: the physical cores within the CPU quota")
      ->check(CLI::Range(1, 1024).description(""));
  command
      .add_option("--activations", options.engine.checkpoint.activations,
                  "Activation rounding; auto does what the checkpoint declares")
      ->transform(one_of({"auto", "none", "mxfp4", "mxfp6", "mxfp8", "fp8", "int8"}));
  command
      .add_option("--rotation", options.engine.checkpoint.rotation,
                  "When quantizing, a block Hadamard of this size, a power of two")
      ->check(CLI::Range(2, 1 << 14).description(""));
}

CLI::Option* add_source_options(CLI::App& command, ModelOptions& options) {
  command.add_option("--revision", options.revision, "A branch, tag or commit on the hub");
  command.add_option("--hf-overrides", options.engine.checkpoint.config_overrides,
                     "A JSON object of changes to config.json");
  return command
      .add_option("-q,--quantization", options.engine.checkpoint.quantization,
                  "Quantize a float checkpoint: " + quantizer_names())
      ->transform(lower);
}

void add_device_options(CLI::App& command, ModelOptions& options) {
  command.option_defaults()->group("Device and kernels");
  command.add_option("--device", options.device, "Where it runs; `nybble devices` lists the numbers")
      ->transform(CLI::Validator(read_device, "{auto,cpu,cuda,opencl,opencl:N}"));
  add_threads_and_rounding(command, options);
  command.add_option("--dtype", options.dtype, "float32 keeps activations and KV in fp32")
      ->transform(one_of({"auto", "bfloat16", "half", "float16", "float", "float32"}));
  KernelOverrides& kernels = options.engine.kernels;
  command.add_option("--linear-backend", kernels.linear, "auto, emulation or a kernel's name");
  command.add_option("--moe-backend", kernels.moe, "The same, for experts");
  command.add_option("--attention-backend", kernels.attention, "The same, for attention");
  command.add_flag("--batch-invariant", options.engine.arithmetic.batch_invariant,
                   "The same bits in any batch on a GPU; always so on the CPU");
}

void add_pooling_options(CLI::App& command, ModelOptions& options) {
  command.option_defaults()->group("Embeddings and scores");
  command.add_option("--runner", options.pooling.runner, "Generate text, or pool; auto goes by the model's files")
      ->transform(one_of({"auto", "generate", "pooling"}));
  command.add_option("--convert", options.pooling.convert, "What a language model pools into: embeddings, or scores")
      ->transform(one_of({"auto", "none", "embed", "classify"}));
  command.add_option("--pooler-config", options.pooling.config,
                     R"(JSON, such as {"pooling_type": "MEAN", "use_activation": false})");
}

void add_lora_options(CLI::App& command, ModelOptions& options) {
  command.option_defaults()->group("LoRA");
  command.add_flag("--enable-lora", options.enables_lora, "Make room for adapters");
  command.add_option("--max-loras", options.max_loras, "Adapters in one step")
      ->check(CLI::Range(1, kMaxAdapterSlots).description(""))
      ->capture_default_str();
  command.add_option("--max-lora-rank", options.engine.lora.rank, "The greatest rank of an adapter")
      ->check(CLI::Range(1, 512).description(""))
      ->capture_default_str();
  command
      .add_option("--lora-target-modules", options.engine.lora.modules,
                  "The layers that take adapters, such as q_proj; default: all dense ones")
      ->allow_extra_args(false)
      ->take_all();
}

void add_model_options(CLI::App& command, ModelOptions& options) {
  EngineOptions& engine = options.engine;
  command.option_defaults()->group("Model");
  add_source_options(command, options);
  command.add_option("--load-format", options.load_format, "dummy makes random weights from config.json")
      ->transform(one_of({"auto", "safetensors", "dummy"}));
  const std::map<std::string, int> units = {{"k", 1000}, {"K", 1024}, {"m", 1000000}, {"M", 1 << 20}};
  command
      .add_option("--max-model-len", engine.max_model_len,
                  "Tokens of context, such as 8192 or 8K; default: the model's")
      ->transform(CLI::AsNumberWithUnit(units, CLI::AsNumberWithUnit::CASE_SENSITIVE).description(""))
      ->check(count());
  command
      .add_option(
          "--max-num-batched-tokens", engine.max_num_batched_tokens,
          "Tokens a step; default: 512 on a CPU, 2048 with OpenCL, and with CUDA 16384, or 8192 if memory is short")
      ->check(count());
  command
      .add_option("--gpu-memory-utilization", engine.gpu_memory_utilization,
                  "The most of the GPU's free memory to use; default: 0.9")
      ->check(CLI::Range(0.01, 1.0).description(""));
  command.add_option("--kv-cache-dtype", options.kv_cache_dtype, "auto, which is bf16, or fp8")->transform(lower);
  add_media_options(command, options);
  add_placement_options(command, options);
  add_speculation_options(command, options.speculation);
  add_device_options(command, options);
}

}  // namespace nybble::options
