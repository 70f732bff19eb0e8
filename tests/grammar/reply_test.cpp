#include "grammar/scripted_reply.h"
#include "support/expect_error.h"

namespace nybble::test {
namespace {

using enum ConstraintSpec::Kind;

constexpr std::string_view kTools = R"([
  {"function": {"name": "set", "strict": true, "parameters": {"properties": {"n": {"type": "integer"}}, "required": ["n"]}}},
  {"function": {"name": "stop"}}])";

ConstraintSpec spec_of(ConstraintSpec::Kind kind, ReplySyntax syntax = {}) {
  return {.kind = kind, .choices = {"no", "not"}, .tools = json_of(kTools), .syntax = syntax, .end_tokens = {kEnd}};
}

TEST(Reply, Choices) {
  check(spec_of(kChoice), {"no", "not", "n^</s>", "not^e", "^\n"});
  EXPECT_ERROR(compile({.kind = kChoice, .end_tokens = {kEnd}}), "at least one choice");
}

TEST(Reply, EndsWhereOnlyAnEndTokenCouldGoOn) {
  ConstraintSpec spec = spec_of(kChoice);
  spec.end_tokens.push_back('o');
  check(spec, {"n"});
}

TEST(Reply, RequiredCalls) {
  const std::string set = R"({"name": "set", "arguments": {"n": 1}})";
  const std::string stop = R"({"name":"stop","arguments":{}})";
  ConstraintSpec spec = spec_of(kCalls);
  check(spec, {set, stop, "^[", R"({"^a)", R"({"name":"set","arguments":{^})", R"({"name":"stop","arguments":{^")"});
  spec.several_calls = true;
  check(spec, {"[" + set + ", " + stop + "]", "[^]", "^{"});
  spec.tools = json_of(R"([{"function": {"name": "f", "parameters": {"contains": {}}}}])");
  EXPECT_ERROR(compile(spec), "tools[0].function.parameters.contains is not supported");
}

TEST(Reply, ThinkTags) {
  const ConstraintSpec spec = spec_of(kJsonObject, {ReasoningSyntax::kThinkTags});
  check(spec,
        {"{}", "<think>x</think>\n\n{}", "<mm:think></think></mm:think>{}", "</mm:think>{}", "^x", "^[", "{^<think>"});
  check(spec, {"x</think>{}", "{}^</s>", "</think>\n\n^\n", "</think>^<think>"}, "<s><think>\n");
  check(spec, {"{}", "^<think>"}, "<s><think></think>");
  check(spec, {"^x"}, "<think><s>");
  check(spec_of(kJsonObject), {"{}", "^<think>"});
}

TEST(Reply, ThoughtChannel) {
  const ConstraintSpec spec = spec_of(kJsonObject, {ReasoningSyntax::kGemma});
  check(spec, {"{}", "<|channel>thought\nx\n<channel|>{}", "^x", "<|channel>^x", "<|channel>thought\n^</s>",
               "<|channel>thought\n<channel|>^x", "{^<|channel>"});
  check(spec, {"{}", "^<|channel>"}, "<s><|channel>thought\n<channel|>");
  check(spec, {"x<channel|>{}", "{}^</s>"}, "<s><|channel>thought\n");
  check(spec, {"^x"}, "<|channel>thought\n<s>");
}

TEST(Reply, BudgetOfTheThoughtChannel) {
  const Tokenizer& tokenizer = marked_tokenizer();
  // A model that would write these tokens, where it may.
  const auto reply = [&](std::string_view prompt, int budget, std::string_view wanted) {
    const auto constraint =
        ConstraintCompiler(tokenizer, kLogits)
            .limit_thinking({ReasoningSyntax::kGemma}, tokenizer.encode(prompt, false), budget, nullptr);
    std::string text;
    for (int32_t token : tokenizer.encode(wanted, false)) {
      std::vector<uint32_t> mask(kLogits / 32);
      if (constraint->fill_mask(mask)) {
        for (token = 0; ((mask[token / 32] >> (token % 32)) & 1) == 0;) ++token;
      }
      constraint->accept(token);
      text += tokenizer.token_bytes(token);
    }
    return text;
  };
  EXPECT_EQ(reply("<s>", 2, "<|channel>thought\n12345"), "<|channel>thought\n12<channel|>45");
  EXPECT_EQ(reply("<|channel>thought\n", 1, "123"), "1<channel|>3");
  EXPECT_EQ(reply("<channel|>", 0, "x<|channel>........12"), "x<|channel>thought\n<channel|>2");
}

TEST(Reply, Harmony) {
  const ConstraintSpec spec = spec_of(kJsonObject, {ReasoningSyntax::kHarmony});
  const std::string analysis = "<|channel|>analysis<|message|>x";
  const std::string answer = "<|channel|>final<|message|>{}";
  check(spec,
        {answer, analysis + "<|end|><|start|>assistant" + answer, "^{", "<|channel|>^c", analysis + "^</s>",
         analysis + "^<|call|>", analysis + "<|end|><|start|>assistant<|channel|>^a", answer + "^<|end|>"},
        "<|start|>user<|message|>x<|end|><|start|>assistant");
  check(spec, {"{}"}, "<|start|>assistant<|channel|>final<|message|>");
  check(spec, {"y<|end|><|start|>assistant" + answer}, "<|start|>assistant" + analysis);
}

TEST(Reply, HarmonyCallsOrAnswers) {
  const std::string analysis = "<|channel|>analysis<|message|>x<|end|><|start|>assistant";
  const std::string set = "<|channel|>commentary to=functions.set <|constrain|>json<|message|>";
  const ConstraintSpec spec = spec_of(kChoice, {ReasoningSyntax::kHarmony, ToolSyntax::kHarmony});
  check(spec,
        {set + R"({"n":1})", analysis + set + "{^}", analysis + "<|channel|>final<|message|>no",
         R"( to=functions.stop<|channel|>commentary json<|message|>{"any":1})", "<|channel|>commentary to=functions.^x",
         "<|channel|>final<|message|>^{", analysis + "<|channel|>^a", "<|channel|>commentary to=functions.set^<"},
        "<|start|>assistant");
  check(spec, {"y<|end|><|start|>assistant" + set + R"({"n":1})"}, "<|start|>assistant<|channel|>analysis<|message|>x");
  check(spec, {"no", "^<|channel|>"}, "<|start|>assistant<|channel|>final<|message|>");
}

TEST(Reply, ACallEndsTheReasoningBeforeABoundAnswer) {
  check(spec_of(kChoice, {ReasoningSyntax::kThinkTags, ToolSyntax::kHermes}),
        {R"(x<tool_call>{"name":"set","arguments":{"n":1}}</tool_call>)", "x<tool_call>^n", "x</think>\nnot",
         R"(</think><tool_call>{"name":"stop","arguments":{}}</tool_call>^n)", "</think>no^<tool_call>"},
        "<think>");
  check(spec_of(kCalls, {.reasoning = ReasoningSyntax::kThinkTags, .forced = ToolSyntax::kGlm47}),
        {"x<tool_call>stop</tool_call>", "x<tool_call>^x"}, "<think>");
}

TEST(Reply, ARegexAfterReasoning) {
  ConstraintSpec spec = spec_of(kRegex, {ReasoningSyntax::kThinkTags});
  spec.text = "x+y?";
  check(spec, {"xx", "<think>y</think>\n\nxy", "^\n", "^</s>", "xy^y", "x^<think>"});
}

TEST(Reply, IsFreeWithoutAStrictTool) {
  ConstraintSpec spec = spec_of(kFree, {.tools = ToolSyntax::kHermes});
  spec.tools = json_of(R"([{"function": {"name": "f", "parameters": {"contains": {}}}}])");
  EXPECT_EQ(compile(spec), nullptr);
}

TEST(Reply, ASetInGemmasSyntax) {
  ConstraintSpec spec = spec_of(kCalls, {.forced = ToolSyntax::kGemma});
  spec.tools = json_of(R"([{"function": {"name": "f", "parameters": {"properties": {
      "s": {"items": {"type": "string"}, "uniqueItems": true}}}}}])");
  const std::string start = R"(<|tool_call>call:f{s:[<|"|>x<|"|>,<|"|>)";
  check(spec, {start + R"(y<|"|>]}<tool_call|>)", start + R"(x<|"|^>)"});
}

TEST(Reply, StrictCalls) {
  check(spec_of(kFree, {ReasoningSyntax::kThinkTags, ToolSyntax::kHermes}),
        {"x<tool_call>\n{\"name\": \"set\", \"arguments\": {\"n\": 1}}\n</tool_call>y<tool_call>^z",
         R"(<tool_call>{"name":"stop","arguments":{"any":1}}</tool_call>)",
         R"(<tool_call>{"name":"set","arguments":{^})", "<think>x<tool_call>^x"});
  check(spec_of(kFree, {ReasoningSyntax::kThinkTags, ToolSyntax::kQwen3Coder}),
        {"<think><function=x</think><function=^x", "<think><tool_call>\n<function=set>\n<parameter=n>\n^x",
         "<function=stop>\n<parameter=any>\nthing\n</parameter>\n</function>x<function=set>\n<^/"});
  check(spec_of(kFree, {.tools = ToolSyntax::kLlamaJson}),
        {R"({"name": "Bob", "n": "x"})", R"(Say {"name": "set", "parameters": {}})", R"( {"name": "set"^})",
         R"({"type": "function", "name": "set", "arguments": {"n": ^")", R"({"parameters": {}, "name": "s^e)",
         R"([{"name":"stop","parameters":{}}; {"name":"set","parameters":{^})"});
  check(spec_of(kFree, {.tools = ToolSyntax::kPythonic}),
        {"[1, 2]", "Say [set()]", " [ set(^)", "[stop(a=None), set(n=1)]", "[stop(), set(n=^T"});
  check(spec_of(kFree, {.tools = ToolSyntax::kKimi}),
        {R"(<|tool_call_begin|>functions.set:0<|tool_call_argument_begin|>{"n":1}<|tool_call_end|>)",
         "<|tool_call_begin|> functions.set:1 <|tool_call_argument_begin|>{^}",
         "<|tool_call_begin|>functions.stop:0<|tool_call_argument_begin|>x"});
  check(spec_of(kFree, {ReasoningSyntax::kHarmony, ToolSyntax::kHarmony}),
        {R"(<|channel|>commentary to=functions.set <|constrain|>json<|message|>{"n":1}<|call|>)",
         "<|channel|>analysis<|message|>x<|end|><|start|>assistant to=functions.set<|channel|>commentary<|message|>{^}",
         "<|channel|>final<|message|>to=functions.set"});
}

}  // namespace
}  // namespace nybble::test
