#pragma once

// What a server does whatever is behind its routes: it checks access, logs requests, and drains them at a signal. The
// handlers of server.cpp and of the replicas' front derive from it.

#include <atomic>
#include <map>

#include "base/function_ref.h"
#include "base/stopwatch.h"
#include "server/access.h"
#include "server/access_log.h"
#include "server/page.h"

namespace nybble::server {

// With a response's id after it.
inline constexpr std::string_view kStoredResponses = "/v1/responses/";

class Gate : public HttpHandler {
 public:
  Gate(HttpServer& http, const Options& options) : http_(http), options_(options) {}

  // Answers a preflight, and a request that has no access.
  std::optional<HttpResponse> screen(const HttpRequest& request) override;
  Headers common_headers(const HttpRequest& request) override;
  void record(const HttpRequest& request, const Outcome& outcome) override;
  void interrupt() override;

 protected:
  // Fails the exchange with what `work` throws.
  static void guarded(Exchange& exchange, FunctionRef<void()> work);

  const std::map<std::string, HttpResponse>& page() const { return page_; }

  bool is_draining() const { return draining_.has_value(); }
  void refuse_if_draining() const;
  // As after a signal, but with no time for open requests.
  void give_up();
  // For tick(): stops a draining server once its requests have ended, and calls `end_requests` when their time is up.
  void drain(FunctionRef<void()> end_requests);
  // Safe from any thread.
  bool is_out_of_time() const { return is_out_of_time_; }

  HttpServer& http_;

 private:
  const Options& options_;
  const SiteFilter sites_{options_, http_.url()};
  const std::map<std::string, HttpResponse> page_ = page_files();
  AccessLog log_{options_};
  std::optional<Stopwatch> draining_;
  double drain_seconds_ = 0;
  std::atomic<bool> is_out_of_time_ = false;
};

}  // namespace nybble::server
