#pragma once

// The program's commands and the options of each. command_line.cpp fills the options in from flags, and each command
// has a file in this folder.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "options/serve_command.h"
#include "server/options.h"
#include "serving/generation_request.h"
#include "serving/options.h"

namespace nybble::cli {

using options::ModelOptions;

// Writes to standard output at once, and fails if that cannot be done. A terminal gets control characters as text.
void print(std::string_view text);

// A follower that the leader has started, with the words INDEX and COUNT.
void rank(const std::vector<std::string>& arguments);
// Runs a command that loads a model, unless mpirun has started this process to follow one that does.
void lead_or_follow(ModelOptions& model, FunctionRef<void()> command);

// Sampling values that are absent come from the model's generation_config.json.
struct RunOptions {
  std::optional<std::string> prompt;
  std::optional<std::string> system;
  std::string chat_template;
  std::optional<std::string> reasoning_effort;
  bool raw = false;
  std::string history_file;
  std::string generation_config = "auto";
  std::optional<int> max_tokens;
  Sampling sampling;
  std::vector<std::string> stop;
  std::vector<std::string> images;  // files, which go with the first message
  std::vector<std::string> sounds;
};
void run(const ModelOptions& model, const RunOptions& options);

void serve(const ModelOptions& model, const ServingOptions& serving, const server::Options& options);
// With --data-parallel-size. Each replica reads the `arguments` of `serve` again.
void serve_replicas(const options::ServeCommand& command, const std::vector<std::string>& arguments,
                    const server::Options& options);
// One of those, which the front has started.
void replica(const std::vector<std::string>& arguments);

struct ScoreOptions {
  std::string text_file;
  std::string ids_file;
  std::string logits_file;
  bool json = false;
};
void score(const ModelOptions& model, const ScoreOptions& options);

struct ExplainOptions {
  std::string platform;
  bool json = false;
};
void explain(const ModelOptions& model, const ExplainOptions& options);
std::string plan_json(const Plan& plan);

struct VerifyFlags {
  std::optional<int> tokens;
  std::string text_file;
  std::string against;
  bool json = false;
};
void verify(const ModelOptions& model, const VerifyFlags& flags);

struct QuantizeOptions {
  std::string output;
  std::string calibration;  // this and the next are a file, or "self"
  std::string evaluation;
  int calibration_tokens = 32768;
  int group_size = 0;
  std::vector<std::string> ignored;
  bool quantizes_head = false;
  std::string table_format;  // empty for floats
  bool static_activations = false;
  bool kv_scales = false;
  double bits = 0;
};
void quantize(const ModelOptions& model, const QuantizeOptions& options);

struct BenchOptions {
  int input_len = 128;
  int output_len = 128;
  int concurrency = 1;
  int adapters = 0;
  std::optional<std::string> prompt;
  bool json = false;
};
void bench(const ModelOptions& model, const BenchOptions& options);

struct BenchKernelsOptions {
  std::string format;
  std::vector<int> shape;
  std::vector<int> rows = {1, 16, 64};
  int experts = 0;
  int top_k = 4;
  bool all_tiles = false;
  bool json = false;
};
void bench_kernels(const ModelOptions& device, const BenchKernelsOptions& options);

struct TuneOptions {
  bool json = false;
};
void tune(const ModelOptions& model, const TuneOptions& options);

struct DevicesOptions {
  bool json = false;
};
void devices(const DevicesOptions& options);

}  // namespace nybble::cli
