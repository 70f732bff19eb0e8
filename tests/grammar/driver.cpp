// Lets the Python tests drive structured output: one JSON request a line in, one JSON answer a line out.
//   {"load": FOLDER, "vocabulary": N, "end": ID} -> {}
//   {"schema": SCHEMA}                           -> {}
//   {"regex": TEXT}, {"grammar": TEXT} or {"structural_tag": OBJECT} -> {}
//   {"tools": TOOLS, "template": SOURCE, "parser": NAME, "forced": BOOL} -> {}; it may also have an answer's "schema",
//       and the keys "only" for allowed_tools and "thinks" for a prompt that ends in <think>
//   {"call": SEED, "start": IDS, "phrases": [IDS, ...]} -> {"bytes", "calls", "answer"} of a random reply that starts
//   so
//   {"walk": SEED}                               -> {"bytes", "mask_seconds"} of a random reply
//   {"follow": IDS}                              -> {"accepted", "mask_seconds", "mask"}: how many, and what may follow
// Every answer has "seconds". All times are CPU time. A failure answers {"error"}.

#include <algorithm>
#include <bit>
#include <ctime>
#include <iostream>
#include <random>

#include "base/error.h"
#include "base/json_value.h"
#include "text/grammar/constraints.h"
#include "text/reply/choose_syntax.h"
#include "text/reply/reply_splitter.h"

namespace nybble {
namespace {

constexpr size_t kMaxWalkTokens = 20'000;

double cpu_seconds() {
  timespec now{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

class Driver {
 public:
  Json answer(const Json& request) {
    mask_seconds_.clear();
    if (request.contains("walk")) return walk(request["walk"]);
    if (request.contains("follow")) return follow(request["follow"]);
    if (request.contains("call")) return call(request["call"], request["start"], request["phrases"]);
    if (request.contains("tools")) {
      set_tools(request);
    } else if (request.contains("load")) {
      load(request["load"], request["vocabulary"], request["end"]);
    } else {
      grammar_ = compiler_->compile(answer_spec(request));
    }
    return Json::object();
  }

 private:
  void load(const std::string& folder, int vocabulary, int32_t end) {
    tokenizer_ = Tokenizer::load(folder);
    compiler_.emplace(*tokenizer_, vocabulary);
    end_ = end;
    mask_.resize((vocabulary + 31) / 32);
    marks_ = closers_ = {end};
    for (int32_t id = 0; id < tokenizer_->size(); ++id) {
      const std::string_view bytes = tokenizer_->token_bytes(id);
      if (bytes.size() == 1 || bytes.find_first_of("\"\\{}[]") != std::string_view::npos) marks_.push_back(id);
      if (bytes == "\"" || bytes == "}" || bytes == "]") closers_.push_back(id);
    }
  }

  ConstraintSpec answer_spec(const Json& request) const {
    using enum ConstraintSpec::Kind;
    ConstraintSpec spec = {.end_tokens = {end_}};
    for (const auto& [key, kind] : {std::pair("schema", kJsonSchema), std::pair("regex", kRegex),
                                    std::pair("grammar", kGrammar), std::pair("structural_tag", kStructuralTag)}) {
      if (!request.contains(key)) continue;
      spec.kind = kind;
      spec.schema = std::make_shared<Json>(request[key]);
      if (request[key].is_string()) spec.text = request[key];
    }
    return spec;
  }

  void set_tools(const Json& request) {
    const auto text = [&](const char* key) { return request.at(key).get<std::string>(); };
    reply_ = {.syntax = choose_syntax(*tokenizer_, text("template"), "", text("parser")),
              .tools = std::make_shared<Json>(request["tools"]),
              .forced_calls = request["forced"],
              .binds_answer = request.contains("schema")};
    reply_.syntax.reasoning = request.contains("thinks") ? ReasoningSyntax::kThinkTags : ReasoningSyntax::kNone;
    prompt_ = tokenizer_->encode(request.contains("thinks") ? "<think>" : "", false);
    ConstraintSpec spec = answer_spec(request);
    if (reply_.forced_calls) spec.kind = ConstraintSpec::Kind::kCalls;
    spec.tools = reply_.tools;
    spec.several_calls = true;
    spec.only_these_tools = request.contains("only");
    spec.syntax = reply_.syntax;
    grammar_ = compiler_->compile(spec);
  }

  // Mixes random tokens with phrases of markup, as far as the masks allow those. It ends as soon as it may.
  Json call(unsigned seed, const std::vector<int32_t>& start, const std::vector<std::vector<int32_t>>& phrases) {
    std::mt19937 random(seed);
    const auto constraint = grammar_->start(prompt_);
    ReplySplitter splitter(*tokenizer_, reply_, prompt_);
    std::vector<uint8_t> text;
    Json calls = Json::array();
    std::string answer;
    const auto add = [&](const ReplyText& piece) {
      answer += piece.answer;
      for (const ToolCallDelta& delta : piece.calls) {
        if (!delta.name.empty()) calls.push_back({{"name", delta.name}, {"arguments", ""}});
        calls.at(delta.index).at("arguments").get_ref<std::string&>() += delta.arguments;
      }
    };
    std::span<const int32_t> phrase = start;
    for (size_t count = 0; count < kMaxWalkTokens; ++count) {
      fill_mask(*constraint);
      if (count >= start.size() && allows(end_)) {
        add(splitter.finish(ReplySplitter::Ending::kEndOfTurn));
        return {{"bytes", text}, {"calls", calls}, {"answer", answer}};
      }
      if (phrase.empty() || !allows(phrase.front())) {
        if (count < start.size()) fail("token {} of the start is refused", count);
        phrase = phrases[random() % phrases.size()];
        if (!allows(phrase.front()) || (count < 200 && random() % 4 == 0)) phrase = {};
      }
      const int32_t token = phrase.empty() ? draw(random, count) : phrase.front();
      if (!phrase.empty()) phrase = phrase.subspan(1);
      std::ranges::copy(tokenizer_->token_bytes(token), back_inserter(text));
      constraint->accept(token);
      add(splitter.push(token));
    }
    fail("the walk does not end");
  }

  // Draws from the whole vocabulary would seldom leave a string.
  int32_t draw(std::mt19937& random, size_t count) const {
    std::vector<int32_t> options;
    if (const unsigned kind = random() % 8; kind > 0) {
      const bool closing = kind == 1 || count > 200;
      std::ranges::copy_if(closing ? closers_ : marks_, back_inserter(options), [&](int32_t id) { return allows(id); });
    }
    if (options.empty()) options = allowed();
    return options[random() % options.size()];
  }

  Json walk(unsigned seed) {
    std::mt19937 random(seed);
    const auto constraint = grammar_->start({});
    std::vector<uint8_t> text;
    for (size_t count = 0; count < kMaxWalkTokens; ++count) {
      fill_mask(*constraint);
      const int32_t token = draw(random, count);
      if (token == end_) return {{"bytes", text}, {"mask_seconds", mask_seconds_}};
      const std::string_view bytes = tokenizer_->token_bytes(token);
      if (bytes.empty() || tokenizer_->is_special(token)) fail("token {} is not text", token);
      text.insert(text.end(), bytes.begin(), bytes.end());
      constraint->accept(token);
    }
    fail("the walk does not end");
  }

  Json follow(const std::vector<int32_t>& ids) {
    const auto constraint = grammar_->start({});
    size_t accepted = 0;
    for (fill_mask(*constraint); accepted < ids.size() && allows(ids[accepted]); fill_mask(*constraint)) {
      if (ids[accepted++] == end_) break;
      constraint->accept(ids[accepted - 1]);
    }
    return {{"accepted", accepted}, {"mask_seconds", mask_seconds_}, {"mask", mask_}};
  }

  void fill_mask(TokenConstraint& constraint) {
    std::ranges::fill(mask_, ~0U);
    const double start = cpu_seconds();
    if (!constraint.fill_mask(mask_)) std::ranges::fill(mask_, ~0U);
    mask_seconds_.push_back(cpu_seconds() - start);
  }

  bool allows(int32_t id) const { return (mask_[id / 32] >> (id % 32)) & 1; }

  std::vector<int32_t> allowed() const {
    std::vector<int32_t> ids;
    for (size_t word = 0; word < mask_.size(); ++word) {
      for (uint32_t bits = mask_[word]; bits != 0; bits &= bits - 1) ids.push_back(32 * word + std::countr_zero(bits));
    }
    if (ids.empty()) fail("the mask is empty");
    return ids;
  }

  std::optional<Tokenizer> tokenizer_;
  std::optional<ConstraintCompiler> compiler_;
  std::shared_ptr<const ReplyGrammar> grammar_;
  ReplyOptions reply_;
  std::vector<int32_t> prompt_;
  int32_t end_ = 0;
  std::vector<int32_t> marks_;
  std::vector<int32_t> closers_;
  std::vector<uint32_t> mask_;
  std::vector<double> mask_seconds_;
};

std::string answer_line(Driver& driver, const std::string& line) {
  try {
    const Json request = parse_json(line, "the request");
    const double start = cpu_seconds();
    Json reply = driver.answer(request);
    reply["seconds"] = cpu_seconds() - start;
    return reply.dump();
  } catch (const Error& error) {
    return Json{{"error", error.what()}}.dump();
  }
}

}  // namespace
}  // namespace nybble

int main() try {
  std::ios::sync_with_stdio(false);
  nybble::Driver driver;
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << nybble::answer_line(driver, line) << '\n' << std::flush;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
