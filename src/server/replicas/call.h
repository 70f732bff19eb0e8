#pragma once

// One HTTP request from the front to a replica, over Boost.Beast, on the server's thread. The front relays clients'
// requests by it, and the Supervisor asks for health.

#include "server/http.h"
#include "server/replicas/process.h"

namespace nybble::server {

// A replica's response, as far as it has come.
struct Answer {
  enum class State : uint8_t { kOpen, kComplete, kBroken };

  State state = State::kOpen;
  HttpResponse head;  // with no body, and no header that concerns the connection
  bool streams = false;
  uint64_t length = 0;  // of a body that is no stream, which comes whole
  std::string body;     // of a stream, the listener takes away what it has used

  bool is_ok() const { return state == State::kComplete && head.status == 200; }
};

// It lives as long as it waits for something.
class Call {
 public:
  // Hears of each part of the answer once its head has come, and of its end, and returns whether it wants more. It
  // is never called from within start_call(), and is destroyed with the call.
  using Listener = std::function<bool(Answer&)>;

  virtual ~Call() = default;
  // Closes the connection, which ends the replica's work. The listener hears no more.
  virtual void cancel() = 0;
};

// Sends the request's method, path and body. An answer that is not complete after `seconds` is broken.
std::weak_ptr<Call> start_call(HttpServer& http, Descriptor socket, HttpRequest request, std::optional<double> seconds,
                               Call::Listener listener);

}  // namespace nybble::server
