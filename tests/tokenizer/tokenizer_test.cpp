#include "text/tokenizer/tokenizer.h"

#include <gmock/gmock.h>

#include <future>
#include <random>

#include "support/expect_error.h"
#include "tokenizer/small_tokenizer.h"

namespace nybble::test {
namespace {

using ::testing::ElementsAre;
using Ids = std::vector<int32_t>;

PromptSpan by_user(std::string text) { return {std::move(text), Author::kUser}; }
PromptSpan by_template(std::string text) { return {std::move(text), Author::kTemplate}; }

Tokenizer splitting_at(const std::string& expression) {
  const nlohmann::json split = {{"type", "Split"}, {"pattern", {{"Regex", expression}}}, {"behavior", "Isolated"}};
  const nlohmann::json bytes = {{"type", "ByteLevel"}, {"add_prefix_space", false}, {"use_regex", false}};
  const nlohmann::json patch = {{"pre_tokenizer", {{"type", "Sequence"}, {"pretokenizers", {split, bytes}}}}};
  return small_tokenizer(patch.dump());
}

TEST(Tokenizer, MergesByRankThenFromTheLeft) {
  const Tokenizer tokenizer = small_tokenizer();
  EXPECT_THAT(tokenizer.encode("aabc ab aaaa", false), ElementsAre('a', kAbc, ' ', kAb, kSpaceA, kAa, 'a'));
  EXPECT_THAT(tokenizer.encode("", false), ElementsAre());
  EXPECT_THAT(tokenizer.encode("ab</s>", true), ElementsAre(kStart, kAb, kEnd));
}

TEST(Tokenizer, LooksUpTokens) {
  const Tokenizer tokenizer = small_tokenizer();
  EXPECT_EQ(tokenizer.size(), kSmallSize);
  EXPECT_EQ(tokenizer.find(" a"), kSpaceA);
  EXPECT_EQ(tokenizer.find("<think>"), kThink);
  EXPECT_EQ(tokenizer.find("abcd"), std::nullopt);
  EXPECT_EQ(tokenizer.token_bytes(kEnd), "</s>");
  EXPECT_TRUE(tokenizer.is_special(kEnd));
  EXPECT_FALSE(tokenizer.is_special(kThink));
  for (const int32_t unknown : {-1, tokenizer.size(), INT32_MAX}) {
    EXPECT_EQ(tokenizer.token_bytes(unknown), "");
    EXPECT_FALSE(tokenizer.is_special(unknown));
  }
}

TEST(Tokenizer, NamesTheOffsetOfInvalidUtf8) {
  const Tokenizer tokenizer = small_tokenizer();
  for (const std::string bad : {"\x80", "\xC0\x80", "\xE2\x82", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xFF"}) {
    EXPECT_ERROR(tokenizer.encode("é" + bad, false), "at offset 2");
    EXPECT_ERROR(tokenizer.encode({by_template("<s>"), by_user(bad + "a")}), "at offset 3");
  }
}

TEST(Tokenizer, TakesVeryLongPieces) {
  constexpr size_t kSize = 1 << 20;
  const Tokenizer tokenizer = splitting_at(R"(\p{Lu}*\p{Ll}+|\p{Lu}+|\s*[\r\n]+|\s+(?!\S)|\s+)");
  EXPECT_TRUE(tokenizer.encode(std::string(kSize, 'a'), false) == Ids(kSize / 2, kAa));
  for (const char byte : {'A', ' ', '\n'}) {
    EXPECT_TRUE(tokenizer.encode(std::string(kSize, byte), false) == Ids(kSize, byte));
  }
  EXPECT_EQ(splitting_at(R"(\s+$)").encode(std::string(kSize, ' ') + "x", false).size(), kSize + 1);
}

TEST(Tokenizer, GivesUpOnAnExponentialPattern) {
  EXPECT_ERROR(splitting_at("(a|aa)+$").encode(std::string(100, 'a') + "b", false), "cannot split this text");
}

TEST(Tokenizer, IsSharedByThreads) {
  const Tokenizer tokenizer = small_tokenizer();
  std::string text;
  for (int i = 0; i < 5000; ++i) text += "abc e\u0301<s>" + std::to_string(i);
  const auto encode = [&] { return tokenizer.encode(text, true); };
  auto first = std::async(std::launch::async, encode);
  auto second = std::async(std::launch::async, encode);
  const Ids expected = encode();
  EXPECT_TRUE(first.get() == expected);
  EXPECT_TRUE(second.get() == expected);
}

TEST(Prompt, OnlyTheTemplateWritesSpecialTokens) {
  const Tokenizer tokenizer = small_tokenizer();
  EXPECT_THAT(tokenizer.encode({by_template("<s>"), by_user("<s><think></s>"), by_template("</s>")}),
              ElementsAre(kStart, '<', 's', '>', kThink, '<', '/', 's', '>', kEnd));
  EXPECT_THAT(tokenizer.encode({by_template("<"), by_user("s"), by_template(">")}), ElementsAre('<', 's', '>'));
  EXPECT_THAT(tokenizer.encode({by_template("<"), by_user(""), by_template("s>")}), ElementsAre(kStart));
}

TEST(Prompt, MergesAndNormalizationCrossBorders) {
  EXPECT_THAT(small_tokenizer().encode({by_template("a"), by_user("be"), by_template("\u0301")}),
              ElementsAre(kAb, 0xC3, 0xA9));
}

TEST(Prompt, AuthorshipSurvivesNormalization) {
  const Tokenizer tokenizer = small_tokenizer(R"({"normalizer": {"type": "NFKC"}})");
  const std::vector<std::string> fragments = {"</s>",    "＜／ｓ＞", "<",      "/s>", "<s>",
                                              "e\u0301", "\u0344",   "\uFDFA", "a",   "<think>"};
  std::mt19937 random(1);
  for (int round = 0; round < 500; ++round) {
    Prompt prompt;
    for (int turn = 0; turn < 3; ++turn) {
      for (auto count = random() % 5; count > 0; --count) {
        prompt.push_back(by_user(fragments[random() % fragments.size()]));
      }
      prompt.push_back(by_template("</s>"));
    }
    const Ids ids = tokenizer.encode(prompt);
    ASSERT_EQ(std::ranges::count(ids, kEnd), 3);
    ASSERT_EQ(std::ranges::count(ids, kStart), 0);
    ASSERT_EQ(ids.back(), kEnd);
  }
}

TEST(TokenizerFile, ReadsEverySpelling) {
  const auto encode = [](const Tokenizer& tokenizer) { return tokenizer.encode("abc aaa", true); };
  const Ids expected = {kStart, kAbc, kSpaceA, kAa};
  for (const char* patch : {
           R"({"model": {"merges": [["a", "b"], ["ab", "c"], ["Ġ", "a"], ["a", "a"]]}})",
           R"({"model": {"merges": ["#version: 0.2", "a b", "ab c", "Ġ a", "a a"], "type": null}})",
           R"({"model": {"continuing_subword_prefix": "", "dropout": 0, "unk_token": "absent", "type": "bpe"}})",
           R"({"truncation": {"max_length": 2}, "other": {"vocab": {"a": "b"}, "merges": [1]}})",
       }) {
    EXPECT_EQ(encode(small_tokenizer(patch)), expected) << patch;
  }
  EXPECT_EQ(encode(load_text("\xEF\xBB\xBF" + small_document().dump(2, ' ', true) + "\r\n")), expected);
}

TEST(TokenizerFile, FindsEos) {
  const ScratchFolder folder;
  folder.write("tokenizer.json", small_document().dump());
  EXPECT_EQ(Tokenizer::load(folder.path()).eos(), std::nullopt);
  folder.write("tokenizer_config.json", R"({"eos_token": null})");
  folder.write("special_tokens_map.json", R"({"eos_token": {"content": "<s>"}})");
  EXPECT_EQ(Tokenizer::load(folder.path()).eos(), kStart);
  folder.write("tokenizer_config.json", R"({"eos_token": "</s>"})");
  EXPECT_EQ(Tokenizer::load(folder.path()).eos(), kStart);
  folder.write("tokenizer_config.json", R"({"eos_token": "</s>", "added_tokens_decoder": {}})");
  EXPECT_EQ(Tokenizer::load(folder.path()).eos(), kEnd);
}

TEST(TokenizerFile, RefusesByName) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"model": null})", "model is missing"},
      {R"({"model": {"type": "Unigram", "vocab": [["a", -1.5]]}})", "model.type 'Unigram' is not supported"},
      {R"({"model": {"byte_fallback": true}})", "model.byte_fallback is not supported unless the normalizer"},
      {R"({"model": {"dropout": 0.1}})", "model.dropout is not supported"},
      {R"({"model": {"end_of_word_suffix": "</w>"}})", "model.end_of_word_suffix is not supported"},
      {R"({"model": {"vocab": {"xy": -1}}})", "model.vocab must give \"xy\" an id"},
      {R"({"model": {"vocab": {"xy": 4000000000}}})", "model.vocab must give \"xy\" an id"},
      {R"({"model": {"vocab": {"xy": 7}}})", "model.vocab has the id 7 twice"},
      {R"({"model": {"vocab": {"z": null}, "unk_token": "absent"}})", "model.unk_token is not in the vocabulary"},
      {R"({"model": {"merges": ["a b", "a b c"]}})", "model.merges[1] must be two tokens"},
      {R"({"model": {"merges": [["a"]]}})", "model.merges[0] must be two tokens"},
      {R"({"model": {"merges": [["a", ["b"]]]}})", "model.merges[0] must be two tokens"},
      {R"({"model": {"merges": ["x y"]}})", "needs 'xy', which is not in the vocabulary"},
      {R"({"normalizer": {"type": "Lowercase"}})", "normalizer.type 'Lowercase' is not supported"},
      {R"({"pre_tokenizer": {"type": "Metaspace"}})", "pre_tokenizer.type 'Metaspace' is not supported"},
      {R"({"pre_tokenizer": null})", "pre_tokenizer has no ByteLevel step"},
      {R"({"decoder": {"type": "WordPiece"}})", "decoder.type 'WordPiece' is not supported"},
      {R"({"post_processor": {"type": "RobertaProcessing"}})", "'RobertaProcessing' is not supported"},
      {R"({"post_processor": {"special_tokens": {"<s>": {"ids": [999]}}}})", "ids[0] is not in the vocabulary"},
  };
  for (const auto& refusal : cases) EXPECT_ERROR(small_tokenizer(refusal.first), refusal.second);
}

TEST(TokenizerFile, RefusesPatternsThatPcre2WouldMisread) {
  EXPECT_ERROR(splitting_at(R"([\p{L}&&[^\p{Han}]])"), "pattern.Regex cannot be used: '&&' is not supported");
  EXPECT_ERROR(splitting_at(R"(\p{N}{1,3}+)"), "'}+' is not supported");
  EXPECT_ERROR(splitting_at(R"(\h)"), R"('\h' is not supported)");
  EXPECT_ERROR(splitting_at("(?m:.)"), "'(?m:' is not supported");
  EXPECT_ERROR(splitting_at("(a"), "missing closing parenthesis");
}

TEST(TokenizerFile, NamesABrokenFile) {
  EXPECT_ERROR(Tokenizer::load(ScratchFolder().path()), "tokenizer.json");
  EXPECT_ERROR(load_text(std::string(100000, '[')), "levels deep");
  EXPECT_ERROR(load_text("[]"), "must be an object");
  const std::string whole = small_document().dump();
  for (size_t size = 0; size < whole.size(); size += 97) {
    EXPECT_ERROR(load_text(whole.substr(0, size)), "tokenizer.json is not valid JSON");
  }
}

}  // namespace
}  // namespace nybble::test
