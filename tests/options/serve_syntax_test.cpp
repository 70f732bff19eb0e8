#include <gmock/gmock.h>

#include <set>

#include "options/flag_names.h"
#include "options/launch_line.h"
#include "options/serve_flags.h"
#include "options/vllm_flags.h"
#include "support/scratch_folder.h"

namespace nybble::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

std::string overrides(const std::string& flags) { return parse("m " + flags).model.engine.checkpoint.config_overrides; }

TEST(ServeSyntax, Spellings) {
  for (const std::string flag : {"--tensor-parallel-size 8", "--tensor-parallel-size=8", "--tensor_parallel_size 8",
                                 "--tensor-p=8", "-tp 8", "-tp=8", "-tp 2 -tp 8"}) {
    EXPECT_EQ(parse("m " + flag).model.tensor_parallel_size, 8) << flag;
  }
  EXPECT_EQ(parse("m -qINT8").model.engine.checkpoint.quantization, "int8");
  EXPECT_EQ(parse("m --device-memory-utilization .5").model.engine.gpu_memory_utilization, 0.5);
  EXPECT_EQ(parse("m --chat_template=a_b=c.d").serving.chat_template, "a_b=c.d");
  EXPECT_EQ(parse("m --chat-template '- {{ x }}'").serving.chat_template, "- {{ x }}");
  EXPECT_EQ(parse("m --seed -5").serving.seed, -5);
  for (const std::string flag : {"-O3", "-O 3", "-O=3"}) EXPECT_EQ(outcome(flag + " m"), "ok") << flag;
}

TEST(ServeSyntax, Switches) {
  for (const std::string flag : {"--no-enable-prefix-caching", "--no_enable_prefix_c", "--disable-prefix-caching"}) {
    EXPECT_FALSE(parse("m " + flag).model.engine.prefix_caching) << flag;
    EXPECT_TRUE(parse(flag + " --enable-prefix-caching m").model.engine.prefix_caching) << flag;
  }
  EXPECT_EQ(outcome("m --enforce-eager=1"), "2: --enforce-eager takes no value");
}

TEST(ServeSyntax, Prefixes) {
  EXPECT_EQ(outcome("m --reasoning-pars x"),
            "2: --reasoning-pars is ambiguous: it could be --reasoning-parser, --reasoning-parser-plugin");
  EXPECT_THAT(outcome("m --max 1"), testing::EndsWith(" more"));
  EXPECT_EQ(parse("m --thr 3").model.threads, 3);
  EXPECT_EQ(parse("m --device cpu").model.device, "cpu");
}

TEST(ServeSyntax, OurFlagsChangeNoPrefixThatVllmTakes) {
  const std::vector<options::Flag> declared = options::declared_serve_flags();
  const options::FlagNames with_ours(declared), without_ours({});
  const auto resolve = [](const options::FlagNames& names, const std::string& prefix) -> const options::Flag* {
    try {
      return names.find(prefix).value().flag;
    } catch (const options::UsageError&) {
      return nullptr;
    }
  };
  for (const options::Flag& flag : options::vllm_flags()) {
    EXPECT_EQ(resolve(with_ours, flag.name), &flag) << flag.name;
    for (size_t length = 3; length < flag.name.size(); ++length) {
      const std::string prefix = flag.name.substr(0, length);
      if (const options::Flag* meant = resolve(without_ours, prefix)) {
        EXPECT_EQ(resolve(with_ours, prefix), meant) << prefix;
      }
    }
  }
}

TEST(ServeSyntax, TheTableAgreesWithWhatIsDeclared) {
  std::set<std::string> declared, seen;
  for (const options::Flag& flag : options::declared_serve_flags()) declared.insert(flag.name);
  for (const auto* table : {&options::vllm_flags(), &options::retired_vllm_flags()}) {
    for (const options::Flag& flag : *table) {
      EXPECT_TRUE(seen.insert(flag.name).second) << flag.name;
      EXPECT_EQ(declared.contains(flag.name), flag.treatment == options::Treatment::kHonoured) << flag.name;
    }
  }
}

TEST(ServeSyntax, ModelAndLists) {
  for (const char* line : {"m --served-model-name a b", "--served-model-name a b --port 1 m",
                           "m --served-model-name x --served-model-name a b", "--served-model-name a b -- m",
                           "--served-model-name a b --model=m"}) {
    EXPECT_EQ(parse(line).model.model, "m") << line;
    EXPECT_EQ(parse(line).serving.served_names, (Words{"a", "b"})) << line;
  }
  EXPECT_EQ(parse("--served-model-name=a m").model.model, "m");
  EXPECT_EQ(parse("m --api-key [a,b] {} ++ None").http.api_keys, (Words{"[a,b]", "{}", "++", "None"}));
  EXPECT_THAT(outcome("--served-model-name a m"),
              StartsWith("2: MODEL is required; put it before --served-model-name"));
  for (const char* line :
       {"", "''", "m n", "m --model n", "m --port", "m --port --host h", "m --nonsense", "m -x", "m -host", "m --=1"}) {
    EXPECT_THAT(outcome(line), StartsWith("2: ")) << line;
  }
}

TEST(ServeSyntax, Sizes) {
  const auto context = [](const std::string& size) {
    return parse("m --max-model-len " + size).model.engine.max_model_len;
  };
  EXPECT_EQ(context("32k"), 32000);
  EXPECT_EQ(context("32K"), 32768);
  EXPECT_EQ(context("25.6k"), 25600);
  EXPECT_EQ(context("1M"), 1 << 20);
  EXPECT_EQ(context("auto"), std::nullopt);
  EXPECT_EQ(context("8 --max-model-len -1"), std::nullopt);
  EXPECT_EQ(parse("m --max-num-batched-tokens 2K").model.engine.max_num_batched_tokens, 2048);
  EXPECT_EQ(parse("m --kv-cache-memory 80G").model.engine.kv_cache_bytes, uint64_t{80} << 30);
  for (const std::string size : {"25.6K", "1.5", "0", "-2", "k", "1e3", "1kb", "1g", "99999999999t"}) {
    EXPECT_THAT(outcome("m --max-model-len " + size), StartsWith("2: --max-model-len")) << size;
  }
}

TEST(ServeSyntax, Json) {
  EXPECT_EQ(overrides(R"(--hf-overrides '{"a": 1}')"), R"({"a":1})");
  EXPECT_EQ(overrides("--hf-overrides {}"), "{}");
  EXPECT_EQ(overrides("--hf_overrides.a.b_c 2 --hf-overrides.a.d=x.y --hf-overrides.e 1K --hf-overrides.f false"),
            R"({"a":{"b_c":2,"d":"x.y"},"e":1024,"f":false})");
  EXPECT_EQ(overrides("--hf-overrides.a+ -x --hf-overrides.a+=y,z"), R"({"a":["-x","y","z"]})");
  EXPECT_EQ(overrides(R"(--hf-overrides.a 2 --hf-overrides '{"a": 1, "b": 1}')"), R"({"a":2,"b":1})");
  for (const std::string flag : {"--hf-overrides [1]", "--hf-overrides {", "--override-generation-config 1",
                                 "--default-chat-template-kwargs x", "--compilation-config {x", "--hf-overrides.a..b 1",
                                 "--hf-overrides.a", "--port.a 1", "--allowed-origins *", "--allowed-origins [1]"}) {
    EXPECT_THAT(outcome("m " + flag), StartsWith("2: " + flag.substr(0, flag.find_first_of(" ."))));
  }
}

class ConfigFile : public testing::Test {
 protected:
  std::string config(const std::string& text) { return " --config " + folder_.write("serve.yaml", text).string(); }

 private:
  ScratchFolder folder_;
};

TEST_F(ConfigFile, HoldsAnyKindOfValue) {
  const Launch command = parse(config(
      "\xEF\xBB\xBFmodel: m\r\nport: 1  # a comment\r\nmax_model_len: 8K\r\nhost: ~\r\nseed: null\r\napi-key: 007\r\n"
      "served-model-name: [a, no]\r\nenable-prefix-caching: False\r\nskip-tokenizer-init: yes\r\nenable-lora: false\r\n"
      "allowed-origins: ['http://a']\r\nlora-modules: []\r\nhf-token: true\r\nhf-overrides:\r\n  a: {b: 1, c: '1'}\r\n"
      "  d: [0.5, true, ~, x]\r\noverride-generation-config: '{\"top_k\": 2}'\r\noverride-generation-config.top_p: "
      "1\r\n"));
  EXPECT_EQ(command.model.model, "m");
  EXPECT_EQ(command.http.port, 1);
  EXPECT_EQ(command.model.engine.max_model_len, 8192);
  EXPECT_EQ(command.http.host, "127.0.0.1");
  EXPECT_EQ(command.http.api_keys, Words{"007"});
  EXPECT_EQ(command.serving.served_names, (Words{"a", "no"}));
  EXPECT_FALSE(command.model.engine.prefix_caching);
  EXPECT_TRUE(command.serving.skip_tokenizer_init);
  EXPECT_EQ(command.http.allowed_origins, Words{"http://a"});
  EXPECT_TRUE(command.model.hub_token.empty());
  EXPECT_EQ(command.model.engine.checkpoint.config_overrides, R"({"a":{"b":1,"c":"1"},"d":[0.5,true,null,"x"]})");
  EXPECT_EQ(command.serving.generation.overrides, R"({"top_k":2,"top_p":1})");
  EXPECT_EQ(outcome("m" + config("")), "ok");
}

TEST_F(ConfigFile, YieldsToTheCommandLine) {
  const Launch command =
      parse("n --port 2 --api-key c --no-enable-lora --hf-overrides.b 2" +
            config("model: m\nport: 1\napi-key: [a, b]\nenable-lora: true\nhf-overrides: {a: 1, b: 1}"));
  EXPECT_EQ(command.model.model, "n");
  EXPECT_EQ(command.http.port, 2);
  EXPECT_EQ(command.http.api_keys, Words{"c"});
  EXPECT_EQ(command.model.engine.checkpoint.config_overrides, R"({"a":1,"b":2})");
}

TEST_F(ConfigFile, ErrorsNameTheFile) {
  for (const char* text : {"- a", "port: [", "nonsense: 1", "enforce-eager: maybe", "host: [a]", "config: other.yaml",
                           "hf-overrides: &a {b: *a}", "api-key: [[a]]", "[a]: 1"}) {
    EXPECT_THAT(outcome("m" + config(text)), AllOf(StartsWith("2: "), HasSubstr("serve.yaml"))) << text;
  }
  EXPECT_THAT(outcome("m" + config("port: 1\nprot: 1")), HasSubstr("line 2: unknown flag --prot"));
  EXPECT_THAT(outcome("m --config absent.yaml"), AllOf(StartsWith("1: "), HasSubstr("absent.yaml")));
}

TEST_F(ConfigFile, NoEntryIsDropped) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"seed: 3\n---\nserved-model-name: other\n", "line 3: a second YAML document"},
      {"seed: 3\r\n...\r\n---\r\napi-key: k\r\n", "line 4: a second YAML document"},
      {"api-key: a\nport: 1\napi-key: b", "line 3: --api-key is already set on line 1"},
      {"max-model-len: 8\nmax_model_len: null", "line 2: --max-model-len is already set"},
      {"enable-prefix-caching: true\nno-enable-prefix-caching: true", "line 2: --enable-prefix-caching is already set"},
      {"hf-overrides:\n  a: 1\n  a: 2", "line 3 is given twice"},
      {"hf-overrides:\n  <<: {a: 1}", "line 2 must be a plain name"}};
  for (const auto& [text, message] : cases)
    EXPECT_THAT(outcome("m" + config(text)), AllOf(StartsWith("2: "), HasSubstr(message)));
  for (const char* text : {"---\nseed: 3\n", "seed: 3\n---\n# nothing\n", "---\n---\nseed: 3\n...\n"})
    EXPECT_EQ(parse("m" + config(text)).serving.seed, 3) << text;
}

TEST_F(ConfigFile, AMissingValueIsAnError) {
  for (const std::string text : {"api-key:", "api-key: ''", "api-key: ' '", "api-key: []", "api-key: null",
                                 "api-key: [a, '']", "chat-template:\r\nport: 1", "host:  # none\n", "ssl-keyfile:"}) {
    const std::string flag = "--" + text.substr(0, text.find(':'));
    EXPECT_THAT(outcome("m" + config(text)), AllOf(StartsWith("2: "), HasSubstr(flag + " is empty")));
  }
  EXPECT_EQ(outcome("m" + config("\xEF\xBB\xBF# \xC3\xA9\r\nchat-template: NULL\r\nhost: ~\r\nswap-space:\r\n")), "ok");
}

TEST_F(ConfigFile, NoErrorHoldsAKey) {
  const auto is_discreet = AllOf(StartsWith("2: "), Not(HasSubstr("SECRET")));
  for (const char* line : {"--api-key SECRET m", "m --api-key=a SECRET", "--api-key=a SECRET m", "m --api-keys=SECRET",
                           "m --apikey SECRET", "m --api-key -SECRET", "m --api-key a --SECRET", "'--api-key SECRET'",
                           "m --api-key:SECRET", "m --api-key.SECRET 1", "m --a=SECRET", "m --hf-token a SECRET",
                           "m --model-loader-extra-config {\"key\":SECRET}"}) {
    EXPECT_THAT(outcome(line), is_discreet) << line;
  }
  for (const char* text :
       {"api-key:SECRET", "{api-key:SECRET}", "api-key: \"SECRET\\q\"", "api-key: *SECRET", "api-key: {SECRET: 1}"}) {
    EXPECT_THAT(outcome("m" + config(text)), is_discreet) << text;
  }
}

}  // namespace
}  // namespace nybble::test
