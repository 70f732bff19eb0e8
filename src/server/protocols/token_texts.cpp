#include "server/protocols/token_texts.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "base/json_value.h"

namespace nybble::server {
namespace {

bool needs_no_escape(std::string_view bytes) {
  return std::ranges::all_of(bytes,
                             [](char byte) { return byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\'; });
}

}  // namespace

// As a double, so that a client reads back the float's exact value. JSON has no infinity.
std::string logprob_text(float logprob) {
  std::string text = fmt::format("{}", static_cast<double>(std::max(logprob, std::numeric_limits<float>::lowest())));
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return text;
}

std::string TokenTexts::text(int32_t token) const {
  if (as_ids_) return fmt::format("token_id:{}", token);
  const std::string_view bytes = tokenizer_.value().token_bytes(token);
  if (needs_no_escape(bytes)) return std::string(bytes);
  TextStream stream(tokenizer_.value(), {}, false);
  const std::string whole = stream.push(token);
  return whole + stream.finish();
}

std::string TokenTexts::quoted(int32_t token) const {
  const std::string plain = text(token);
  return needs_no_escape(plain) ? '"' + plain + '"' : to_text(plain);
}

std::string TokenTexts::chat_logprobs(const TokenScores& scores) const {
  std::string json;
  const auto open_entry = [&](const ScoredToken& scored) {
    const std::string_view bytes = tokenizer_ ? tokenizer_->token_bytes(scored.token) : "";
    fmt::format_to(std::back_inserter(json), R"({{"token":{},"logprob":{},"bytes":[{}])", quoted(scored.token),
                   logprob_text(scored.logprob), fmt::join(std::vector<uint8_t>(bytes.begin(), bytes.end()), ","));
  };
  open_entry(scores.chosen);
  json += R"(,"top_logprobs":[)";
  for (const ScoredToken& scored : likeliest_of(scores)) {
    if (json.back() == '}') json += ',';
    open_entry(scored);
    json += '}';
  }
  return json + "]}";
}

std::string TokenTexts::ranked_logprobs(const TokenScores& scores, bool are_listed) const {
  std::string json;
  const auto add = [&](const ScoredToken& scored, std::optional<int> rank) {
    fmt::format_to(std::back_inserter(json), R"({}"{}":{{"logprob":{},"rank":{},"decoded_token":{}}})",
                   json.empty() ? '{' : ',', scored.token, logprob_text(scored.logprob),
                   rank ? std::to_string(*rank) : "null", quoted(scored.token));
  };
  const std::span<const ScoredToken> others = likeliest_of(scores);
  const auto own = std::ranges::find(others, scores.chosen.token, &ScoredToken::token);
  const auto rank_of = [&](auto place) { return static_cast<int>(place - others.begin()) + 1; };
  add(scores.chosen, own == others.end() || are_listed ? scores.rank : rank_of(own));
  for (auto place = others.begin(); place != others.end(); ++place) {
    if (place != own) add(*place, are_listed ? std::nullopt : std::optional(rank_of(place)));
  }
  return json + '}';
}

}  // namespace nybble::server
