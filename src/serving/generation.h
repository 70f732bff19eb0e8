#pragma once

// A job while it runs: splits its tokens into reasoning, answer and calls, ends it at stop strings, and feeds the
// protocol's writer and the metrics. The Dispatcher keeps one for each job.

#include "base/stopwatch.h"

#include "serving/job.h"
#include "serving/metrics.h"
#include "serving/recipient.h"

namespace nybble {

// Turns the engine's outputs for one job into its reply, and streams that if it was asked to.
class Generation {
 public:
  // `arrival` has run since the request came.
  Generation(Job job, std::shared_ptr<Recipient> recipient, const std::string& model, const Stopwatch& arrival,
             Metrics& metrics);

  const Reply& reply() const { return reply_; }
  bool finished() const { return unfinished_ == 0; }
  bool streams() const { return job_.streams; }
  const std::shared_ptr<Recipient>& recipient() const { return recipient_; }

  // For a choice that has not finished. It may finish before the engine knows, at a stop string.
  // Throws a RequestError if the client has fallen too far behind.
  void take(int index, const Output& output);
  // Sends the protocol's sign of life, if the job streams and has sent nothing for so long.
  void keep_alive(double seconds);
  // End the reply: a stream that has finished, or any job that has failed.
  void close_stream();
  void fail(const RequestError& error);
  // Once it has finished, any thread may ask for this.
  SharedText whole() { return job_.writer->whole(reply_); }

 private:
  // Of one choice.
  struct Track {
    double first_seconds = 0;
    double last_seconds = 0;
    RepetitionDetector repetition;
    // What the writer has not been shown yet.
    size_t shown_tokens = 0;
    ReplyText text;
    std::vector<TokenScores> scores;
  };

  void show(int index);
  void send(const SharedText& events);
  ReplyText read_token(int index, const Output& output);
  void append(Choice& choice, ReplyText& added) const;
  void count(int index, const Output& output, bool is_first);

  Job job_;
  std::shared_ptr<Recipient> recipient_;
  Stopwatch arrival_;
  Metrics& metrics_;
  Reply reply_;
  std::vector<Track> tracks_;
  size_t unfinished_;
  std::optional<double> first_token_seconds_;  // of any choice
  Stopwatch silence_;                          // since the last event
};

}  // namespace nybble
