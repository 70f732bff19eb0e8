#include "options/serve_flags.h"

#include <gmock/gmock.h>

#include <array>

#include "options/launch_line.h"
#include "options/serve_environment.h"
#include "options/vllm_flags.h"

namespace nybble::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

TEST(ServeFlags, Defaults) {
  const Launch command = parse("m");
  EXPECT_EQ(command.model.engine.max_num_seqs, 0);
  EXPECT_TRUE(command.model.engine.prefix_caching);
  EXPECT_EQ(command.model.engine.kv_cache_tokens, std::nullopt);
  EXPECT_EQ(command.http.port, 8000);
  EXPECT_THAT(command.http.allowed_origins, IsEmpty());
  EXPECT_THAT(command.notices, IsEmpty());
}

TEST(ServeFlags, KimiLaunchLine) {
  const Launch command = parse(
      "m -tp 1 --mm-encoder-tp-mode data --tool-call-parser kimi_k2 --reasoning-parser kimi_k2 --trust-remote-code");
  EXPECT_EQ(command.serving.tool_call_parser, "kimi_k2");
  EXPECT_EQ(command.serving.reasoning_parser, "kimi_k2");
  EXPECT_EQ(command.model.encoder_tp_mode, "data");
  EXPECT_THAT(command.notices, IsEmpty());
}

TEST(ServeFlags, GptOssLaunchLine) {
  const Launch command = parse(
      "--model m --served-model-name gpt-oss-20b --enforce-eager --port 8000 --gpu-memory-util=0.88 --block-size 64 "
      "-tp=1");
  EXPECT_EQ(command.model.model, "m");
  EXPECT_EQ(command.serving.served_names, Words{"gpt-oss-20b"});
  EXPECT_EQ(command.model.engine.gpu_memory_utilization, 0.88);
}

TEST(ServeFlags, TuningFlagsShareOneNotice) {
  EXPECT_THAT(parse(R"(m --enable-eplb --async-scheduling --swap-space 16 --disable-log-requests -cc.pass_config.x true
                       --compilation_config.y 1 --limit-mm-per-prompt '{"image": 0}' --cudagraph-capture-sizes 1 2 4
                       --enable-auto-tool-choice --language-model-only --tokenizer-mode auto)")
                  .notices,
              ElementsAre(EndsWith(": --enable-eplb, --async-scheduling, --swap-space, --enable-log-requests, "
                                   "--cudagraph-capture-sizes, --compilation-config")));
}

TEST(ServeFlags, ServerOptions) {
  const Launch launch = parse(
      R"(m --host :: --port 0 --api-key k1 k2 --allowed-origins '["http://a", "*"]' --tokenizer t --skip-tokenizer-init
               --enable-tokenizer-info-endpoint --chat-template c --default-chat-template-kwargs.thinking false
               --generation-config vllm --override-generation-config.top_k 5 --seed 7 --max-logprobs 3 --max-queued 0
               --header-timeout 0.5 --stall-timeout 2 --drain-timeout 0)");
  EXPECT_EQ(launch.http.host, "::");
  EXPECT_EQ(launch.http.port, 0);
  EXPECT_EQ(launch.http.api_keys, (Words{"k1", "k2"}));
  EXPECT_EQ(launch.http.allowed_origins, (Words{"http://a", "*"}));
  EXPECT_EQ(launch.serving.tokenizer, "t");
  EXPECT_TRUE(launch.serving.skip_tokenizer_init);
  EXPECT_TRUE(launch.serving.tokenizer_info);
  EXPECT_EQ(launch.serving.chat_template, "c");
  EXPECT_EQ(launch.serving.chat_template_kwargs, R"({"thinking":false})");
  EXPECT_EQ(launch.serving.generation.source, "vllm");
  EXPECT_EQ(launch.serving.generation.overrides, R"({"top_k":5})");
  EXPECT_EQ(launch.serving.seed, 7);
  EXPECT_EQ(launch.serving.max_logprobs, 3);
  EXPECT_EQ(launch.serving.max_queued, 0);
  EXPECT_EQ(launch.http.header_seconds, 0.5);
  EXPECT_EQ(launch.serving.stall_seconds, 2);
  EXPECT_EQ(launch.http.drain_seconds, 0);
  EXPECT_EQ(parse("m --drain-timeout 1 --shutdown-timeout 5").http.drain_seconds, 5);
  EXPECT_THAT(parse("m --allowed-origins []").http.allowed_origins, IsEmpty());
}

TEST(ServeFlags, ModelOptions) {
  const options::ModelOptions model =
      parse(
          "m --revision r --tokenizer-revision r --dtype Float32 --load-format dummy --kv-cache-dtype FP8 -q mxfp4 "
          "--activations mxfp4 --rotation 32 --linear-backend a --moe-backend b --attention-backend c "
          "--batch-invariant --max-num-seqs 9")
          .model;
  EXPECT_EQ((Words{model.revision, model.dtype, model.load_format, model.kv_cache_dtype}),
            (Words{"r", "float32", "dummy", "fp8"}));
  const EngineOptions& engine = model.engine;
  EXPECT_EQ(engine.checkpoint.activations, "mxfp4");
  EXPECT_EQ(engine.checkpoint.rotation, 32);
  EXPECT_EQ((Words{engine.kernels.linear, engine.kernels.moe, engine.kernels.attention}), (Words{"a", "b", "c"}));
  EXPECT_TRUE(engine.arithmetic.batch_invariant);
  EXPECT_EQ(engine.max_num_seqs, 9);
  EXPECT_EQ(parse("m -q None").model.engine.checkpoint.quantization, "");
  EXPECT_EQ(parse("m --load-format fastsafetensors").model.load_format, "auto");
  const HubOptions hub = parse("m --hf-token t --download-dir d").model.hub_options();
  EXPECT_EQ(hub.token, "t");
  EXPECT_EQ(hub.cache, "d");
}

TEST(ServeFlags, BlocksBecomeTokens) {
  EXPECT_EQ(parse("m --num-gpu-blocks-override 10").model.engine.kv_cache_tokens, 160);
  EXPECT_EQ(parse("m --num-gpu-blocks-override 10 --block-size 64").model.engine.kv_cache_tokens, 640);
}

TEST(ServeFlags, BadValuesAreUsageErrors) {
  for (const std::string flag :
       {"--port 65536", "--port x", "--port ''", "--max-num-seqs 0", "--block-size 0", "--dtype int3",
        "--max-queued -1", "--stall-timeout 0", "--header-timeout nan", "--gpu-memory-utilization 2",
        "--kv-cache-memory-bytes -1", "--seed x", "--num-gpu-blocks-override 9999999 --block-size 9999"}) {
    EXPECT_THAT(outcome("m " + flag), AllOf(StartsWith("2: "), HasSubstr(flag.substr(0, flag.find(' ')))));
  }
}

TEST(ServeFlags, PlacementAndSpeculation) {
  const EngineOptions options =
      parse(
          R"(m -tp 4 -ep --cpu-offload-gb 0.5 --threads 9 -sc '{"method": "NGRAM", "prompt_lookup_max": 3, "model": null}'
               --speculative-config.prompt_lookup_min 2 --spec-tokens 6)")
          .model.resolved();
  EXPECT_EQ(std::tuple(options.ranks.count, options.ranks.whole_experts, options.offload_bytes, options.threads),
            std::tuple(4, true, 1 << 29, 2));
  const SpeculationOptions& drafts = options.speculation;
  EXPECT_EQ(std::tuple(drafts.method, drafts.drafts, drafts.shortest_match, drafts.longest_match),
            std::tuple(SpeculationOptions::Method::kNgram, 6, 2, 3));
}

TEST(ServeFlags, Refusals) {
  EXPECT_EQ(outcome("m --middleware a.b -pp 2"),
            "1: cannot honour --middleware (no Python code is loaded), --pipeline-parallel-size other than 1 "
            "(a model is split by -tp alone; mpirun spreads that over machines, and a router spreads replicas)");
  for (const std::string flag :
       {"--speculative-model m", "--middleware a.b", "--data-parallel-size-local 2", "--enable-mm-embeds",
        "--task embed", "--logits-processors a b", "--kv-offloading-size 4", "--max-logprobs 21", "--max-logprobs -1",
        "--load-format gguf", "--tokenizer-revision v2"}) {
    EXPECT_THAT(outcome("m " + flag), StartsWith("1: cannot honour " + flag.substr(0, flag.find_first_of(" ."))));
  }
  EXPECT_THAT(parse(R"(m --no-enable-lora -pp 1 -dp=1 --cpu-offload-gb 0.0 --runner generate --speculative-config {}
                       --ssl-keyfile None --allowed-methods ["*"] --hf-config-path None)")
                  .notices,
              IsEmpty());
}

TEST(ServeFlags, EveryFlagThatIsNotHonouredIsNamed) {
  for (const auto* table : {&options::vllm_flags(), &options::retired_vllm_flags()}) {
    for (const options::Flag& flag : *table) {
      std::string line = "m " + flag.name;
      if (flag.arity != options::Arity::kSwitch) line += R"( {"a":1})";
      if (flag.treatment == options::Treatment::kRefused) {
        EXPECT_THAT(outcome(line), StartsWith("1: cannot honour " + flag.name));
      } else if (flag.treatment == options::Treatment::kIgnored) {
        EXPECT_THAT(parse(line).notices, ElementsAre(EndsWith(flag.name)));
      }
    }
  }
}

TEST(ServeFlags, Help) {
  for (const char* line : {"--help", "-h", "m --enable-lora --help=all"}) EXPECT_TRUE(parse(line).wants_help) << line;
  const std::string help = options::serve_help();
  EXPECT_THAT(help, HasSubstr("Examples:\n  nybble serve "));
  for (const options::Flag& flag : options::declared_serve_flags()) EXPECT_THAT(help, HasSubstr(flag.name));
}

TEST(ServeEnvironment, FlagsWin) {
  const options::Environment environment = {
      {"VLLM_API_KEY", "k"}, {"VLLM_CPU_KVCACHE_SPACE", "4"}, {"VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1"}};
  const Launch plain = parse("m", environment);
  EXPECT_EQ(plain.http.api_keys, Words{"k"});
  EXPECT_EQ(plain.model.engine.cpu_kv_cache_bytes, uint64_t{4} << 30);
  EXPECT_EQ(plain.model.engine.kv_cache_bytes, std::nullopt);
  EXPECT_TRUE(plain.model.engine.allows_long_context);
  EXPECT_THAT(plain.notices, IsEmpty());

  const Launch flagged = parse("m --api-key f --kv-cache-memory-bytes 1k", environment);
  EXPECT_EQ(flagged.http.api_keys, Words{"f"});
  EXPECT_EQ(flagged.model.engine.kv_cache_bytes, 1000);
  EXPECT_THAT(outcome("m", {{"VLLM_CPU_KVCACHE_SPACE", "lots"}}), StartsWith("2: VLLM_CPU_KVCACHE_SPACE"));
}

TEST(ServeEnvironment, AnEmptyKeyIsAnError) {
  for (const char* key : {"", " ", "\r\n"}) {
    EXPECT_THAT(outcome("m", {{"VLLM_API_KEY", key}}), StartsWith("2: VLLM_API_KEY is empty"));
    EXPECT_THAT(outcome(fmt::format("m --api-key k '{}'", key)), StartsWith("2: --api-key is empty"));
  }
  EXPECT_THAT(outcome("m --api-key=", {{"VLLM_API_KEY", "k"}}), StartsWith("2: --api-key is empty"));
  EXPECT_EQ(parse("m --api-key 'k\r'", {{"VLLM_API_KEY", ""}}).http.api_keys, Words{"k"});
  EXPECT_EQ(parse("m", {{"VLLM_API_KEY", "k\n"}}).http.api_keys, Words{"k"});
}

TEST(ServeFlags, OnlyAnIgnoredFlagMayBeEmpty) {
  std::vector<options::Flag> all = options::vllm_flags();
  for (const options::Flag& flag : options::declared_serve_flags()) all.push_back(flag);
  for (const options::Flag& flag : all) {
    if (flag.arity == options::Arity::kSwitch || flag.name == "--help" || flag.name == "--model") continue;
    const bool is_ignored = flag.treatment == options::Treatment::kIgnored;
    for (const char* value : {"=", " ''"}) {
      EXPECT_THAT(outcome("m " + flag.name + value), StartsWith(is_ignored ? "ok" : "2: " + flag.name + " is empty"));
    }
  }
  EXPECT_THAT(outcome("m --hf-overrides '' --hf-overrides.a 1"), StartsWith("2: --hf-overrides is empty"));
  EXPECT_EQ(parse("m --hf-overrides.a ''").model.engine.checkpoint.config_overrides, R"({"a":""})");
  EXPECT_EQ(parse("m --chat-template None").serving.chat_template, "");
}

TEST(ServeFlags, OriginsAndHostsAreSpeltAsBrowsersSendThem) {
  const server::Options options =
      parse(R"(m --allowed-origins '["HTTPS://Chat.Test:443/", "http://[::1]:80", "http://a:443", "null"]'
               --allowed-hosts Proxy.Test. 192.0.2.1 [2001:DB8::1] *)")
          .http;
  EXPECT_EQ(options.allowed_origins, (Words{"https://chat.test", "http://[::1]", "http://a:443", "null"}));
  EXPECT_EQ(options.allowed_hosts, (Words{"proxy.test", "192.0.2.1", "[2001:db8::1]", "*"}));
  for (const char* origin : {"", "chat.test", "localhost:3000", "http://a/path", "https://*.test", "http://a:b"})
    EXPECT_THAT(outcome(fmt::format(R"(m --allowed-origins ["{}"])", origin)), StartsWith("2: --allowed-origins"));
  for (const std::string host : {"https://a", "a:8000", "a,b", R"(["a"])", "*.test", "::1"})
    EXPECT_THAT(outcome("m --allowed-hosts " + host), StartsWith("2: --allowed-hosts")) << host;
}

TEST(ServeEnvironment, IgnoredVariablesAreNamedWithoutValues) {
  const std::array<const char*, 6> entries = {"VLLM_B=x=y", "VLLM_A=1", "VLLM_BATCH_INVARIANT=1", "HOME=/", "odd"};
  EXPECT_THAT(parse("m", options::read_environment(entries.data())).notices, ElementsAre(EndsWith(": VLLM_A, VLLM_B")));
}

}  // namespace
}  // namespace nybble::test
