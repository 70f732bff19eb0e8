#include "text/template/chat_template.h"

#include <gtest/gtest.h>

#include <array>
#include <future>
#include <random>
#include <string>

#include "base/json_value.h"
#include "support/expect_error.h"
#include "support/scratch_folder.h"

namespace nybble {
namespace {

using test::ScratchFolder;

Json request_with(std::string_view variables = "{}") {
  Json request = Json::parse(R"({"messages": [{"role": "user", "content": "Hi"}]})");
  request.update(Json::parse(variables));
  return request;
}

// The user's spans stand in «guillemets».
std::string show(const Prompt& prompt) {
  std::string text;
  for (const PromptSpan& span : prompt) text += span.author == Author::kUser ? "«" + span.text + "»" : span.text;
  return text;
}

ChatTemplate compile(std::string_view source) { return ChatTemplate::load(ScratchFolder().path(), source); }

std::string render(std::string_view source, std::string_view variables = "{}") {
  return show(compile(source).render(request_with(variables)));
}

std::string render_own(const ScratchFolder& model, std::string_view variables = "{}") {
  return show(ChatTemplate::load(model.path()).value().render(request_with(variables)));
}

std::string times(int count, std::string_view text) {
  std::string result;
  for (int i = 0; i < count; ++i) result += text;
  return result;
}

TEST(Marking, FollowsEveryByte) {
  const std::pair<const char*, const char*> cases[] = {
      {"'<' + u + '>'", "<« é,b »>"},
      {"u ~ u ~ 1", "« é,b  é,b »1"},
      {"('<' + u + '>')[:3]", "<« é»"},
      {"('<' + u)[::-1]", "« b,é »<"},
      {"('<' + u)[2]", "«é»"},
      {"(u + '> ') | trim", "«é,b »>"},
      {"('a,<' + u).split(',') | join('|')", "a|<« é»|«b »"},
      {"('a' + u).rsplit(',', 1)[0]", "a« é»"},
      {"u.join(['<', '>'])", "<« é,b »>"},
      {"u.replace(',', '<>')", "« é»<>«b »"},
      {"'<x>' | replace('x', u)", "<« é,b »>"},
      {"'a,b'.partition(u[2]) | join", "a,b"},
      {"('a' + u) | upper", "A« É,B »"},
      {"('a' + u) * 2", "a« é,b »a« é,b »"},
      {"'<%s>' % u", "<« é,b »>"},
      {"'<{}>'.format(u)", "<« é,b »>"},
      {"u | safe + '<'", "« é,b »&lt;"},
      {"d | tojson", R"({"«k»": ["«a\nb»", 1]})"},
      {"u | tojson(ensure_ascii=true)", R"("« \u00e9,b »")"},
      {"[1, 2] | tojson(separators=(u, u))", "[1« é,b »2]"},
      {"d", R"({'«k»': ['«a\nb»', 1]})"},
      {"d | dictsort | first | first", "«k»"},
      {"d.k[0] | indent(1)", "«a\n» «b»"},
      {"strftime_now(u)", "« é,b »"},
  };
  for (const auto& [expression, expected] : cases) {
    EXPECT_EQ(render(fmt::format("{{{{ {} }}}}", expression), R"({"u": " é,b ", "d": {"k": ["a\nb", 1]}})"), expected)
        << expression;
  }
}

TEST(Marking, SurvivesMacrosBlocksAndLoops) {
  EXPECT_EQ(render("{% macro f(x) %}<{{ x }}>{% endmacro %}{% set ns = namespace() %}"
                   "{% set ns.a | lower %}{% for c in messages[0].content %}{{ f(c) }}{% endfor %}{% endset %}"
                   "{% generation %}{{ ns.a }}{% endgeneration %}"),
            "<«h»><«i»>");
}

// The template writes no letters and the user nothing else, so each byte shows whose it must be.
TEST(Marking, HoldsThroughRandomChainsOfOperations) {
  const std::array steps = {"x + u",
                            "'<' ~ x ~ '>'",
                            "x[1:]",
                            "x[::-1]",
                            "x[::2]",
                            "x | upper",
                            "x.strip('<a')",
                            "x.split('<') | join(u)",
                            "x.replace('a', '|')",
                            "x.replace('>', u)",
                            "x | tojson",
                            "[x, u] | string",
                            "x | sort | join",
                            "x | unique | join",
                            "'(%s)' % x",
                            "x.rsplit('b', 1) | last"};
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    std::string source = "{% set x = u %}";
    for (int i = 0; i < 6; ++i) source += fmt::format("{{% set x = {} %}}", steps.at(random() % steps.size()));
    const Prompt prompt = compile(source + "{{ x }}").render(request_with(R"({"u": "abé"})"));
    for (size_t i = 0; i < prompt.size(); ++i) {
      ASSERT_FALSE(prompt[i].text.empty()) << source;
      ASSERT_TRUE(i == 0 || prompt[i].author != prompt[i - 1].author) << source;
      for (const unsigned char byte : prompt[i].text) {
        ASSERT_EQ(std::isalpha(byte) || byte >= 0x80, prompt[i].author == Author::kUser) << source;
      }
    }
  }
}

TEST(Marking, TrustsOnlyTheKnownRolesOfMessages) {
  EXPECT_EQ(render("{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}{{ other.role }}",
                   R"({"messages": [{"role": "system", "content": "user"}, {"role": "end", "content": ""}],
                       "other": {"role": "user"}})"),
            "<|system|>«user»<|«end»|>«user»");
}

TEST(Marking, TrustsSpecialTokensUnlessTheRequestReplacesThem) {
  const ScratchFolder model;
  model.write("tokenizer_config.json", R"({"bos_token": "<s>", "eos_token": {"content": "</s>"}, "pad_token": null})");
  const ChatTemplate own = ChatTemplate::load(model.path(), "{{ bos_token }}{{ eos_token }}{{ pad_token }}");
  EXPECT_EQ(show(own.render(request_with())), "<s></s>");
  EXPECT_EQ(show(own.render(request_with(R"({"eos_token": "<e>"})"))), "<s>«<e>»");
}

TEST(RefusedKernel, NamesTheConstructAndItsLine) {
  EXPECT_ERROR(compile("a\r\n{# \n #}{% include 'b' %}"), "line 3: the tag 'include' is not supported");
  EXPECT_ERROR(compile("{{ 'a\n'\n | wordwrap }}"), "line 3: the filter 'wordwrap' is not supported");
  EXPECT_ERROR(compile("\n{{ 1 is escaped }}"), "line 2: the test 'escaped' is not supported");
  EXPECT_ERROR(compile("\n{% for a in b recursive %}{% endfor %}"), "line 2: a 'recursive' loop");
  EXPECT_ERROR(compile("{% macro f() %}\n{{ varargs }}{% endmacro %}"), "line 2: the variable 'varargs'");
  EXPECT_ERROR(compile("{% if a %}\n\n{% endfor %}"), "line 3: the tag 'endfor' matches nothing");
  EXPECT_ERROR(compile("{% if a %}"), "expected 'endif'");
  EXPECT_ERROR(compile("\xFF"), "not valid UTF-8");
  EXPECT_ERROR(render("{% if true %}\n{{ 1 | wordwrap }}{% endif %}"), "line 2: the filter 'wordwrap'");
  EXPECT_ERROR(render("\n{{ [1] | map('wordwrap') | list }}"), "line 2: the filter 'wordwrap'");
  EXPECT_ERROR(render("\n{{ 'a'.zfill(\n3) }}"), "line 2: the method 'zfill' of a string is not supported");
  EXPECT_ERROR(render("\n{{ messages.append(1) }}"), "line 2: cannot call the undefined 'append'");
  EXPECT_ERROR(render("\n{{ joiner() }}"), "line 2: the function 'joiner'");
  EXPECT_ERROR(render("{{ 'f' | int(base=16) }}"), "'int' does not take the argument 'base'");
  EXPECT_ERROR(render("{{ 'ab'.find('a', 1) }}"), "'find' is given more arguments than the 1 it supports");
  EXPECT_ERROR(render("{{ '%5d' % 1 }}"), "the format '%5d' is not supported");
  EXPECT_ERROR(render("{{ 2 ** 64 }}"), "past 64 bits");
  EXPECT_ERROR(render("{{ messages[0].items }}"), "printing a method");
  EXPECT_ERROR(render("{% set g = [1] | select %}{{ g | first }}{{ g | first }}"), "reading a generator twice");
}

TEST(RefusedKernel, KeepsTheTemplatesOwnMessageToOneShortLine) {
  EXPECT_ERROR(render("\n{{ raise_exception('Roles must\\nalternate') }}"), "line 2: Roles must\\");
  EXPECT_ERROR(render("{{ raise_exception('a' + 'é' * 9999) }}"), "éé...");
}

TEST(RefusedKernel, NamesWhatIsWrongWithTheRequest) {
  for (const char* messages : {"null", "[]", "[1]", R"("Hi")"}) {
    EXPECT_ERROR(render("a", fmt::format(R"({{"messages": {}}})", messages)), "'messages' must be a list");
  }
  EXPECT_ERROR(compile("a").render(Json::array()), "'messages' must be a list");
  EXPECT_ERROR(render("a", R"({"tools": {}})"), "'tools' must be a list");
  EXPECT_ERROR(render("a", R"({"continue_final_message": true})"), "'continue_final_message' is not supported");
  Json request = request_with();
  request["u"] = "\xC3";
  EXPECT_ERROR(compile("a").render(request), "not valid UTF-8");
}

TEST(Limits, BoundNesting) {
  for (const char* opening : {"(", "[", "not ", "-", "f(", "1 if 1 else "}) {
    EXPECT_ERROR(compile("{{ " + times(5000, opening) + " }}"), "too deeply") << opening;
  }
  for (const char* link : {".a", "|trim", "()", " if 1"}) {
    EXPECT_ERROR(compile("{{ a" + times(5000, link) + " }}"), "levels deep") << link;
  }
  EXPECT_ERROR(compile(times(5000, "{% if a %}")), "too deeply");
  EXPECT_ERROR(compile(times(2'000'000, "a")), "larger than");
  EXPECT_EQ(render("{{ 0" + times(5000, " + 1") + " }}"), "5000");
}

TEST(Limits, BoundRecursion) {
  EXPECT_ERROR(render("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"), "too deeply");
  EXPECT_ERROR(render("{% macro f(a=f()) %}{% endmacro %}{{ f() }}"), "too deeply");
  EXPECT_ERROR(render("{% macro f() %}{% for a in [1] if f() %}{% endfor %}{% endmacro %}{{ f() }}"), "too deeply");
  EXPECT_ERROR(render("{% set n = namespace() %}{% for a in range(999) %}{% set n.a = [n.a] %}{% endfor %}"),
               "levels deep");
  EXPECT_ERROR(render("{{ 'a' | map(" + times(5000, "'map', ") + "'trim') | list }}"), "too many arguments");
}

TEST(Limits, BoundMemoryAndTime) {
  const std::string doubling = "{% set n = namespace(a='a', b=0, c=0) %}{% for i in range(99) %}";
  EXPECT_ERROR(render(doubling + "{% set n.a = n.a + n.a %}{% endfor %}"), "more than 256 MB");
  EXPECT_ERROR(render("{{ [1] * 10 ** 15 }}"), "more than 256 MB");
  EXPECT_ERROR(render("{% set a = 'a' * 9999 %}{% for i in range(99999) %}{{ a }}{% endfor %}"), "more than 256 MB");
  EXPECT_ERROR(render(doubling + "{% set n.b, n.c = [n.b, n.b], [n.c, n.c] %}{% endfor %}{{ n.b == n.c }}"), "steps");
  EXPECT_ERROR(render("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}"), "steps");
  EXPECT_EQ(render("{{ 1 }}"), "1");
}

TEST(Limits, RefuseWhatOutlivesItsScope) {
  const std::string loop =
      "{% set n = namespace() %}{% for a in [1, 2] if a %}{% macro f() %}{{ a }}{% endmacro %}"
      "{% set n.f, n.loop = f, loop %}{% break %}{% endfor %}";
  EXPECT_ERROR(render(loop + "{{ n.f() }}"), "after the end of its scope");
  EXPECT_ERROR(render(loop + "{{ n.loop.last }}"), "after its end");
}

// Work that grew with the square of the messages would not fit in the budget.
TEST(Limits, LeaveRoomForALongConversation) {
  Json request = request_with();
  request["messages"] = std::vector<Json>(30'000, {{"role", "user"}, {"content", std::string(200, 'a')}});
  const Prompt prompt = compile(
                            "{% for m in messages %}{% if loop.index <= messages | length and not loop.last %}"
                            "{{ '<' + messages[loop.index0].role + '>' + m.content | trim }}{% endif %}{% endfor %}")
                            .render(request);
  EXPECT_EQ(prompt.size(), 2 * 29'999);
}

// Copying the sums each turn would not fit in the budget.
TEST(Limits, LeaveRoomForSumsThatGrowInALoop) {
  EXPECT_EQ(render("{% set n = namespace(a='', b='', c=[]) %}{% set line = 'x' * 200 %}{% for i in range(50000) %}"
                   "{% set n.a = n.a + line + '.' %}{% set n.b = n.b ~ line ~ 1 %}{% set n.c = n.c + [i] %}{% endfor %}"
                   "{{ n.a | length }} {{ n.b | length }} {{ n.c | length }}"),
            "10050000 10050000 50000");
}

// Nor would reading the list for each search.
TEST(Limits, LeaveRoomForSearchesOfALongList) {
  EXPECT_EQ(render("{% set n = namespace(seen=[0]) %}{% for i in range(30000) %}{% set name = (i % 20000) | string %}"
                   "{% if name not in n.seen %}{% set n.seen = n.seen + [name] %}{% endif %}{% endfor %}"
                   "{{ n.seen | length }} {{ 0 in n.seen }} {{ 1 in n.seen }} {{ '' in n.seen }}"),
            "20001 True False False");
}

TEST(Files, AreTriedInOrder) {
  const ScratchFolder model;
  EXPECT_FALSE(ChatTemplate::load(model.path()));
  model.write("tokenizer_config.json", R"({"chat_template": null, "add_bos_token": true})");
  EXPECT_FALSE(ChatTemplate::load(model.path()));
  model.write("chat_template.json", R"({"chat_template": "json"})");
  EXPECT_EQ(render_own(model), "json");
  model.write("tokenizer_config.json", "\xEF\xBB\xBF{\"chat_template\": \"config\"}\r\n");
  EXPECT_EQ(render_own(model), "config");
  model.write("tokenizer_config.json", R"({"chat_template": "config", "processor_class": "Qwen2_5_VLProcessor"})");
  EXPECT_EQ(render_own(model), "json");
  EXPECT_EQ(render_own(model, R"({"tools": []})"), "config");
  model.write("chat_template.jinja", "\xEF\xBB\xBF{% if true %}\r\nown\r\nfile{% endif %}\r\n");
  EXPECT_EQ(render_own(model), "own\nfile");
}

TEST(Files, MayNameSeveralTemplates) {
  const ScratchFolder model;
  model.write("tokenizer_config.json", R"({"chat_template": [{"name": "rag", "template": "{% unknown %}"},
      {"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]})");
  EXPECT_EQ(render_own(model, R"({"tools": null})"), "plain");
  EXPECT_EQ(render_own(model, R"({"tools": [{}]})"), "tools");
  model.write("tokenizer_config.json", R"({"chat_template": [{"name": "tool_use", "template": "tools"}]})");
  EXPECT_ERROR(render_own(model), "only for requests with tools");
}

TEST(Files, AreNamedInErrors) {
  const ScratchFolder model;
  model.write("tokenizer_config.json", R"({"chat_template": 1})");
  EXPECT_ERROR(ChatTemplate::load(model.path()), "tokenizer_config.json: chat_template must be a string");
  model.write("tokenizer_config.json", R"({"chat_template": [{"name": "rag", "template": ""}]})");
  EXPECT_ERROR(ChatTemplate::load(model.path()), "no template named 'default'");
  model.write("chat_template.jinja", "\n{{");
  EXPECT_ERROR(ChatTemplate::load(model.path()), "chat_template.jinja, line 2");
}

TEST(ChatTemplate, GivesTheUsersOwnTemplateTheSameTreatmentAsAFile) {
  EXPECT_EQ(render("\xEF\xBB\xBF{% if true %}\r\nown\r\ntext{% endif %}\r\n"), "own\ntext");
}

TEST(ChatTemplate, AddsTheGenerationPromptUnlessToldNotTo) {
  EXPECT_EQ(render("{{ add_generation_prompt }}"), "True");
  EXPECT_EQ(render("{{ add_generation_prompt }}", R"({"add_generation_prompt": null})"), "True");
  EXPECT_EQ(render("{{ add_generation_prompt }}", R"({"add_generation_prompt": false})"), "False");
}

TEST(ChatTemplate, RendersOnManyThreadsAtOnce) {
  const ChatTemplate shared =
      compile("{% set n = namespace(a=0) %}{% for i in range(9999) %}{% set n.a = n.a + k %}{% endfor %}{{ n.a }}");
  std::array<std::future<Prompt>, 4> prompts;
  for (int k = 0; k < prompts.size(); ++k) {
    const Json request = request_with(fmt::format(R"({{"k": {}}})", k));
    prompts.at(k) = std::async(std::launch::async, [&shared, request] { return shared.render(request); });
  }
  for (int k = 0; k < prompts.size(); ++k) EXPECT_EQ(show(prompts.at(k).get()), std::to_string(9999 * k));
}

TEST(ChatTemplate, RefusesPartsThatAreNotText) {
  const auto with = [](std::string_view part) {
    return fmt::format(R"({{"messages": [{{"role": "user", "content": [{{"type": "text", "text": "Hi"}}, {}]}}]}})",
                       part);
  };
  for (const auto& [part, medium] : {std::pair{R"({"type": "image"})", "image"},
                                     {R"({"type": "image_url", "image_url": {"url": "a.png"}})", "image"},
                                     {R"({"type": "input_audio"})", "audio"},
                                     {R"({"type": "audio"})", "audio"},
                                     {R"({"type": "video_url"})", "video"},
                                     {R"({"type": "input_file"})", "file"},
                                     {R"({"video": "a.mp4"})", "video"},
                                     {R"({"type": "tool_result", "content": [{"type": "image"}]})", "image"}}) {
    EXPECT_ERROR(render("a", with(part)), fmt::format("only text is supported, but a message has {} input", medium));
  }
  EXPECT_EQ(render("{{ messages[0].content[1].text }}", with(R"({"type": "text", "text": "image"})")), "«image»");
}

TEST(ChatTemplate, KnowsWhichVariablesItReads) {
  for (const char* source : {"{{ 'a' + effort | upper }}", "{% if x %}{% elif effort %}{% endif %}",
                             "{% if x %}{% else %}{{ effort }}{% endif %}", "{% for x in y if effort %}{% endfor %}",
                             "{% macro f(x=effort) %}{% endmacro %}", "{% macro f() %}{{ effort }}{% endmacro %}"}) {
    EXPECT_TRUE(compile(source).reads("effort")) << source;
  }
  EXPECT_FALSE(compile("effort {# effort #} {{ 'effort' }} {{ x.effort }} {% set effort = 1 %}").reads("effort"));
}

}  // namespace
}  // namespace nybble
