#include "text/reply/reply_splitter.h"

#include <gmock/gmock.h>

#include "text/reply/end_tokens.h"
#include "tokenizer/small_tokenizer.h"

namespace nybble {
namespace {

using test::with_tokens;
using Strings = std::vector<std::string>;
using enum ReplySplitter::Ending;

const Strings kHarmonyTags = {"<|start|>",     "<|channel|>", "<|message|>", "<|end|>",
                              "<|constrain|>", "<|return|>",  "<|call|>"};

struct Script {
  std::string prompt;
  std::string reply;
  std::string reasoning;
  std::string answer;
  Strings stop = {};
};

ReplyText split(const Tokenizer& tokenizer, const Script& script, std::span<const int32_t> ids,
                ReplySplitter::Ending ending) {
  ReplySplitter splitter(tokenizer, script.stop, tokenizer.encode(script.prompt, false));
  ReplyText whole;
  const auto add = [&](const ReplyText& text) {
    require_utf8(text.reasoning, "the reasoning");
    require_utf8(text.answer, "the answer");
    whole.reasoning += text.reasoning;
    whole.answer += text.answer;
  };
  for (const int32_t id : ids) add(splitter.push(id));
  add(splitter.finish(ending));
  return whole;
}

std::string without_cut_character(std::string text) {
  if (text.ends_with("\uFFFD")) text.resize(text.size() - 3);
  return text;
}

// A reply that is cut after any token shows the start of each part, and so nothing of a header.
void check(const Tokenizer& tokenizer, const Script& script) {
  SCOPED_TRACE(script.reply);
  const std::vector<int32_t> ids = tokenizer.encode(script.reply, false);
  const ReplyText whole = split(tokenizer, script, ids, kEndOfTurn);
  EXPECT_EQ(whole.reasoning, script.reasoning);
  EXPECT_EQ(whole.answer, script.answer);
  if (!script.stop.empty()) return;
  for (size_t count = 0; count <= ids.size(); ++count) {
    const ReplyText start = split(tokenizer, script, std::span(ids).first(count), kCutShort);
    EXPECT_THAT(script.reasoning, testing::StartsWith(without_cut_character(start.reasoning)));
    EXPECT_THAT(script.answer, testing::StartsWith(without_cut_character(start.answer)));
  }
}

void check_harmony(const Script& script) {
  Script full = script;
  full.prompt = "<|start|>user<|message|>Hi<|end|><|start|>assistant" + script.prompt;
  check(with_tokens(kHarmonyTags), full);
  check(with_tokens(kHarmonyTags, {"analysis", "final", "comment", "ary to", "=functions"}), full);
}

TEST(ReplySplitter, HarmonyChannels) {
  const std::string thought = "<|channel|>analysis<|message|>想 so<|end|><|start|>assistant";
  check_harmony({"", thought + "<|channel|>final<|message|> Yes 😀\n", "想 so", " Yes 😀\n"});
  check_harmony({"", thought + thought, "想 so\n想 so", ""});
  check_harmony({"", "<|channel|>commentary<|message|>Wait<|end|><|start|>assistant<|channel|>final<|message|>analysis",
                 "", "Wait\nanalysis"});
  check_harmony({"", "<|channel|>final <|constrain|>json<|message|>{}", "", "{}"});
  check_harmony({"<|channel|>analysis<|message|>Well", ", no", ", no", ""});
  check_harmony({"<|channel|>final<|message|>", "Yes", "", "Yes"});
}

TEST(ReplySplitter, HarmonyCallsAreNoAnswer) {
  for (const std::string header :
       {"<|channel|>commentary to=functions.final <|constrain|>json",
        "<|channel|>commentary to=functions.f<|constrain|>json", " to=functions.f<|channel|>commentary json",
        "<|channel|>analysis to=python code", "<|channel|>commentary json to=functions.f",
        "<|channel|>commentary to=functions.f<|channel|>commentary"}) {
    check_harmony({"", header + "<|message|>{}", "{}", ""});
  }
}

TEST(ReplySplitter, MalformedHarmony) {
  for (const std::string between :
       {"<|end|><|channel|>final", "<|start|>assistant<|channel|>final", "<|channel|>final",
        "<|end|><|start|>assistant", "<|end|><|end|><|start|><|start|>assistant<|channel|> final?",
        "<|end|>\n<|start|>bot<|channel|>final", "<|end|><|start|>assistant<|channel|>analysis<|channel|>final",
        "<|end|><|start|>assistant<|channel|>other"}) {
    check_harmony({"", "<|channel|>analysis<|message|>Hm" + between + "<|message|>Yes", "Hm", "Yes"});
  }
  check_harmony({"", "?<|channel|>analysis<|message|>Hm<|message|>m", "Hmm", ""});
  check_harmony({"", "<|channel|>analysis Hm<|end|><|start|>assistant<|channel|>final Yes", "Hm", "Yes"});
  check_harmony({"", "Yes", "", "Yes"});
}

TEST(ReplySplitter, ABodyWithNoHeaderStillStreams) {
  const Tokenizer tokenizer = with_tokens(kHarmonyTags);
  const std::string text(1000, 'x');
  EXPECT_EQ(split(tokenizer, {"<|start|>assistant"}, tokenizer.encode(text, false), kCutShort).answer, text);
}

TEST(ReplySplitter, ThinkTags) {
  const Strings tags = {"<think>", "</think>", "<mm:think>", "</mm:think>"};
  for (const Tokenizer& tokenizer :
       {with_tokens({"<s>"}, tags), with_tokens({"<s>"}, {tags[0], tags[1], tags[2], tags[3], "\n\nY"})}) {
    for (const auto& [open, close] : {std::pair{tags[0], tags[1]}, {tags[2], tags[3]}}) {
      check(tokenizer, {"<s>ai\n", fmt::format("\n{}\n想\n{}\n\nYes 😀", open, close), "想\n", "Yes 😀"});
      check(tokenizer, {"<s>ai" + open + "\n", "Hm" + close + "Yes", "Hm", "Yes"});
      check(tokenizer, {fmt::format("<s>ai{}{}", open, close), "Yes", "", "Yes"});
      check(tokenizer, {"<s>ai", close + "\n  Yes", "", "  Yes"});
      check(tokenizer, {"<s>ai", open + "No end", "No end", ""});
      check(tokenizer, {"<s>user" + open + "<s>ai", " Yes", "", " Yes"});
      const std::string about_tags = fmt::format("Write {}x{}.", open, close);
      check(tokenizer, {"<s>ai", about_tags, "", about_tags});
    }
  }
  check(with_tokens({"<think>", "</think>", "<s>"}), {"<think>", "H<s>m</think>Yes", "Hm", "Yes"});
}

TEST(ReplySplitter, StopStringsCutOnlyTheAnswer) {
  check(with_tokens({}, {"<think>", "</think>"}), {"<think>", "a.\nb</think>\n\nc.\nd", "a.\nb", "c.", {"\n"}});
  check_harmony(
      {"",
       "<|channel|>analysis<|message|>a final b<|channel|>final<|message|>c final d<|channel|>analysis<|message|>e",
       "a final b",
       "c ",
       {"final"}});
  check_harmony({"", "<|channel|>final<|message|>fin", "", "fin", {"final"}});
}

TEST(ReplySplitter, TextThatSpellsATagIsText) {
  const Tokenizer tokenizer = with_tokens({}, {"<think>", "</think>"});
  const std::string_view text = "a</think>b";
  EXPECT_EQ(split(tokenizer, {"<think>"}, std::vector<int32_t>(text.begin(), text.end()), kEndOfTurn).reasoning, text);
  check(with_tokens({"<s>"}), {"<s>", "\n<think>a</think>b", "", "\n<think>a</think>b"});
}

TEST(EndTokens, FollowTheFamily) {
  const auto ends = [](const Strings& vocabulary, const Strings& declared) {
    const Tokenizer tokenizer = with_tokens(vocabulary);
    std::vector<int32_t> ids;
    for (const std::string& token : declared) ids.push_back(tokenizer.find(token).value());
    Strings names;
    for (const int32_t id : end_tokens(tokenizer, ids)) names.emplace_back(tokenizer.token_bytes(id));
    return names;
  };
  EXPECT_EQ(ends(kHarmonyTags, {"<|end|>"}), (Strings{"<|return|>", "<|call|>"}));
  EXPECT_EQ(ends({"[EOS]", "<|im_middle|>", "<|im_end|>"}, {"[EOS]"}), (Strings{"[EOS]", "<|im_end|>"}));
  EXPECT_EQ(ends({"]~b]", "[e~["}, {}), Strings{"[e~["});
  EXPECT_EQ(ends({"<|im_start|>", "<|im_end|>", "<|end|>"}, {"<|end|>"}), Strings{"<|end|>"});
}

}  // namespace
}  // namespace nybble
