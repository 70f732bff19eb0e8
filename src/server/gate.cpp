#include "server/gate.h"

#include "base/log.h"
#include "server/json_response.h"

namespace nybble::server {
namespace {

bool needs_key(std::string_view path) {
  return path != "/health" && path != "/ping" && path != "/metrics" && !path.starts_with("/page/");
}

}  // namespace

std::optional<HttpResponse> Gate::screen(const HttpRequest& request) {
  if (std::optional<HttpResponse> refusal = sites_.refusal(request)) return refusal;
  // A browser sends no key with its preflight.
  if (request.method == "OPTIONS") return HttpResponse{};
  if (!needs_key(request.path) || has_valid_key(request, options_)) return std::nullopt;
  HttpResponse refusal = error_response(request, ApiError(401, "the request has no valid API key"));
  if (request.path != "/" || request.header("accept").find("text/html") == std::string_view::npos) return refusal;
  // The page holds nothing of the server's, and asks for the key.
  HttpResponse asking = page_.at("/");
  asking.status = refusal.status;
  return asking;
}

Headers Gate::common_headers(const HttpRequest& request) {
  Headers headers = cors_headers(request, options_);
  if (const std::string_view id = request.header("x-request-id"); !id.empty() && id.size() <= 256)
    headers.emplace_back("X-Request-Id", id);
  return headers;
}

void Gate::record(const HttpRequest& request, const Outcome& outcome) {
  if (request.is_logged_by_replica) return;
  // Whoever knows a stored response's id can read its text.
  const std::string_view path = request.path;
  log_.write(request.method, path.starts_with(kStoredResponses) ? "/v1/responses/ID" : path, outcome);
}

// A second signal does not wait.
void Gate::interrupt() {
  drain_seconds_ = draining_ ? 0 : options_.drain_seconds;
  if (!draining_ && !options_.replica) notice("shutting down, after {} open requests", http_.open_exchanges());
  draining_.emplace();
}

void Gate::guarded(Exchange& exchange, FunctionRef<void()> work) {
  try {
    work();
  } catch (const std::exception&) {
    exchange.fail(RequestError::current());
  }
}

void Gate::refuse_if_draining() const {
  if (draining_) throw RequestError(RequestError::Kind::kUnavailable, "the server is shutting down");
}

void Gate::give_up() {
  if (!draining_) draining_.emplace();
}

void Gate::drain(FunctionRef<void()> end_requests) {
  if (!draining_) return;
  const double overtime = draining_->seconds() - drain_seconds_;
  is_out_of_time_ = overtime > 0;
  if (overtime > 0) end_requests();
  if (http_.open_exchanges() == 0 || overtime > 1) http_.stop();
}

}  // namespace nybble::server
