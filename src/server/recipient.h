#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/request_memory.h"
#include "server/shared_text.h"

namespace nybble::server {

using Headers = std::vector<std::pair<std::string, std::string>>;

struct HttpResponse {
  int status = 200;
  std::string content_type;
  SharedText body;
  Headers headers;
};

// Who waits for a response. It may not be used once that has ended. One that is let go sooner counts as failed.
class Recipient {
 public:
  virtual ~Recipient() = default;

  // Either one response, or a stream of server-sent events. All do nothing once the client has left.
  virtual void respond(HttpResponse response) = 0;
  virtual void begin_stream() = 0;
  virtual void write(const SharedText& events) = 0;
  virtual void end_stream() = 0;
  // The first choice's answer as it grows, in no protocol's words.
  virtual void overhear(std::string_view /*answer*/) {}

  // Keeps a job's claim until its reply has been sent.
  virtual void hold(MemoryClaim /*claim*/) {}
  // Throws an ApiError if the events that the client has yet to take no longer fit the budget.
  virtual void require_keeping_up() {}

  virtual void on_leave(std::function<void()> callback) = 0;
};

}  // namespace nybble::server
