#include <gmock/gmock.h>

#include <map>
#include <random>

#include "base/stopwatch.h"
#include "text/reply/reply_splitter.h"
#include "tokenizer/small_tokenizer.h"

namespace nybble {
namespace {

using Strings = std::vector<std::string>;
using Ids = std::vector<int32_t>;
using enum ReplySplitter::Ending;
using enum ToolSyntax;

const std::string kMarker = "]<]minimax[>[";
const std::string kSection = "<|tool_calls_section_begin|>";
const std::string kSectionEnd = "<|tool_calls_section_end|>";

const std::map<ToolSyntax, Strings> kTags = {
    {kNone, {}},
    {kHarmony, {"<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<|call|>", "<|return|>"}},
    {kHermes, {"<tool_call>", "</tool_call>"}},
    {kQwen3Coder, {"<tool_call>", "</tool_call>"}},
    {kKimi, {kSection, kSectionEnd, "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"}},
    {kGemma, {"<|tool_call>", "<tool_call|>", "<|\"|>", "<|channel>", "<channel|>"}},
    {kLlamaJson, {"<|python_tag|>"}},
    {kMiniMax, {kMarker, "<tool_call>", "</tool_call>"}},
    {kMiniMaxM2, {"<minimax:tool_call>", "</minimax:tool_call>"}},
    {kGlm47, {"<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"}},
    {kMistral, {"[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"}},
    {kGranite, {"<|tool_call|>", "Here is my thought process:", "</response>"}},
    {kPhi, {"<|tool_call|>", "<|/tool_call|>"}},
    {kNemotron, {"<TOOLCALL>", "</TOOLCALL>"}},
    {kPythonic, {"<|python_start|>", "<|python_end|>"}},
    {kDeepSeekV31,
     {"<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>",
      "<｜tool▁call▁end｜>"}},
    {kDeepSeekV4, {"｜DSML｜"}},
    {kMuse, {"<|start|>", "<|message|>", "<|eom|>", "<|eot|>"}}};

constexpr std::string_view kTools = R"([7, {"function": {"name": "g", "parameters": []}},
  {"type": "function", "function": {"name": "f", "parameters": {
    "$defs": {"Point": {"type": "object", "properties": {"item": {"type": "string"}, "x": {"type": "number"}}},
              "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"$ref": "#/nowhere"}, {"type": 3}]}},
    "properties": {"text": {"type": "string"}, "n": {"type": "integer"}, "flag": {"type": "boolean"},
                   "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "level": {"enum": ["1", "2"]},
                   "points": {"type": "array", "items": {"$ref": "#/$defs/Point"}},
                   "loop": {"$ref": "#/$defs/Loop"}}}}}])";

ReplyOptions options_for(ToolSyntax syntax) {
  const ReasoningSyntax reasoning = syntax == kGemma     ? ReasoningSyntax::kGemma
                                    : syntax == kHarmony ? ReasoningSyntax::kHarmony
                                    : syntax == kMuse    ? ReasoningSyntax::kMuse
                                                         : ReasoningSyntax::kThinkTags;
  return {.syntax = {reasoning, syntax}, .tools = std::make_shared<const Json>(parse_json(kTools, "the tools"))};
}

Tokenizer tagged_vocabulary(ToolSyntax syntax) {
  Strings tags = kTags.at(syntax);
  tags.insert(tags.end(), {"<think>", "</think>", "<s>"});
  return test::with_tokens(tags);
}

Ids byte_ids(std::string_view text) {
  Ids ids;
  for (const unsigned char byte : text) ids.push_back(byte);
  return ids;
}

// The deltas joined, with each call as "ID NAME ARGUMENTS" or "NAME ARGUMENTS".
struct Reply {
  std::string answer;
  Strings calls;
  std::string reasoning;

  bool operator==(const Reply&) const = default;

  void add(const ReplyText& text) {
    for (const std::string& part : {text.reasoning, text.answer}) require_utf8(part, "a delta");
    reasoning += text.reasoning;
    answer += text.answer;
    for (const ToolCallDelta& delta : text.calls) {
      for (const std::string& part : {delta.id, delta.name, delta.arguments}) require_utf8(part, "a delta");
      if (!delta.name.empty()) calls.push_back((delta.id.empty() ? "" : delta.id + " ") + delta.name + " ");
      ASSERT_EQ(delta.index + 1, std::ssize(calls));
      calls.back() += delta.arguments;
    }
  }
};

void PrintTo(const Reply& reply, std::ostream* out) {
  *out << testing::PrintToString(std::tie(reply.answer, reply.calls, reply.reasoning));
}

Reply split(const Tokenizer& tokenizer, const ReplyOptions& options, const Ids& ids,
            ReplySplitter::Ending ending = kEndOfTurn) {
  ReplySplitter splitter(tokenizer, options, tokenizer.encode("<|start|>assistant", false));
  Reply reply;
  for (const int32_t id : ids) reply.add(splitter.push(id));
  reply.add(splitter.finish(ending));
  return reply;
}

// With the tags as tokens, byte by byte, and as two tokens that meet at every place.
void check(const ReplyOptions& options, const std::string& text, const Reply& expected) {
  SCOPED_TRACE(text);
  const Tokenizer tagged = tagged_vocabulary(options.syntax.tools);
  EXPECT_EQ(split(tagged, options, tagged.encode(text, false)), expected);
  Strings halves;
  for (size_t cut = 1; cut < text.size(); ++cut) halves.insert(halves.end(), {text.substr(0, cut), text.substr(cut)});
  nlohmann::json document = test::small_document();
  document.merge_patch({{"added_tokens", nlohmann::json::array()}, {"post_processor", nullptr}});
  auto& vocabulary = document["model"]["vocab"];
  // Were a half a whole tag, that tag would go by its id alone.
  const auto is_tag = [&](const std::string& half) { return half.size() > 1 && tagged.find(half); };
  for (const std::string& half : halves) {
    if (!is_tag(half)) vocabulary.emplace(test::spell(half), vocabulary.size());
  }
  const Tokenizer plain = test::load_text(document.dump());
  ASSERT_EQ(split(plain, options, byte_ids(text)), expected);
  for (size_t i = 0; i < halves.size(); i += 2) {
    if (is_tag(halves[i]) || is_tag(halves[i + 1])) continue;
    ASSERT_EQ(split(plain, options, {plain.find(halves[i]).value(), plain.find(halves[i + 1]).value()}), expected)
        << "cut after " << halves[i];
  }
}

void check(ToolSyntax syntax, const std::string& text, const Reply& expected) {
  check(options_for(syntax), text, expected);
}

void check_is_answer(ToolSyntax syntax, const Strings& texts) {
  for (const std::string& text : texts) check(syntax, text, {text});
}

std::string hermes(const std::string& json) { return "<tool_call>\n" + json + "\n</tool_call>"; }

std::string kimi(const std::string& id, const std::string& arguments) {
  return "<|tool_call_begin|>" + id + "<|tool_call_argument_begin|>" + arguments + "<|tool_call_end|>";
}

std::string parameter(const std::string& key, const std::string& value) {
  return "<parameter=" + key + ">\n" + value + "\n</parameter>\n";
}

std::string qwen(const std::string& parameters) { return hermes("<function=f>\n" + parameters + "</function>"); }

// With the marker in the place of each '@'.
std::string minimax(std::string_view text) {
  std::string marked;
  for (const char byte : text) marked += byte == '@' ? kMarker : std::string(1, byte);
  return marked;
}

TEST(ToolCalls, Harmony) {
  for (const std::string header :
       {"<|channel|>commentary to=functions.get-time <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.get-time<|constrain|>json<|message|>",
        " to=functions.get-time<|channel|>commentary json<|message|>",
        " to=functions.get-time<|channel|>commentary to=functions.get-time<|message|>",
        "<|channel|>commentary json to=functions.get-time<|channel|>commentary<|message|>",
        "<|channel|>analysis to=functions.get-time<|message|> ", "<|channel|>commentary to=functions.get-time json"}) {
    check(kHarmony, header + R"({"path":"想}"}])", {"", {R"(get-time {"path":"想}"})"}});
  }
  check(kHarmony,
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>Wait<|end|>"
        "<|start|>assistant to=functions.f<|message|><|call|><|start|>assistant to=functions.g<|message|>ls<|call|>",
        {"Wait", {"f {}", "g ls"}, "Hm"});
  check(kHarmony, "<|channel|>analysis to=python code<|message|>1+1", {"", {}, "1+1"});
  check(kHarmony, "<|channel|>commentary to=browser.search<|message|>{}", {"", {}, "{}"});
}

TEST(ToolCalls, Hermes) {
  const std::string call = hermes(R"({"name": "f", "arguments": {"a": ["</tool_call>\"", "想"]}})");
  const std::string parsed = R"(f {"a": ["</tool_call>\"", "想"]})";
  check(kHermes, "<think>\nHm</think>\n\n" + call + "\n" + call + "\n", {"", {parsed, parsed}, "Hm"});
  check(kHermes, "Wait." + call + " Done <", {"Wait. Done <", {parsed}});
  check(kHermes, "<think>Hm" + call + "</think>No", {"No", {parsed}, "Hm"});
  for (const std::string json :
       {R"({"arguments": {"a":1}, "id": 3, "name": "f"})", R"({"name":"f","arguments":{"a":1}]})",
        R"({"name":"f","arguments":{"a":1}} junk)", R"({"name":"f","parameters":{"a":1})",
        R"([{"name":"\u0066","arguments":"{\"a\":1}"}])"}) {
    check(kHermes, hermes(json), {"", {R"(f {"a":1})"}});
  }
  check(kHermes, hermes(R"({"name":"f"} {"name":"g","arguments":null})"), {"", {"f {}", "g {}"}});
  check(kHermes, R"(<tool_call>{"name":"f"}Done)", {"Done", {"f {}"}});
  check_is_answer(kHermes, {"Use <tool_call> and </tool_call>.", hermes("{oops}"), hermes(R"({"name": 1})"),
                            hermes(R"({"a": 1})"), "<tool_call><tool_call>", R"(<tool_call>{"na)", "<tool_ca", " \n"});
  check_is_answer(kNone, {call});
}

TEST(ToolCalls, Kimi) {
  const std::string calls =
      kSection + "\n" + kimi(" functions.get-time:3 ", R"( {"a":"想"}] )") + "\n" + kimi("g", "") + " " + kSectionEnd;
  const Strings parsed = {R"(functions.get-time:3 get-time {"a":"想"})", "g {}"};
  check(kKimi, "<think>Hm</think>Wait." + calls, {"Wait.", parsed, "Hm"});
  check(kKimi, "<think>Hm" + calls + "Done", {"Done", parsed, "Hm"});
  check(kKimi, kimi("functions.f:0", "{}"), {"", {"functions.f:0 f {}"}});
  check_is_answer(kKimi, {"Paris.", kSection + " no " + kSectionEnd, kSection + kimi("two words", "{}"),
                          kSection + "<|tool_call_begin|>functions.f", kimi(std::string(300, 'x'), "{}")});
}

TEST(ToolCalls, Llama) {
  const std::string call = R"({"name": "f", "parameters": {"a": 1}})";
  const std::string parsed = R"(f {"a": 1})";
  check(kLlamaJson, call, {"", {parsed}});
  check(kLlamaJson, "<|python_tag|>" + call + "; " + call + "]\n", {"", {parsed, parsed}});
  check(kLlamaJson, "Wait.<|python_tag|>[" + call + "]", {"Wait.", {parsed}});
  check(kLlamaJson, R"( {"type": "function", "arguments": {"a": 1}, "name": "f", "id": 1})", {"", {parsed}});
  check_is_answer(kLlamaJson, {R"({"name": "f"})", R"({"name": "f", "age": 3, "parameters": {}})",
                               R"({"name": "Bob", "parameters": {}})", R"({"name": "f", "parameters": 3})",
                               R"( [{"a": 1}, 2])", "Say " + call, "<|python_tag|>print(1)", "{"});
}

TEST(ToolCalls, Qwen3Coder) {
  check(kQwen3Coder, "Wait." + qwen(parameter("text", "\n \"想\" </function>\t\n")) + "\n" + qwen(""),
        {"Wait.", {R"(f {"text": "\n \"想\" </function>\t\n"})", "f {}"}});
  for (const auto& [key, value, json] : std::vector<std::array<std::string, 3>>{{"text", "12", R"("12")"},
                                                                                {"text", "", R"("")"},
                                                                                {"n", " 12", "12"},
                                                                                {"n", "1x", R"("1x")"},
                                                                                {"flag", "True", "true"},
                                                                                {"maybe", "None", "null"},
                                                                                {"maybe", "12", R"("12")"},
                                                                                {"level", "1", R"("1")"},
                                                                                {"points", "[{}]", "[{}]"},
                                                                                {"loop", "1.5", "1.5"},
                                                                                {"other", "007", R"("007")"}}) {
    check(kQwen3Coder, qwen(parameter(key, value)), {"", {fmt::format(R"(f {{"{}": {}}})", key, json)}});
  }
  check(kQwen3Coder, "<function=f>\n<parameter=n>\n1\n<parameter=text>\na\n</function>\n</tool_call>",
        {"", {R"(f {"n": 1, "text": "a"})"}});
  check(kQwen3Coder, "<think>Hm" + qwen(""), {"", {"f {}"}, "Hm"});
  check(kQwen3Coder, "<tool_call><function=f><parameter=text>a", {"", {R"(f {"text": "a"})"}});
  check_is_answer(kQwen3Coder, {hermes("no"), "<function=unknown></function>", hermes("<function=a b>"),
                                parameter("a", "b"), "<tool_call>\n<function=f"});
}

TEST(ToolCalls, MiniMax) {
  check(kMiniMax,
        minimax("Wait.@<tool_call>\n@<invoke name=\"f\">@<text>1 <b>想</b>\n@</text>@<points>@<item>@<item>2@</item>"
                "@<x>2.5@</x>@</item>\n@<item>@</item>@</points>@<invoke>true@</invoke>@</invoke>\n"
                "@<invoke name=\"g\">@</invoke>\n@</tool_call>"),
        {"Wait.", {R"(f {"text": "1 <b>想</b>\n", "points": [{"item": "2", "x": 2.5}, {}], "invoke": true})", "g {}"}});
  check(kMiniMax, minimax("@<tool_call>@<invoke name=\"f\">@<points>@</points>@<text>a@<n>1@</tool_call>Done"),
        {"Done", {R"(f {"points": [], "text": "a", "n": 1})"}});
  check_is_answer(kMiniMax, {minimax("@<tool_call>\nno@</tool_call>"), minimax("a@b@@<c>@<"), hermes("{}")});
}

// With <|"|> in the place of each '@'.
std::string gemma(const std::string& call) {
  std::string text = "<|tool_call>";
  for (const char byte : call) text += byte == '@' ? "<|\"|>" : std::string(1, byte);
  return text + "<tool_call|>";
}

TEST(ToolCalls, Gemma) {
  check(kGemma, "Sure." + gemma("call:f{text:@a,\"}\n<tool_call|>@,n:-3,flag:true}") + "\n" + gemma("call:g{}"),
        {"Sure.", {R"(f {"text": "a,\"}\n<tool_call|>", "n": -3, "flag": true})", "g {}"}});
  check(kGemma, gemma("call:f{points:[{item:7,x:1.5}, {@a:b@: []}], maybe:None,level: 2}"),
        {"", {R"(f {"points": [{"item": "7", "x": 1.5}, {"a:b": []}], "maybe": null, "level": "2"})"}});
  // What models write that were not trained well.
  check(kGemma, gemma(R"(:f("text": "a, \"b", n:,other:two words))") + gemma("call:g") + gemma("call:f{points:[1"),
        {"", {R"(f {"text": "a, \"b", "other": "two words"})", "g {}", R"(f {"points": [1]})"}});
  check_is_answer(kGemma, {gemma("no call"), gemma("call:two words{}"), "a<tool_call|>"});
  const Tokenizer tagged = tagged_vocabulary(kGemma);
  EXPECT_EQ(split(tagged, options_for(kGemma), tagged.encode("<|tool_call>call:f{n:1,flag:tr", false), kCutShort).calls,
            Strings{R"(f {"n": 1, "flag": )"});
}

TEST(ToolCalls, GemmasThoughts) {
  check(kGemma, "<|channel>thought\nHmm.\n<channel|>Yes.", {"Yes.", {}, "Hmm.\n"});
  check(kGemma, "<|channel>thought<channel|>\nYes.<channel|>", {"Yes."});
  check(kGemma, "<|channel>though I doubt it" + gemma("call:g{}"), {"", {"g {}"}, "though I doubt it"});
  check(kGemma, "thought\nis a word.<|channel>thought\nHmm.<channel|>Yes.", {"thought\nis a word.\nYes.", {}, "Hmm."});
  const Tokenizer tagged = tagged_vocabulary(kGemma);
  for (const auto& [prompt, reasoning] : {std::pair{"<|channel>", "x"},
                                          {"<|channel>thought\n", "thought\nx"},
                                          {"<|channel>thought\n<channel|>", ""},
                                          {"<|channel>thought\n<s>", ""}}) {
    ReplySplitter splitter(tagged, options_for(kGemma), tagged.encode(prompt, false));
    Reply reply;
    for (const int32_t id : byte_ids("thought\nx")) reply.add(splitter.push(id));
    EXPECT_EQ(reply.reasoning, reasoning) << prompt;
    EXPECT_EQ(splitter.reasoning_tokens(), std::ssize(reply.reasoning)) << prompt;
  }
}

TEST(ToolCalls, MiniMaxM2) {
  const std::string call =
      "<invoke name=\"f\">\n<parameter name=\"text\">\n1</invoke>\n</parameter>\n"
      "<parameter name='n'>1</parameter>\n</invoke>\n";
  const std::string parsed = R"(f {"text": "\n1</invoke>\n", "n": 1})";
  check(kMiniMaxM2, "Wait.<minimax:tool_call>\n" + call + call + "</minimax:tool_call>", {"Wait.", {parsed, parsed}});
  check_is_answer(kMiniMaxM2, {"<minimax:tool_call>no</minimax:tool_call>", "<invoke name=\"unknown\"></invoke>"});
}

TEST(ToolCalls, DeepSeek) {
  const auto section = [](const std::string& header, const std::string& rest) {
    return "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>" + header + "<｜tool▁sep｜>" + rest +
           "<｜tool▁call▁end｜><｜tool▁calls▁end｜>";
  };
  check(kDeepSeekV31, "Wait." + section("f", R"({"a": "```"})"), {"Wait.", {R"(f {"a": "```"})"}});
  check(kDeepSeekV31, section("function", "f\n```json\n{\"a\": \"```\"}\n```"), {"", {R"(f {"a": "```"})"}});
  check(kDeepSeekV31, section("function", "{}"), {"", {"function {}"}});
  check_is_answer(kDeepSeekV31, {section("two words", "{}")});
  // What a parameter says of its type outweighs the schema.
  check(kDeepSeekV4,
        "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"f\">\n"
        "<｜DSML｜parameter name=\"n\" string=\"true\">1</｜DSML｜parameter>\n"
        "<｜DSML｜parameter name=\"text\" string=\"false\">[1]</｜DSML｜parameter>\n"
        "</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
        {"", {R"(f {"n": "1", "text": [1]})"}});
}

TEST(ToolCalls, Glm) {
  for (const std::string gap : {"", "\n"}) {
    check(kGlm47,
          fmt::format(
              "<think>Hm</think>Wait.<tool_call>f{0}<arg_key>text</arg_key>{0}<arg_value>1</tool_call>\n</arg_value>"
              "{0}<arg_key>n</arg_key>{0}<arg_value>1</arg_value>{0}</tool_call><tool_call>g{0}</tool_call>",
              gap),
          {"Wait.", {R"(f {"text": "1</tool_call>\n", "n": 1})", "g {}"}, "Hm"});
  }
  check(kGlm47, R"(<tool_call>f<arg_key>points</arg_key><arg_value>["\"</arg_value>"]</arg_value></tool_call>)",
        {"", {R"(f {"points": ["\"</arg_value>"]})"}});
  check_is_answer(kGlm47, {"Use <tool_call> and a name </tool_call>.", "<arg_key>a</arg_key>", "<tool_call>f"});
}

TEST(ToolCalls, Mistral) {
  const Strings parsed = {R"(f {"a": ["[ARGS]"]})", "g {}"};
  for (const std::string calls :
       {R"([TOOL_CALLS]f[ARGS]{"a": ["[ARGS]"]}[TOOL_CALLS]g[ARGS]{})",
        R"([TOOL_CALLS]f[CALL_ID]123456789[ARGS] {"a": ["[ARGS]"]}[TOOL_CALLS]g{})",
        R"([TOOL_CALLS] [{"name": "f", "arguments": {"a": ["[ARGS]"]}, "id": "1"}, {"name": "g"}])"}) {
    check(kMistral, "[THINK]Hm[/THINK]Wait." + calls + "Done", {"Wait.Done", parsed, "Hm"});
  }
  check_is_answer(kMistral, {"[TOOL_CALLS] is a tag", "[TOOL_CALLS][1]", "a[ARGS]{}", "[1, 2] ["});
}

TEST(ToolCalls, ListsOfJson) {
  const std::string list = R"([{"name": "f", "arguments": {"a": [1]}}, {"arguments": {}, "name": "g"}])";
  const Reply parsed = {"Wait.Done", {R"(f {"a": [1]})", "g {}"}};
  check(kGranite, "Wait.<|tool_call|>" + list + "Done", parsed);
  check(kGranite, "Wait.<tool_call> " + list + "Done", parsed);
  check(kPhi, "Wait.functools" + list + "Done", parsed);
  check(kPhi, "Wait.<|tool_call|>" + list + "<|/tool_call|>Done", parsed);
  check(kNemotron, "Wait.<TOOLCALL>" + list + "</TOOLCALL>Done", parsed);
  check_is_answer(kPhi, {"import functools", "functools[0]", list});
}

TEST(ToolCalls, Pythonic) {
  check(kPythonic, R"( [f(text='a)\'"\x41\d', n=-1_0, points=[{'x': .5, "item": None}, (True,)]), g( )]Done)",
        {"Done", {R"(f {"text": "a)'\"A\\d", "n": -10, "points": [{"x": 0.5, "item": null}, [true]]})", "g {}"}});
  check(kPythonic, "<|python_start|>[f(text=\"\"\"a'\n)\"\"\", maybe='',)]<|python_end|>",
        {"", {R"x(f {"text": "a'\n)", "maybe": ""})x"}});
  check_is_answer(kPythonic,
                  {"[1, 2]", "[unknown(a=1)]", "[f(1)]", "[f(n=x)]", "[f(n=1+1)]", "Say [g()]", "[f(n=1", "[]"});
}

TEST(ToolCalls, MusesMessages) {
  const std::string call =
      "<atem:function_calls>\n<atem:invoke name=\"f\">\n<atem:parameter name=\"n\">1</atem:parameter>\n"
      "</atem:invoke>\n</atem:function_calls>";
  const std::string thought = " to=self<|message|>Go to=bed<|eom|><|start|>assistant";
  check(kMuse, thought + " to=user<|message|>Yes.", {"Yes.", {}, "Go to=bed"});
  check(kMuse, thought + " to=f<|message|>" + call + "<|eom|><|start|>assistant to=f<|message|>" + call,
        {"", {R"(f {"n": 1})", R"(f {"n": 1})"}, "Go to=bed"});
  check(kMuse, "No header.", {"No header."});
}

TEST(ToolCalls, GranitesThoughts) {
  ReplyOptions options = options_for(kGranite);
  options.syntax.reasoning = ReasoningSyntax::kGranite;
  check(options, "Here is my thought process:\nHm. Here is my response:\nYes.", {"Yes.", {}, "Hm. "});
  check(options, "<think>Here is my response:</think><response>Yes.</response>", {"Yes.", {}, "Here is my response:"});
  check(options, "No. Here is my thought process: x", {"No. Here is my thought process: x"});
}

TEST(ToolCalls, Forced) {
  const std::string call = R"({ "name" : "any", "arguments" : {"a": "]}"} })";
  const std::string parsed = R"(any {"a": "]}"})";
  for (const auto& [syntax, tags] : kTags) {
    ReplyOptions options = options_for(syntax);
    options.forced_calls = true;
    const std::string thought =
        syntax == kHarmony ? "<|channel|>analysis<|message|>{<|end|><|start|>assistant<|channel|>final<|message|>"
        : syntax == kMuse  ? " to=self<|message|>{<|eom|><|start|>assistant to=user<|message|>"
        : syntax == kGemma ? "<|channel>thought\n{<channel|>"
                           : "<think>{</think>\n";
    check(options, thought + call, {"", {parsed}, "{"});
    check(options, fmt::format("{0} [ {1},\n{1} ] ", thought, call), {"", {parsed, parsed}, "{"});
  }
}

TEST(ToolCalls, StopStringsCutOnlyTheAnswer) {
  ReplyOptions options = options_for(kHermes);
  options.stop_strings = {"end", "<"};
  const std::string call = hermes(R"({"name":"f","arguments":{"end":1}})");
  const std::string text = "<think>end</think>" + call + "The end." + call;
  check(options, text, {"The ", {R"(f {"end":1})"}, "end"});
  options.include_stop_string = true;
  check(options, text, {"The end", {R"(f {"end":1})"}, "end"});

  const Tokenizer tokenizer = tagged_vocabulary(kHermes);
  ReplySplitter splitter(tokenizer, options, {});
  for (const int32_t id : tokenizer.encode(text, false)) splitter.push(id);
  EXPECT_EQ(splitter.stop_string(), "end");
  EXPECT_EQ(splitter.reasoning_tokens(), 3);
}

TEST(ToolCalls, SpecialTokensThatAreNoMarkup) {
  const Tokenizer tokenizer = tagged_vocabulary(kHermes);
  const Ids ids = tokenizer.encode("<think>a<s></think>b<s>" + hermes(R"({"name":"f"})"), false);
  ReplyOptions options = options_for(kHermes);
  EXPECT_EQ(split(tokenizer, options, ids), (Reply{"b", {"f {}"}, "a"}));
  options.skip_special_tokens = false;
  EXPECT_EQ(split(tokenizer, options, ids), (Reply{"b<s>", {"f {}"}, "a<s>"}));
}

TEST(ToolCalls, APlainAnswerSurvivesAnyParser) {
  const Tokenizer tokenizer = test::with_tokens({});
  for (const auto& [syntax, tags] : kTags) {
    const bool has_think_tags = syntax != kHarmony && syntax != kGemma && syntax != kMuse;
    for (const auto& [prompt, reasons] : {std::pair{"What is <think>?", false}, {"Go.<think>\n", has_think_tags}}) {
      ReplySplitter splitter(tokenizer, options_for(syntax), byte_ids(prompt));
      Reply reply;
      for (const int32_t id : byte_ids(" 1 <")) reply.add(splitter.push(id));
      reply.add(splitter.finish(kCutShort));
      EXPECT_EQ(reasons ? reply.reasoning : reply.answer, " 1 <");
    }
  }
}

TEST(ToolCalls, LongArgumentsStreamInLinearTime) {
  const std::string value(200'000, 'x');
  const std::string json = R"({"text": ")";
  const Tokenizer tokenizer = test::with_tokens({});
  for (const auto& [syntax, start] :
       std::map<ToolSyntax, std::string>{{kHarmony, " to=functions.f<|message|>" + json},
                                         {kHermes, R"(<tool_call>{"name": "f", "arguments": )" + json},
                                         {kQwen3Coder, "<tool_call><function=f><parameter=text>"},
                                         {kKimi, "<|tool_call_begin|>f<|tool_call_argument_begin|>" + json},
                                         {kLlamaJson, R"({"name": "f", "parameters": )" + json},
                                         {kMiniMax, minimax("@<invoke name=\"f\">@<text>")}}) {
    const Stopwatch stopwatch;
    ReplySplitter splitter(tokenizer, options_for(syntax), byte_ids("<|start|>assistant"));
    Reply reply;
    for (const int32_t id : byte_ids(start + value)) reply.add(splitter.push(id));
    EXPECT_TRUE(reply.calls == Strings{fmt::format("f {}{}", json, value)}) << start;
    EXPECT_TRUE(splitter.finish(kCutShort).calls.empty());
    EXPECT_LT(stopwatch.seconds(), 20);
  }
}

// Pieces of every syntax in any order give valid deltas, and the same reply whether they come whole or byte by byte.
TEST(ToolCalls, TokenSoup) {
  const Strings words = {R"({"name":"f",)",
                         R"("arguments":)",
                         R"({"name":"f","parameters":{)",
                         R"("name":)",
                         "<function=f>",
                         "</function>",
                         "<parameter=text>",
                         "<parameter=n>",
                         "</parameter>",
                         minimax("@<invoke name=\"f\">"),
                         minimax("@<item>"),
                         minimax("@</item>"),
                         minimax("@<text>"),
                         minimax("@</invoke>"),
                         " to=functions.f",
                         "analysis",
                         "final",
                         "functions.f:0",
                         "<|tool_call>call:f{",
                         "想",
                         "<|tool_call_begin|>f<|tool_call_argument_begin|>",
                         "x<think>",
                         "<invoke name=\"f\">",
                         "<parameter name=\"n\">",
                         "<｜DSML｜invoke name=\"f\">",
                         "<｜DSML｜parameter name=\"n\" string=\"false\">",
                         "<atem:invoke name=\"f\">",
                         "<tool_call>f<arg_key>",
                         "[TOOL_CALLS]f",
                         "<｜tool▁call▁begin｜>function<｜tool▁sep｜>f",
                         "functools[",
                         "[f(n=",
                         "'x')",
                         " to=self",
                         "\n<think>",
                         "</think>\n",
                         std::string(200, 'y')};
  std::mt19937 random(1);
  for (const auto& [syntax, tags] : kTags) {
    Strings pieces = words;
    for (const std::string& tag : tags) pieces.push_back(tag + " ");
    const Tokenizer plain = test::with_tokens({}, pieces);
    const Tokenizer tagged = tagged_vocabulary(syntax);
    for (const char byte : std::string_view("{}[]\",:\\<> \n1\xE6\x83\xFF\0", 17)) pieces.emplace_back(1, byte);
    ReplyOptions options = options_for(syntax);
    for (int round = 0; round < 1000; ++round) {
      options.forced_calls = round % 7 == 0;
      options.stop_strings = round % 5 == 0 ? Strings{"\n1", "]<"} : Strings{};
      const ReplySplitter::Ending ending = round % 3 == 0 ? kCutShort : kEndOfTurn;
      std::string text;
      Ids whole;
      Ids any;
      for (size_t count = random() % 30; count > 0; --count) {
        const std::string& piece = pieces[random() % pieces.size()];
        text += piece;
        whole.push_back(plain.find(piece).value());
        any.push_back(random() % 2 == 0 ? tagged.size() + 2 - random() % 14 : static_cast<int>(random() % 260) - 2);
      }
      const Reply reply = split(plain, options, whole, ending);
      ASSERT_EQ(reply, split(plain, options, byte_ids(text), ending)) << text;
      split(tagged, options, any, ending);
      const bool writes_json =
          std::ranges::count(
              std::array{kQwen3Coder, kMiniMax, kGemma, kMiniMaxM2, kGlm47, kPythonic, kDeepSeekV4, kMuse}, syntax) > 0;
      if (!writes_json || options.forced_calls || ending == kCutShort) continue;
      for (const std::string& call : reply.calls) ASSERT_TRUE(Json::accept(call.substr(call.find(' ')))) << text;
    }
  }
}

}  // namespace
}  // namespace nybble
