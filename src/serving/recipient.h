#pragma once

// Where the Dispatcher sends a reply: an HTTP connection, or a call from C or Python.

#include <functional>
#include <string_view>

#include "serving/reply.h"
#include "serving/request_error.h"
#include "serving/request_memory.h"
#include "serving/shared_text.h"

namespace nybble {

// Who waits for a response. It may not be used once that has ended. One that is let go sooner counts as failed.
class Recipient {
 public:
  virtual ~Recipient() = default;

  // Either a whole reply, or an error, or a stream of events. All do nothing once the client has left.
  virtual void succeed(SharedText json) = 0;
  virtual void fail(const RequestError& error) = 0;
  virtual void begin_stream() = 0;
  virtual void write(const SharedText& events) = 0;
  virtual void end_stream() = 0;
  // The first choice's answer as it grows, in no protocol's words.
  virtual void overhear(std::string_view /*answer*/) {}
  // The counts so far, when the job starts and after each token. The time of the first token is since the request came.
  virtual void note_usage(const Usage& /*usage*/, std::optional<double> /*first_token_seconds*/) {}
  // Why a stream is about to end early, which its last events say in the protocol's words.
  virtual void note_stream_error(const RequestError& /*error*/) {}

  // Keeps a job's claim until its reply has been sent.
  virtual void hold(MemoryClaim /*claim*/) {}
  // Throws a RequestError if the events that the client has yet to take no longer fit the budget.
  virtual void require_keeping_up() {}

  virtual void on_leave(std::function<void()> callback) = 0;
};

}  // namespace nybble
