#include "serving/generation.h"

#include <algorithm>
#include <ctime>

namespace nybble {
namespace {

void join_into(ReplyText& text, const ReplyText& more) {
  text.reasoning += more.reasoning;
  text.answer += more.answer;
  text.calls.insert(text.calls.end(), more.calls.begin(), more.calls.end());
}

// In the metrics.
const char* label_of(Finish finish) {
  if (finish == Finish::kLength) return "length";
  return finish == Finish::kRepetition ? "repetition" : "stop";
}

}  // namespace

Generation::Generation(Job job, std::shared_ptr<Recipient> recipient, const std::string& model,
                       const Stopwatch& arrival, Metrics& metrics)
    : job_(std::move(job)),
      recipient_(std::move(recipient)),
      arrival_(arrival),
      metrics_(metrics),
      reply_{job_.id.empty() ? random_id() : job_.id, std::time(nullptr), job_.model.empty() ? model : job_.model},
      tracks_(job_.prompts.size()),
      unfinished_(job_.prompts.size()) {
  int prompt_number = -1;
  for (const auto& prompt : job_.prompts) {
    if (reply_.choices.empty() || reply_.choices.back().prompt != prompt) {
      reply_.usage.prompt += std::ssize(prompt->tokens);
      ++prompt_number;
    }
    reply_.choices.push_back({prompt, prompt_number});
  }
  recipient_->hold(std::move(job_.memory));
  recipient_->note_usage(reply_.usage, std::nullopt);
  if (!job_.streams) return;
  recipient_->begin_stream();
  recipient_->write(job_.writer->opening(reply_));
}

void Generation::take(int index, const Output& output) {
  Choice& choice = reply_.choices[index];
  if (!output.token && output.pooled.empty()) return job_.writer->score_prompt(choice, output.scores.value());
  if (job_.streams) recipient_->require_keeping_up();
  const bool is_first = choice.tokens.empty();
  choice.cached_tokens = output.cached_tokens;
  if (is_first && (index == 0 || reply_.choices[index - 1].prompt != choice.prompt))
    reply_.usage.cached += output.cached_tokens;

  ReplyText added;
  if (job_.prompt_only) {
    choice.finish = output.pooled.empty() ? Finish::kLength : Finish::kStop;
    choice.pooled = output.pooled;
  } else {
    added = read_token(index, output);
    append(choice, added);
  }
  if (choice.finished()) --unfinished_;
  count(index, output, is_first);
  Track& track = tracks_[index];
  join_into(track.text, added);
  if (is_first || choice.finished() || choice.tokens.size() - track.shown_tokens >= job_.stream_interval) show(index);
  if (index == 0) recipient_->overhear(added.answer);
}

void Generation::show(int index) {
  const Choice& choice = reply_.choices[index];
  Track& track = tracks_[index];
  const SharedText events =
      job_.writer->progress(reply_, {index, choice, track.text, std::span(choice.tokens).subspan(track.shown_tokens),
                                     track.scores, track.shown_tokens == 0});
  track.shown_tokens = choice.tokens.size();
  track.text = {};
  track.scores.clear();
  if (job_.streams) send(events);
}

void Generation::keep_alive(double seconds) {
  if (job_.streams && silence_.seconds() >= seconds) send(job_.writer->keep_alive(reply_));
}

void Generation::send(const SharedText& events) {
  if (events.empty()) return;
  recipient_->write(events);
  silence_ = {};
}

ReplyText Generation::read_token(int index, const Output& output) {
  Choice& choice = reply_.choices[index];
  const int32_t token = choice.tokens.emplace_back(output.token.value());
  if (output.scores) tracks_[index].scores.push_back(*output.scores);
  ++reply_.usage.completion;
  choice.finish = output.finish;
  const bool loops = tracks_[index].repetition.ends_in_loop(job_.repetition, choice.tokens);
  if (loops && !choice.finished() && std::ssize(choice.tokens) >= job_.min_tokens) choice.finish = Finish::kRepetition;
  const bool ends_turn = output.finish == Finish::kStop;
  if (ends_turn && std::ranges::count(job_.named_stop_tokens, token) > 0) choice.stop_token = token;
  if (job_.splitters.empty()) return {};

  ReplySplitter& splitter = job_.splitters[index];
  ReplyText added = !ends_turn || job_.shows_stop_token ? splitter.push(token) : ReplyText{};
  if (choice.finished() || splitter.stopped()) {
    join_into(added, splitter.finish(ends_turn ? ReplySplitter::Ending::kEndOfTurn : ReplySplitter::Ending::kCutShort));
  }
  if (splitter.stopped()) {
    choice.finish = Finish::kStop;
    choice.stop_string = splitter.stop_string();
  }
  reply_.usage.reasoning +=
      splitter.reasoning_tokens() - std::exchange(choice.reasoning_tokens, splitter.reasoning_tokens());
  return added;
}

void Generation::append(Choice& choice, ReplyText& added) const {
  choice.text.reasoning += added.reasoning;
  choice.text.answer += added.answer;
  if (job_.one_call) std::erase_if(added.calls, [](const ToolCallDelta& call) { return call.index > 0; });
  for (ToolCallDelta& call : added.calls) {
    if (call.index < std::ssize(choice.text.calls)) {
      choice.text.calls[call.index].arguments += call.arguments;
      continue;
    }
    if (call.id.empty() && job_.first_call_number)
      call.id = fmt::format("functions.{}:{}", call.name, *job_.first_call_number + call.index);
    if (call.id.empty()) call.id = "call_" + random_id();
    choice.text.calls.push_back(call);
  }
}

void Generation::count(int index, const Output& output, bool is_first) {
  const Choice& choice = reply_.choices[index];
  Track& track = tracks_[index];
  const double now = arrival_.seconds();
  if (!first_token_seconds_) first_token_seconds_ = now;
  recipient_->note_usage(reply_.usage, first_token_seconds_);
  if (is_first) {
    track.first_seconds = now;
    metrics_.prompt_tokens += choice.prompt->tokens.size();
    metrics_.first_token_seconds.observe(now);
    metrics_.queue_seconds.observe(output.queued_seconds);
    metrics_.prefill_seconds.observe(now - output.queued_seconds);
  } else {
    metrics_.between_tokens_seconds.observe(now - track.last_seconds);
  }
  track.last_seconds = now;
  if (!job_.prompt_only) ++metrics_.generation_tokens;
  if (!choice.finished()) return;
  ++metrics_.finished[label_of(choice.finish)];
  const auto tokens = static_cast<double>(choice.tokens.size());
  metrics_.whole_seconds.observe(now);
  metrics_.decode_seconds.observe(now - track.first_seconds);
  if (tokens > 1) metrics_.seconds_a_token.observe((now - track.first_seconds) / (tokens - 1));
  metrics_.prompt_lengths.observe(static_cast<double>(choice.prompt->tokens.size()));
  metrics_.reply_lengths.observe(tokens);
}

void Generation::close_stream() {
  recipient_->write(job_.writer->closing(reply_));
  recipient_->end_stream();
}

void Generation::fail(const RequestError& error) {
  if (!job_.streams) return recipient_->fail(error);
  recipient_->note_stream_error(error);
  recipient_->write(job_.writer->failure(reply_, error));
  recipient_->end_stream();
}

}  // namespace nybble
