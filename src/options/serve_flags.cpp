#include "options/serve_flags.h"

#include <algorithm>
#include <limits>

#include "base/json_value.h"
#include "base/strings.h"
#include "options/model_flags.h"
#include "options/usage_error.h"
#include "options/values.h"
#include "options/vllm_flags.h"

namespace nybble::options {
namespace {

constexpr const char* kFooter =
    R"(Flags are read as vLLM reads them: by any unambiguous prefix, with _ for -, --no-X for a switch, and JSON
whole or by key (--hf-overrides.a.b 2). A flag that only tunes vLLM is ignored with a note; one that would
change results, security or topology and cannot be honoured is an error.

Variables: VLLM_API_KEY, VLLM_CPU_KVCACHE_SPACE (GiB), VLLM_ALLOW_LONG_MAX_MODEL_LEN=1

Examples:
  nybble serve HuggingFaceTB/SmolLM2-135M-Instruct -q int8
  nybble serve ./my-model --host 0.0.0.0 --port 8000 --api-key KEY --served-model-name my-model
  nybble serve ./my-model --max-model-len 32K --override-generation-config.temperature 0.6
  nybble serve --config serve.yaml)";

constexpr const char* kServerGroup = "Server";

// Flags that no option holds as they are given.
struct IndirectFlags {
  std::optional<int> blocks;
  int block_size = 16;
  std::optional<int> local_replicas;
  std::optional<std::string> tokenizer_revision;
};

CLI::Validator seconds(double least) {
  static constexpr double kMax = 1e6;
  const auto check = [least](const std::string& text) {
    const std::optional<double> value = parse_number(text);
    return value && *value >= least && *value <= kMax ? "" : fmt::format("takes {} to {:.0f} seconds", least, kMax);
  };
  return {check, ""};
}

// With no extra arguments allowed, CLI11 leaves a value in brackets whole.
void add_list(CLI::App& app, const char* name, std::vector<std::string>& values, const char* description) {
  app.add_option(name, values, description)->allow_extra_args(false)->take_all();
}

void add_hub_flags(CLI::App& app, ModelOptions& model) {
  app.option_defaults()->group("Model");
  app.add_option("--hf-token", model.hub_token, "For the hub; default: HF_TOKEN or the stored one");
  app.add_option("--download-dir", model.download_dir, "Where models from the hub are kept");
}

void add_server_flags(CLI::App& app, ListenFlags& listen, ServingOptions& serving) {
  app.option_defaults()->group(kServerGroup);
  app.add_option("--host", listen.host, "The address to listen on; 0.0.0.0 is all")->capture_default_str();
  app.add_option("--port", listen.port, "0 takes a free one")
      ->check(CLI::Range(0, 65535).description(""))
      ->capture_default_str();
  add_list(app, "--api-key", listen.api_keys, "Requests must bear one of these keys");
  add_list(app, "--served-model-name", serving.served_names, "The model's names in the API; default: MODEL");
  app.add_option("--allowed-origins", listen.allowed_origins,
                 R"(Other sites whose pages may call, in JSON: ["http://localhost:3000"]; default: none)");
  add_list(app, "--allowed-hosts", listen.allowed_hosts,
           "Names that clients may use besides localhost, such as a proxy's; * is any");
  app.add_option("--max-queued", serving.max_queued, "Sequences that may wait beyond those that run")
      ->check(CLI::Range(0, 1 << 24).description(""))
      ->capture_default_str();
  app.add_option("--max-request-memory", serving.max_request_memory,
                 "For bodies, queued prompts and unsent replies, such as 2G; default: a quarter of memory");
  app.add_option("--response-store-size", serving.response_store_bytes,
                 "Memory for the latest responses, which previous_response_id names; 0 keeps none; default: 64M");
  app.add_flag("--disable-uvicorn-access-log", listen.disables_access_log, "Log no line for each request");
  app.add_option("--disable-access-log-for-endpoints", listen.unlogged_paths, "Paths that are logged only if they fail")
      ->capture_default_str();
  const auto add_timeout = [&](const char* name, double& value, double least, const char* description) {
    app.add_option(name, value, description)->check(seconds(least))->capture_default_str();
  };
  add_timeout("--header-timeout", listen.header_seconds, 0.001, "Seconds for a request's headers to arrive");
  add_timeout("--stall-timeout", serving.stall_seconds, 0.001, "Seconds that one step may take");
  add_timeout("--stream-keep-alive", serving.keep_alive_seconds, 0.001,
              "Seconds of silence before a stream of Messages or Responses gets a sign of life");
  add_timeout("--drain-timeout,--shutdown-timeout", listen.drain_seconds, 0, "Seconds for requests to end at shutdown");
}

void add_tls_flags(CLI::App& app, ListenFlags& listen) {
  app.option_defaults()->group(kServerGroup);
  app.add_option("--ssl-certfile", listen.ssl_certfile, "Serve HTTPS with the certificate chain in this PEM file");
  app.add_option("--ssl-keyfile", listen.ssl_keyfile, "Its private key, unless that file holds it too");
  app.add_option("--ssl-cert-reqs", listen.ssl_cert_reqs, "A client's certificate is 0 unasked, 1 optional, 2 required")
      ->check(CLI::Range(0, 2).description(""));
  app.add_option("--ssl-ca-certs", listen.ssl_ca_certs, "A PEM file of the authorities that sign those");
  app.add_option("--ssl-ciphers", listen.ssl_ciphers, "The ciphers of TLS 1.2, in OpenSSL's syntax");
  app.add_flag("--enable-ssl-refresh", listen.refreshes_ssl, "Read these files again when they change");
}

void add_replica_flags(CLI::App& app, int& replicas, IndirectFlags& indirect) {
  app.option_defaults()->group("Replicas");
  app.add_option("--data-parallel-size", replicas, "Engines behind the server's port, each of -tp ranks; also -dp")
      ->check(CLI::Range(1, 256).description(""));
  app.add_option("--data-parallel-size-local", indirect.local_replicas, "Must equal --data-parallel-size");
}

void add_text_flags(CLI::App& app, ServingOptions& serving, IndirectFlags& indirect) {
  app.option_defaults()->group("Prompts and replies");
  app.add_option("--tokenizer", serving.tokenizer, "A directory or a Hugging Face id; default: the model's");
  app.add_option("--tokenizer-revision", indirect.tokenizer_revision, "Must equal --revision");
  app.add_flag("--skip-tokenizer-init", serving.skip_tokenizer_init, "Take and return token ids only");
  app.add_flag("--enable-tokenizer-info-endpoint", serving.tokenizer_info, "Serve /tokenizer_info");
  app.add_option("--chat-template", serving.chat_template, "A Jinja file, or the template itself");
  app.add_option("--default-chat-template-kwargs", serving.chat_template_kwargs,
                 "A JSON object of template variables; a request's own win");
  app.add_option("--reasoning-parser", serving.reasoning_parser, "The syntax of reasoning; default: the model's");
  app.add_option("--tool-call-parser", serving.tool_call_parser, "The syntax of tool calls; default: the model's");
  app.add_option("--generation-config", serving.generation.source,
                 "Sampling defaults: auto (the model's), vllm (neutral) or a folder");
  app.add_option("--override-generation-config", serving.generation.overrides, "A JSON object of changes to those");
  app.add_option("--seed", serving.seed, "Makes requests that have no seed repeatable");
  app.add_option("--max-logprobs", serving.max_logprobs, "Alternatives a token that a request may ask for; at most 20")
      ->check(CLI::Range(-1, std::numeric_limits<int>::max()).description(""));
}

void add_media_flags(CLI::App& app, MediaOptions& media, MediaAccess& access) {
  app.option_defaults()->group("Images and sound");
  add_list(app, "--allowed-media-domains", access.domains, "Hosts that a request's URLs may name; default: none");
  app.add_option("--allowed-local-media-path", access.local_path, "A folder that file:// URLs may name; default: none");
  app.add_option("--encoder-cache-size", media.cache_tokens, "Tokens of encoders' outputs that are kept for reuse")
      ->check(CLI::Range(0, 1 << 24).description(""))
      ->capture_default_str();
}

void add_cache_flags(CLI::App& app, EngineOptions& engine, IndirectFlags& indirect) {
  app.option_defaults()->group("Batching and KV cache");
  app.add_option("--max-num-seqs", engine.max_num_seqs, "Sequences that run at once; default: by device")
      ->check(count());
  app.add_flag("--enable-prefix-caching", engine.prefix_caching,
               "Reuse shared prompt prefixes; on unless --no-enable-prefix-caching");
  app.add_option("--kv-cache-memory-bytes", engine.kv_cache_bytes, "The most that KV may take, such as 4G");
  app.add_option("--num-gpu-blocks-override", indirect.blocks, "The size of the KV cache in blocks")->check(count());
  app.add_option("--block-size", indirect.block_size, "Tokens a block, for that size alone")
      ->check(count())
      ->capture_default_str();
}

// CLI11 checks, converts and describes the values. It never sees the words of the command line.
struct DeclaredFlags {
  explicit DeclaredFlags(ServeCommand& command) {
    app.footer(kFooter);
    app.add_option("MODEL", command.model.model, "A directory or a Hugging Face id");
    app.add_option("--model", command.model.model, "A directory or a Hugging Face id, as MODEL is");
    app.add_option("--config", "A YAML file of flags; the command line wins")->type_name("FILE");
    add_server_flags(app, command.listen, command.serving);
    add_tls_flags(app, command.listen);
    add_replica_flags(app, command.replicas, indirect);
    add_text_flags(app, command.serving, indirect);
    add_cache_flags(app, command.model.engine, indirect);
    add_media_flags(app, command.model.engine.media, command.serving.media_access);
    add_pooling_options(app, command.model);
    add_lora_options(app, command.model);
    add_list(app, "--lora-modules", command.serving.lora_modules,
             "Adapters, each NAME=PATH; a request's model picks one");
    add_hub_flags(app, command.model);
    add_model_options(app, command.model);
  }

  IndirectFlags indirect;
  CLI::App app{kServePurpose, "nybble serve"};
};

std::string plain_size(const std::string& name, const std::string& text) {
  const std::optional<uint64_t> size = parse_size(text);
  if (!size || (*size == 0 && name != "--response-store-size"))
    fail_usage("{} takes a size such as 4096, 32K or 25.6k, not {}", name, text);
  return std::to_string(*size);
}

std::string supported_load_format(const std::string& text, std::vector<std::string>& notices) {
  std::string format = ascii_lower(text);
  if (format == "auto" || format == "safetensors" || format == "dummy") return format;
  if (format != "hf" && format != "fastsafetensors" && format != "instanttensor" && format != "runai_streamer") {
    fail("cannot honour --load-format {} (weights are read from Hugging Face's safetensors)", text);
  }
  notices.push_back(fmt::format("--load-format {} reads the same files as auto, which is used", format));
  return "auto";
}

// vLLM takes more forms of some values than the other commands do.
std::vector<std::string> plain_values(const GivenFlag& given, std::vector<std::string>& notices) {
  const Flag& flag = *given.flag;
  const std::string& value = given.values.front();
  if (flag.arity == Arity::kJsonObject || flag.arity == Arity::kJsonList) return {print_json(parse_json_flag(given))};
  if (flag.name == "--load-format") return {supported_load_format(value, notices)};
  for (const char* name : {"--max-model-len", "--max-num-batched-tokens", "--kv-cache-memory-bytes",
                           "--max-request-memory", "--response-store-size"}) {
    if (flag.name == name) return {plain_size(flag.name, value)};
  }
  return given.values;
}

void apply_indirect_flags(const IndirectFlags& flags, ModelOptions& model) {
  if (flags.tokenizer_revision.value_or(model.revision) != model.revision) {
    fail("cannot honour --tokenizer-revision other than --revision (download that tokenizer and use --tokenizer)");
  }
  if (!flags.blocks) return;
  const int64_t tokens = int64_t{*flags.blocks} * flags.block_size;
  if (tokens > std::numeric_limits<int>::max()) fail_usage("--num-gpu-blocks-override: {} tokens are too many", tokens);
  model.engine.kv_cache_tokens = static_cast<int>(tokens);
}

}  // namespace

std::vector<Flag> declared_serve_flags() {
  ServeCommand unused;
  const DeclaredFlags declared(unused);
  std::vector<Flag> flags;
  for (const CLI::Option* option : declared.app.get_options()) {
    Arity arity = option->get_items_expected_max() == 0 ? Arity::kSwitch : Arity::kOne;
    if (option->get_items_expected_max() > 1) arity = Arity::kSeveral;
    for (const std::string& name : option->get_lnames()) flags.push_back({.name = "--" + name, .arity = arity});
  }
  return flags;
}

std::string serve_help() {
  ServeCommand defaults;
  return DeclaredFlags(defaults).app.help();
}

std::vector<EngineFlag> engine_flags() {
  ServeCommand unused;
  const DeclaredFlags declared(unused);
  std::vector<Flag> all = vllm_flags();
  for (const Flag& flag : declared_serve_flags()) {
    if (std::ranges::find(all, flag.name, &Flag::name) == all.end()) all.push_back(flag);
  }
  std::vector<EngineFlag> flags;
  for (const Flag& flag : all) {
    const CLI::Option* option = declared.app.get_option_no_throw(flag.name);
    const bool is_for_http =
        option != nullptr && option->get_group() == kServerGroup && flag.name != "--served-model-name";
    // A script's defaults would win over a config file, as if they had been typed.
    if (is_for_http || flag.name == "--help" || flag.name == "--config") continue;
    EngineFlag& own =
        flags.emplace_back(EngineFlag{{flag.name}, flag.arity, option != nullptr ? option->get_description() : ""});
    for (const auto& [alias, name] : vllm_flag_aliases()) {
      if (name == flag.name) own.names.emplace_back(alias);
    }
  }
  return flags;
}

void apply_serve_flags(const std::vector<GivenFlag>& flags, ServeCommand& command) {
  DeclaredFlags declared(command);
  try {
    for (const GivenFlag& given : flags) {
      CLI::Option& option = *option_named(declared.app, given.flag->name);
      option.clear();  // it may have been given by another name
      option.add_result(plain_values(given, command.notices))->run_callback();
    }
  } catch (const CLI::ParseError& error) {
    throw UsageError(error.what());
  }
  apply_indirect_flags(declared.indirect, command.model);
  if (!command.serving.lora_modules.empty() && !command.model.enables_lora)
    fail_usage("--lora-modules needs --enable-lora");
  if (declared.indirect.local_replicas.value_or(command.replicas) != command.replicas)
    fail("cannot honour --data-parallel-size-local other than --data-parallel-size (a router joins machines)");
  command.serving.generation.config_overrides = command.model.engine.checkpoint.config_overrides;
  if (command.serving.max_logprobs < 0 || command.serving.max_logprobs > kMaxLogprobs) {
    fail("cannot honour --max-logprobs {} (the most is {})", command.serving.max_logprobs, kMaxLogprobs);
  }
}

}  // namespace nybble::options
