#pragma once

// HTTP/1.1 on one thread, which never waits. Nothing here is thread-safe but post() and offload(). server.cpp is its
// handler, or else the front of replicas.

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "server/options.h"
#include "serving/executor.h"
#include "serving/recipient.h"

namespace boost::asio {
class io_context;  // NOLINT(readability-identifier-naming): Asio's name.
}

namespace nybble::server {

inline constexpr size_t kMaxBodyBytes = 32 << 20;
inline constexpr size_t kMaxHeaderBytes = 64 << 10;

using Headers = std::vector<std::pair<std::string, std::string>>;

struct HttpResponse {
  int status = 200;
  std::string content_type;
  SharedText body;
  Headers headers;
};

struct HttpRequest {
  std::string method;
  std::string path;  // without the query
  Headers headers;   // names in lower case
  std::string body;
  bool is_logged_by_replica = false;

  // Empty if it is absent.
  std::string_view header(std::string_view name) const;
};

// How an exchange went, for the log.
struct Outcome {
  int status = 0;        // 0 if the client left before there was one
  int stream_error = 0;  // the status of what ended a stream early
  bool is_delivered = false;
  std::optional<Usage> usage;  // of a request that generates
  std::optional<double> first_token_seconds;
  double seconds = 0;  // from the end of the request's headers to the last byte sent
};

class Exchange : public Recipient {
 public:
  virtual HttpRequest& request() = 0;
  virtual void respond(HttpResponse response) = 0;
  // For whoever takes the request's body away.
  virtual MemoryClaim take_body_claim() = 0;
  // A client that does not read counts as gone too.
  virtual bool has_left() const = 0;
};

class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  // Sees a request before its body is read, and may answer it there.
  virtual std::optional<HttpResponse> screen(const HttpRequest& request) = 0;
  virtual void handle(std::shared_ptr<Exchange> exchange) = 0;
  // For every response to this request.
  virtual Headers common_headers(const HttpRequest& request) = 0;
  // Called once for each request, when it ends. It must not throw.
  virtual void record(const HttpRequest& request, const Outcome& outcome) = 0;
  // The budget that bodies and unsent events count against.
  virtual std::shared_ptr<RequestMemory> memory() = 0;
  // Called ten times a second.
  virtual void tick() = 0;
  // SIGTERM or SIGINT has come.
  virtual void interrupt() = 0;
};

class HttpServer : public Executor {
 public:
  // Takes the port and reads the files of TLS, so that these fail before the model loads.
  explicit HttpServer(const Options& options);
  ~HttpServer() override;

  std::string url() const;
  // Listens until stop().
  void run(HttpHandler& handler);
  void stop();
  // Requests whose response has not all been sent.
  int open_exchanges() const;

  // For the front's calls to its replicas, which share this thread.
  boost::asio::io_context& io();

  void post(std::function<void()> work) override;
  void offload(std::function<void()> work) override;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace nybble::server
