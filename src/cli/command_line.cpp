#include "cli/command_line.h"

#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <csignal>

#include "base/log.h"
#include "base/strings.h"
#include "cli/commands.h"
#include "cli/http_options.h"
#include "options/flag_names.h"
#include "options/model_flags.h"
#include "options/serve_command.h"
#include "options/serve_environment.h"
#include "options/serve_flags.h"
#include "options/usage_error.h"

namespace nybble::cli {
namespace {

using namespace options;

constexpr int kFailed = 1;
constexpr int kWrongUsage = 2;

CLI::App& add_command(CLI::App& app, ModelOptions& model, const char* name, const char* purpose, const char* examples) {
  CLI::App& command = *app.add_subcommand(name, purpose)->footer(fmt::format("Examples:\n{}", examples));
  command.add_option("MODEL", model.model, "A directory or a Hugging Face id")->required();
  return command;
}

void add_run(CLI::App& app, ModelOptions& model, RunOptions& options) {
  CLI::App& command = add_command(app, model, "run", "Stream a reply; with no prompt, chat",
                                  "  nybble run HuggingFaceTB/SmolLM2-135M-Instruct -q int8 \"What is gravity?\"\n"
                                  "  nybble run ./my-model --raw \"Once upon a time\" --max-tokens 100 --seed 1");
  auto* prompt = command.add_option("PROMPT", options.prompt,
                                    "Left out, a terminal gets a chat, and each line of a pipe is a message");
  command
      .add_option("--history", options.history_file, "A file that keeps what is typed at a terminal for later chats")
      ->excludes(prompt);
  auto* raw = command.add_flag("--raw", options.raw, "Skip the chat template, and leave reasoning in the text");
  command.add_option("--system", options.system, "A system message")->excludes(raw);
  command.add_option("--chat-template", options.chat_template, "A Jinja file to use in place of the model's")
      ->excludes(raw);
  command.add_option("--reasoning-effort", options.reasoning_effort, "How long gpt-oss thinks before it answers")
      ->check(CLI::IsMember({"low", "medium", "high"}))
      ->excludes(raw);
  command.add_option("--image", options.images, "A picture that goes with the first message; may be repeated")
      ->allow_extra_args(false)
      ->take_all()
      ->excludes(raw);
  command.add_option("--audio", options.sounds, "The same, for a sound")
      ->allow_extra_args(false)
      ->take_all()
      ->excludes(raw);
  command.option_defaults()->group("Sampling (defaults come from the model's generation_config.json)");
  command.add_option("--generation-config", options.generation_config,
                     "Whose defaults: auto (the model's), vllm (none) or a folder");
  Sampling& sampling = options.sampling;
  command.add_option("--max-tokens", options.max_tokens, "The longest reply")->check(count());
  command.add_option("--temperature", sampling.temperature, "0 is greedy")
      ->check(CLI::Range(0.0, 100.0).description(""));
  command.add_option("--top-k", sampling.top_k, "Keep this many tokens")
      ->check(CLI::Range(-1, 1 << 24).description(""));
  command.add_option("--top-p", sampling.top_p, "Keep this much probability")
      ->check(CLI::Range(0.0, 1.0).description(""));
  command.add_option("--min-p", sampling.min_p, "Drop tokens under this share of the likeliest")
      ->check(CLI::Range(0.0, 1.0).description(""));
  command.add_option("--repetition-penalty", sampling.repetition_penalty, "Above 1 discourages tokens already seen");
  command.add_option("--presence-penalty", sampling.presence_penalty, "Taken once from the logit of a generated token");
  command.add_option("--frequency-penalty", sampling.frequency_penalty, "Taken for each time it was generated");
  command.add_option_function<int64_t>(
      "--seed", [&sampling](int64_t seed) { sampling.seed = seed; }, "Makes sampling repeatable");
  command.add_option("--stop", options.stop, "End the answer before this text; may be repeated")
      ->allow_extra_args(false)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  add_model_options(command, model);
  command.callback([&] { lead_or_follow(model, [&] { run(model, options); }); });
}

void add_score(CLI::App& app, ModelOptions& model, ScoreOptions& options) {
  CLI::App& command = add_command(app, model, "score", "Measure the perplexity of a text",
                                  "  nybble score HuggingFaceTB/SmolLM2-135M-Instruct --text essay.txt -q int4\n"
                                  "  nybble score ./my-model --ids ids.json --logits logits.npy --json");
  CLI::App& input = *command.add_option_group("Input")->require_option(1);
  input.add_option("--text", options.text_file, "A UTF-8 file");
  input.add_option("--ids", options.ids_file, "A JSON list of token ids");
  command.add_option("--logits", options.logits_file, "Write float32 [tokens, vocabulary] to this .npy file");
  command.add_flag("--json", options.json, "Print JSON");
  add_model_options(command, model);
  command.callback([&] { lead_or_follow(model, [&] { score(model, options); }); });
}

void add_explain(CLI::App& app, ModelOptions& model, ExplainOptions& options) {
  CLI::App& command = add_command(app, model, "explain", "Say which kernel each layer gets, and why",
                                  "  nybble explain HuggingFaceTB/SmolLM2-135M-Instruct -q mxfp4\n"
                                  "  nybble explain Qwen/Qwen2.5-7B-Instruct-AWQ --platform h100 --json");
  command.add_option("--platform", options.platform, "A machine that is not here, such as h100, b60, mi355x or avx2");
  command.add_flag("--json", options.json, "Print JSON");
  add_model_options(command, model);
  add_pooling_options(command, model);
  add_lora_options(command, model);
  command.callback([&] { explain(model, options); });
}

void add_verify(CLI::App& app, ModelOptions& model, VerifyFlags& flags) {
  CLI::App& command = add_command(app, model, "verify", "Check the chosen kernels against the emulation",
                                  "  nybble verify ./my-model\n"
                                  "  nybble verify ./my-model-mxfp4 --against ./my-model --text essay.txt --json");
  command.add_option("--tokens", flags.tokens, "The length of the decode; default: 2048")->check(count());
  command.add_option("--text", flags.text_file, "A UTF-8 file to follow, in place of what the model samples");
  command.add_option("--against", flags.against, "The float model, to measure what quantizing it cost");
  command.add_flag("--json", flags.json, "Print JSON");
  add_model_options(command, model);
  command.callback([&] { verify(model, flags); });
}

void add_quantize(CLI::App& app, ModelOptions& model, QuantizeOptions& options) {
  CLI::App& command =
      add_command(app, model, "quantize", "Write a low-bit checkpoint that other engines read too",
                  "  nybble quantize HuggingFaceTB/SmolLM2-135M-Instruct ./smol-int8 -q int8\n"
                  "  nybble quantize ./my-model ./my-model-int4 -q int4 --calibration self\n"
                  "  nybble quantize ./my-model ./my-model-w4a4 -q mxfp4 --activations mxfp4 --rotation 32");
  command.add_option("OUT", options.output, "A new or empty folder")->required();
  add_source_options(command, model)->required();
  add_threads_and_rounding(command, model);
  CLI::Option* rotation = option_named(command, "--rotation");
  CLI::Option* activations = option_named(command, "--activations");
  command.add_option("--group-size", options.group_size, "Weights that share a scale, in int4 and int8")
      ->check(CLI::IsMember({32, 64, 128}));
  command
      .add_option("--ignore", options.ignored,
                  "Layers to leave as floats: parts of names, globs or re:PATTERN; may be repeated")
      ->allow_extra_args(false)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->excludes(rotation);
  command.add_flag("--quantize-head", options.quantizes_head, "The head too, unless it is the embedding table")
      ->excludes(rotation);
  command
      .add_flag("--quantize-embeddings{int8}", options.table_format,
                "The embedding table and a tied head: in int8, or with =int4 in that")
      ->transform(CLI::IsMember({"int8", "int4"}, CLI::ignore_case).description(""))
      ->excludes(rotation);
  CLI::Option* calibration =
      command.add_option("--calibration", options.calibration,
                         "Fit the weights to a text or JSONL file, or with self to the model's own text");
  command.add_option("--calibration-tokens", options.calibration_tokens, "The most of it to use")
      ->check(CLI::Range(16, 1 << 20).description(""))
      ->capture_default_str()
      ->needs(calibration);
  command.add_option("--device", model.device, "What helps the CPU to calibrate")
      ->transform(CLI::IsMember({"auto", "cpu", "cuda"}, CLI::ignore_case))
      ->capture_default_str()
      ->needs(calibration);
  CLI::Option* static_activations =
      command
          .add_flag("--static-activations", options.static_activations,
                    "Round inputs like the weights, with calibrated scales: in fp8, int8 and nvfp4")
          ->needs(calibration)
          ->excludes(activations);
  command.add_flag("--kv-scales", options.kv_scales, "Store calibrated scales for --kv-cache-dtype fp8")
      ->needs(calibration);
  command.add_option("--bits", options.bits, "Give the layers that matter most finer formats, up to this average")
      ->check(CLI::Range(4.0, 16.0).description(""))
      ->needs(calibration)
      ->excludes(rotation, activations, static_activations);
  command.add_option("--evaluation", options.evaluation,
                     "A file, or self, to measure the result on; default: what calibration holds out");
  command.callback([&] { quantize(model, options); });
}

void add_bench(CLI::App& app, ModelOptions& model, BenchOptions& options) {
  CLI::App& command =
      add_command(app, model, "bench", "Time prefill and decode",
                  "  nybble bench HuggingFaceTB/SmolLM2-135M-Instruct -q int8\n"
                  "  nybble bench ./my-model --load-format dummy --input-len 2048 --concurrency 8 --json");
  auto* length =
      command.add_option("--input-len", options.input_len, "Tokens a prompt")->check(count())->capture_default_str();
  command.add_option("--prompt", options.prompt, "A message to answer greedily, in place of random tokens; for drafts")
      ->excludes(length);
  command.add_flag("--one-rank", model.engine.ranks.leader_alone,
                   "Time the largest share of -tp N alone, without its sums");
  command.add_option("--output-len", options.output_len, "Tokens a reply")->check(count())->capture_default_str();
  command.add_option("--concurrency", options.concurrency, "Prompts that start together")
      ->check(CLI::Range(1, 4096).description(""))
      ->capture_default_str();
  command.add_flag("--json", options.json, "Print JSON");
  add_model_options(command, model);
  add_lora_options(command, model);
  command.add_option("--random-loras", options.adapters, "So many random adapters, which the prompts take in turn")
      ->check(count())
      ->needs(option_named(command, "--enable-lora"));
  command.callback([&] { lead_or_follow(model, [&] { bench(model, options); }); });
}

void add_bench_kernels(CLI::App& app, ModelOptions& device, BenchKernelsOptions& options) {
  CLI::App& command = *app.add_subcommand("bench-kernels", "Time one linear layer, or one layer of experts")
                           ->footer(
                               "Examples:\n  nybble bench-kernels --format mxfp4 --shape 5760,2880 --rows 1,16,64\n"
                               "  nybble bench-kernels --format mxfp4 --shape 5760,2880 --experts 32 --top-k 4 --json");
  command.add_option("--format", options.format, "A value of --quantization, or bf16")->required()->transform(lower);
  command.add_option("--shape", options.shape, "N,K: outputs and inputs")
      ->required()
      ->delimiter(',')
      ->expected(2)
      ->check(count())
      ->multi_option_policy(CLI::MultiOptionPolicy::Throw);
  command.add_option("--rows", options.rows, "Tokens a call; default: 1,16,64")
      ->delimiter(',')
      ->check(count())
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  CLI::Option* experts =
      command
          .add_option("--experts", options.experts, "Time a layer of so many experts, whose gate and up rows number N")
          ->check(CLI::Range(1, kMaxExperts));
  command.add_option("--top-k", options.top_k, "Experts a token; default: 4")
      ->check(CLI::Range(1, kMaxChoices))
      ->needs(experts);
  command.add_flag("--all-tiles", options.all_tiles, "Also time every legal tile")->excludes(experts);
  command.add_flag("--json", options.json, "Print JSON");
  add_device_options(command, device);
  command.callback([&] { bench_kernels(device, options); });
}

void add_tune(CLI::App& app, ModelOptions& model, TuneOptions& options) {
  CLI::App& command = add_command(app, model, "tune", "Find and store the fastest tiles for a model on this machine",
                                  "  nybble tune ./my-model\n"
                                  "  NYBBLE_TILES=tiles.json nybble tune Qwen/Qwen3-8B -q int4 --json");
  command.add_flag("--json", options.json, "Print JSON");
  add_model_options(command, model);
  command.callback([&] { tune(model, options); });
}

void add_devices(CLI::App& app, DevicesOptions& options) {
  CLI::App& command = *app.add_subcommand("devices", "List this machine's devices, and why any cannot be used")
                           ->footer("Examples:\n  nybble devices\n  nybble devices --json");
  command.add_flag("--json", options.json, "Print JSON");
  command.callback([&] { devices(options); });
}

// vLLM has short flags of two letters, and takes underscores in the names of the long ones.
std::string respell(std::string argument) {
  const size_t name_length = std::min(argument.find('='), argument.size());
  for (const auto& [letters, name] : {std::pair{"-tp", "--tensor-parallel-size"},
                                      {"-ep", "--enable-expert-parallel"},
                                      {"-sc", "--speculative-config"}}) {
    if (argument.compare(0, name_length, letters) == 0) return name + argument.substr(name_length);
  }
  if (argument.starts_with("--")) std::replace(argument.begin(), argument.begin() + name_length, '_', '-');
  return argument;
}

// Only for the list of commands: CLI11 cannot read vLLM's syntax, so start_server() does.
void add_serve(CLI::App& app) {
  app.add_subcommand("serve", kServePurpose)->callback([] { fail_usage("serve must be the first argument"); });
}

void start_server(const std::vector<std::string>& arguments) {
  ServeCommand command = parse_serve_command(arguments, read_environment(environ));
  if (command.wants_help) {
    print(serve_help());
    return;
  }
  const server::Options http = http_options(command.listen);
  for (const std::string& line : command.notices) notice("{}", line);
  if (command.replicas > 1) return serve_replicas(command, arguments, http);
  command.model.engine.ranks.owns_process = true;
  lead_or_follow(command.model, [&] { serve(command.model, command.serving, http); });
}

// CLI11 only lists the words that it did not expect, and backwards.
std::string explain_extra_words(const CLI::App& app) {
  const std::vector<std::string> extra = app.remaining(true);
  const auto flag =
      std::ranges::find_if(extra, [](const std::string& word) { return word.starts_with('-') && word != "--"; });
  if (flag != extra.end()) return fmt::format("unknown flag {}", printable_name(*flag));
  if (app.get_subcommands().empty()) return fmt::format("{} is not a command", extra.at(0));
  const std::string& command = app.get_subcommands().front()->get_name();
  return fmt::format("too many arguments ({}): put quotes around {}", join(extra, " "),
                     command == "run" ? "a prompt or any other text of several words" : "a value that has spaces");
}

int run_other_command(const std::vector<std::string>& arguments) {
  CLI::App app("Runs low-bit language models straight from their Hugging Face checkpoints.", "nybble");
  app.footer(
      "Examples:\n  nybble run HuggingFaceTB/SmolLM2-135M-Instruct -q int8 \"What is gravity?\"\n"
      "  nybble serve ./my-model --port 8000\n  nybble explain ./my-model\n  nybble run --help");
  app.set_version_flag("--version", "nybble " NYBBLE_VERSION);
  app.require_subcommand(0, 1);
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);

  ModelOptions model;
  model.engine.ranks.owns_process = true;
  RunOptions run_options;
  ScoreOptions score_options;
  ExplainOptions explain_options;
  VerifyFlags verify_flags;
  QuantizeOptions quantize_options;
  BenchOptions bench_options;
  BenchKernelsOptions bench_kernels_options;
  TuneOptions tune_options;
  DevicesOptions devices_options;
  add_run(app, model, run_options);
  add_serve(app);
  add_score(app, model, score_options);
  add_explain(app, model, explain_options);
  add_verify(app, model, verify_flags);
  add_quantize(app, model, quantize_options);
  add_bench(app, model, bench_options);
  add_bench_kernels(app, model, bench_kernels_options);
  add_tune(app, model, tune_options);
  add_devices(app, devices_options);

  std::vector<std::string> words = arguments;
  std::transform(words.begin(), std::ranges::find(words, "--"), words.begin(), respell);
  refuse_empty_values(app, words);
  std::ranges::reverse(words);
  try {
    app.parse(words);
    if (!app.get_subcommands().empty()) return 0;
    fmt::print(stderr, "{}", app.help());
    return kWrongUsage;
  } catch (const CLI::Success& help_or_version) {
    return app.exit(help_or_version);
  } catch (const CLI::ExtrasError&) {
    throw UsageError(explain_extra_words(app));
  } catch (const CLI::ParseError& error) {
    throw UsageError(error.what());
  }
}

}  // namespace

int run_command_line(const std::vector<std::string>& arguments) {
  std::signal(SIGXFSZ, SIG_IGN);  // a file that grows past its limit is then an error, as on a full disk
  try {
    const std::string first = arguments.empty() ? "" : arguments.front();
    if (first != "serve" && first != "rank" && first != "replica") return run_other_command(arguments);
    const auto command = first == "serve" ? start_server : first == "rank" ? rank : replica;
    command({arguments.begin() + 1, arguments.end()});
    return 0;
  } catch (const UsageError& error) {
    log_line("error", fmt::format("{}; see --help", error.what()));
    return kWrongUsage;
  } catch (const std::exception&) {
    log_line("error", cause_of(std::current_exception()));
  }
  return kFailed;
}

}  // namespace nybble::cli
