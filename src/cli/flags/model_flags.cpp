#include "cli/flags/model_flags.h"

#include "base/strings.h"

namespace nybble::cli {
namespace {

CLI::Validator one_of(const std::vector<std::string>& names) { return CLI::IsMember(names, CLI::ignore_case); }

}  // namespace

const CLI::Validator& count() {
  static const CLI::Validator kCount = CLI::Range(1, 1 << 24).description("");
  return kCount;
}

std::string lower(const std::string& text) { return ascii_lower(text); }

void add_threads_and_rounding(CLI::App& command, ModelOptions& options) {
  command.add_option("--threads", options.threads, "CPU threads; default: the physical cores within the CPU quota")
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
  command.add_option("--device", options.device, "Where it runs")->transform(one_of({"auto", "cpu", "cuda", "opencl"}));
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
      .add_option("--max-num-batched-tokens", engine.max_num_batched_tokens,
                  "Tokens a step; default: 512 on a CPU, 8192 on a GPU")
      ->check(count());
  command
      .add_option("--gpu-memory-utilization", engine.gpu_memory_utilization,
                  "The most of the GPU's free memory to use; default: 0.9")
      ->check(CLI::Range(0.01, 1.0).description(""));
  command.add_option("--kv-cache-dtype", options.kv_cache_dtype, "auto, which is bf16, or fp8")->transform(lower);
  command.add_option("--tensor-parallel-size", options.tensor_parallel_size, "Also -tp. Must be 1");
  add_device_options(command, options);
}

}  // namespace nybble::cli
