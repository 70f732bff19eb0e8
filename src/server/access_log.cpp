#include "server/access_log.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <new>

#include "base/log.h"

namespace nybble::server {
namespace {

constexpr size_t kMaxLoggedMethod = 16;
constexpr size_t kMaxLoggedPath = 128;
constexpr int kClientLeft = 499;  // nginx's status for it

// A pipe that nobody reads would otherwise stop the server, once it is full.
bool log_has_room() {
  pollfd log{STDERR_FILENO, POLLOUT};
  return ::poll(&log, 1, 0) == 1 && log.revents == POLLOUT;
}

std::string access_line(std::string_view method, std::string_view path, const Outcome& outcome) {
  std::string line = fmt::format("{} {} status={}", method.empty() ? "-" : method.substr(0, kMaxLoggedMethod),
                                 path.empty() ? "-" : path.substr(0, kMaxLoggedPath),
                                 outcome.status == 0 ? kClientLeft : outcome.status);
  if (outcome.usage) {
    line += fmt::format(" prompt_tokens={} cached_tokens={} completion_tokens={}", outcome.usage->prompt,
                        outcome.usage->cached, outcome.usage->completion);
  }
  if (outcome.first_token_seconds) line += fmt::format(" ttft_ms={:.1f}", 1e3 * *outcome.first_token_seconds);
  line += fmt::format(" duration_ms={:.1f}", 1e3 * outcome.seconds);
  if (outcome.stream_error != 0) line += fmt::format(" stream_error={}", outcome.stream_error);
  if (!outcome.is_delivered) line += " disconnected=true";
  return line;
}

}  // namespace

void AccessLog::write(std::string_view method, std::string_view path, const Outcome& outcome) {
  const bool is_quiet = std::ranges::find(options_.unlogged_paths, path) != options_.unlogged_paths.end();
  if (!options_.logs_requests || (is_quiet && outcome.status == 200)) return;
  ++dropped_;  // until it is written
  if (!log_has_room()) return;
  try {
    const std::string replica = options_.replica ? fmt::format(" replica={}", *options_.replica) : "";
    log_line("request", access_line(method, path, outcome) + replica);
    if (--dropped_ > 0) notice("{} earlier requests were not logged, for lack of room", dropped_);
    dropped_ = 0;
  } catch (const std::bad_alloc&) {
    return;
  }
}

}  // namespace nybble::server
