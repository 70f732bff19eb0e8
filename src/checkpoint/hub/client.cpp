#include "checkpoint/hub/client.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <exception>

#include "base/error.h"
#include "base/interruption.h"
#include "base/log.h"
#include "base/strings.h"

namespace nybble::hub {
namespace {

constexpr int kMaxRedirects = 10;
constexpr int kConnectSeconds = 15;
constexpr std::array kPassingStatuses = {408, 429, 500, 502, 503, 504};
constexpr uint64_t kMaxFileBytes = uint64_t{1} << 50;  // so that sizes can be added up

std::string url_encode(std::string_view text) {
  const std::unique_ptr<char, void (*)(void*)> encoded(
      curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), curl_free);
  return encoded.get();
}

std::optional<uint64_t> leading_number(std::string_view text) {
  uint64_t value = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc()) return std::nullopt;
  return value;
}

// Of the latest response; empty if it has none.
std::string header(CURL* curl, const char* name) {
  curl_header* found = nullptr;
  return curl_easy_header(curl, name, 0, CURLH_HEADER, -1, &found) == CURLHE_OK ? found->value : "";
}

long status_of(CURL* curl) {
  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  return status;
}

// Hands the body of a successful response on, and keeps exceptions out of libcurl's frames.
struct Receiver {
  CURL* curl;
  const FunctionRef<bool(std::string_view)>* body;
  std::exception_ptr error;

  static size_t receive(char* data, size_t /*one*/, size_t size, void* context) {
    auto& self = *static_cast<Receiver*>(context);
    try {
      const bool wanted = self.body != nullptr && status_of(self.curl) / 100 == 2 && size > 0;
      return !wanted || (*self.body)({data, size}) ? size : 0;
    } catch (...) {
      self.error = std::current_exception();
      return 0;
    }
  }

  // Comes at least once a second, also while nothing arrives.
  static int poll(void* context, curl_off_t /*total*/, curl_off_t /*done*/, curl_off_t /*total*/, curl_off_t /*sent*/) {
    try {
      Interruption::check();
      return 0;
    } catch (...) {
      static_cast<Receiver*>(context)->error = std::current_exception();
      return 1;
    }
  }
};

bool may_pass(CURLcode code) {
  constexpr std::array kCodes = {
      CURLE_COULDNT_RESOLVE_PROXY, CURLE_COULDNT_RESOLVE_HOST, CURLE_COULDNT_CONNECT,    CURLE_HTTP2,
      CURLE_HTTP2_STREAM,          CURLE_PARTIAL_FILE,         CURLE_OPERATION_TIMEDOUT, CURLE_SSL_CONNECT_ERROR,
      CURLE_GOT_NOTHING,           CURLE_SEND_ERROR,           CURLE_RECV_ERROR};
  return std::ranges::count(kCodes, code) > 0;
}

std::string explain_failure(CURLcode code) {
  const bool is_of_trust = code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
  return fmt::format("{}{}", curl_easy_strerror(code),
                     is_of_trust ? "; install ca-certificates, or set SSL_CERT_FILE to a file of those to trust" : "");
}

// The hub writes its limit as `RateLimit: "resolvers";r=0;t=55`.
double asked_wait(CURL* curl) {
  const std::string limit = header(curl, "ratelimit");
  if (const size_t at = limit.find("t="); status_of(curl) == 429 && at != std::string::npos)
    return static_cast<double>(leading_number(limit.substr(at + 2)).value_or(0));
  curl_off_t seconds = 0;
  curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &seconds);
  return static_cast<double>(seconds);
}

// Where the latest response's body starts in a file of `size` bytes. Nothing if it says that it is of another file,
// as a proxy's log-in page would.
std::optional<uint64_t> body_offset(CURL* curl, uint64_t size) {
  if (status_of(curl) == 200 && leading_number(header(curl, "content-length")).value_or(size) == size) return 0;
  const std::string range = header(curl, "content-range");
  if (!range.starts_with("bytes ") || !range.ends_with(fmt::format("/{}", size))) return std::nullopt;
  return leading_number(range.substr(6));
}

}  // namespace

bool is_hash(std::string_view text) {
  return text.size() >= 32 && text.size() <= 128 &&
         std::ranges::all_of(text, [](unsigned char c) { return std::isxdigit(c) || c == '-'; });
}

Client::Client(std::string id, HubOptions options, bool has_answered)
    : id_(std::move(id)),
      options_(std::move(options)),
      curl_(curl_easy_init(), curl_easy_cleanup),
      has_answered_(has_answered) {
  if (!curl_) fail("cannot start libcurl");
  while (options_.endpoint.ends_with('/')) options_.endpoint.pop_back();
  const bool secure = ascii_lower(options_.endpoint).starts_with("https://");
  if (!secure && !ascii_lower(options_.endpoint).starts_with("http://")) {
    fail("HF_ENDPOINT must start with https:// or http://, but is '{}'", options_.endpoint);
  }
  CURL* curl = curl_.get();
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, secure ? "https" : "http,https");
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "nybble");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, long{std::min(kConnectSeconds, options_.timeout_seconds)});
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, long{options_.timeout_seconds});
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 1L << 19);
  curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, Receiver::receive);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, Receiver::poll);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  options_.certificates.apply_to(curl);
}

std::string Client::url_of(const std::string& revision, const std::string& name) const {
  return fmt::format("{}/{}/resolve/{}/{}", options_.endpoint, id_, url_encode(revision), url_encode(name));
}

Client::Reply Client::request(std::string url, const std::string& range, const Body* body) {
  CURL* curl = curl_.get();
  Receiver receiver{curl, body};
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &receiver);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &receiver);
  curl_easy_setopt(curl, body != nullptr ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
  curl_easy_setopt(curl, CURLOPT_RANGE, range.empty() ? nullptr : range.c_str());

  const std::string& hub = options_.endpoint;
  const std::string origin = hub.substr(0, hub.find('/', hub.find("//") + 2)) + "/";
  Reply reply;
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    const bool send_token = !options_.token.empty() && url.starts_with(origin);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, send_token ? options_.token.c_str() : nullptr);
    curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
    const CURLcode code = curl_easy_perform(curl);
    has_answered_ |= status_of(curl) != 0;
    if (receiver.error) std::rethrow_exception(receiver.error);
    if (code != CURLE_OK) return {.failure = explain_failure(code), .may_pass = may_pass(code)};

    reply.status = status_of(curl);
    for (const char* key : {"x-repo-commit", "x-linked-etag", "x-linked-size", "x-error-code", "x-error-message"}) {
      if (reply.headers[key].empty()) reply.headers[key] = header(curl, key);
    }
    const char* next = nullptr;
    curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &next);
    // The redirect to a large file's storage describes that file.
    if (next == nullptr || (body == nullptr && !reply.headers["x-linked-size"].empty())) {
      for (const char* key : {"etag", "content-length"}) reply.headers[key] = header(curl, key);
      if (next != nullptr) {
        reply.status = 200;
        reply.location = next;
      }
      reply.may_pass = std::ranges::count(kPassingStatuses, reply.status) > 0;
      reply.asked_wait = asked_wait(curl);
      return reply;
    }
    url = next;
  }
  return {.failure = "too many redirects"};
}

bool Client::back_off(const Reply& reply, const std::string& name, int retries) const {
  constexpr double kLongestWait = 300;  // the window of the hub's rate limits
  // A host that has never answered is more likely out of reach than busy.
  const int most = has_answered_ ? options_.retries : std::min(options_.retries, 1);
  if (!reply.may_pass || retries >= most || reply.asked_wait > kLongestWait) return false;
  const double seconds = std::max(reply.asked_wait, options_.first_wait_seconds * (1 << retries));
  if (has_answered_) {
    notice("asking for {} again in {:g} s, after: {}", name, seconds,
           reply.failure.empty() ? fmt::format("HTTP status {}", reply.status) : reply.failure);
  }
  Interruption::sleep(seconds);
  return true;
}

void Client::check(Reply& reply, const std::string& revision, const std::string& name) const {
  const std::string& host = options_.endpoint;
  if (!reply.failure.empty()) fail("cannot download {} of {} from {}: {}", name, id_, host, reply.failure);
  if (reply.status / 100 == 2) return;
  const std::string& code = reply.headers["x-error-code"];
  const std::string& message = reply.headers["x-error-message"];
  const char* token = options_.token.empty() ? "set HF_TOKEN" : "check that your token (HF_TOKEN) gives access";
  if (code == "GatedRepo") fail("{} is gated: accept its terms at {}/{} and {}", id_, host, id_, token);
  if (code == "RevisionNotFound") fail("{} has no revision '{}'", id_, revision);
  if (code == "RepoNotFound" || (reply.status == 401 && !message.starts_with("Invalid credentials"))) {
    fail("{} is neither a directory nor a model at {}; if it is private, {}", id_, host, token);
  }
  fail("cannot download {} of {} from {}: HTTP status {}{}{}", name, id_, host, reply.status,
       message.empty() ? "" : ", ", message.substr(0, 200));
}

std::optional<RemoteFile> Client::find(const std::string& revision, const std::string& name) {
  Reply reply = request(url_of(revision, name));
  for (int retries = 0; back_off(reply, name, retries); ++retries) reply = request(url_of(revision, name));
  const std::string& code = reply.headers["x-error-code"];
  if (reply.status == 404 && (code.empty() || code == "EntryNotFound")) return std::nullopt;
  check(reply, revision, name);

  const auto either = [&](const char* linked, const char* own) {
    return reply.headers[reply.headers[linked].empty() ? own : linked];
  };
  std::string etag = either("x-linked-etag", "etag");
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  const std::string& commit = reply.headers["x-repo-commit"];
  const std::optional<uint64_t> size = leading_number(either("x-linked-size", "content-length"));
  const bool sized = size && *size <= kMaxFileBytes;
  const char* lacking = !is_hash(commit) ? "commit" : !is_hash(etag) ? "etag" : !sized ? "size" : nullptr;
  if (lacking != nullptr) fail("{} gave no valid {} for {} of {}", options_.endpoint, lacking, name, id_);
  return RemoteFile{name, commit, etag, *size, reply.location};
}

// The hub limits how often it is asked, so the thousands of ranges of a model go straight to its storage while they
// may.
Client::Reply Client::request_bytes(const RemoteFile& file, uint64_t offset, uint64_t end, Body body) {
  std::string range;
  if (end < file.size) range = fmt::format("{}-{}", offset, end - 1);
  if (end == file.size && offset > 0) range = fmt::format("{}-", offset);
  if (!file.location.empty() && file.location != refused_location_) {
    Reply reply = request(file.location, range, &body);
    if (reply.status / 100 != 4 || reply.may_pass) return reply;
    refused_location_ = file.location;
  }
  return request(url_of(file.commit, file.name), range, &body);
}

std::optional<uint64_t> Client::download(const RemoteFile& file, uint64_t offset, uint64_t end, Sink sink) {
  for (int retries = 0; offset < end;) {
    std::optional<uint64_t> position;
    bool overlong = false;
    const auto receive = [&](std::string_view bytes) {
      if (!position) {
        position = body_offset(curl_.get(), file.size);
        if (!position || *position > offset) {
          fail("{} sent something other than the {} bytes of {}", options_.endpoint, file.size, file.name);
        }
      }
      overlong = bytes.size() > file.size - *position;
      if (overlong) return false;
      sink(*position, bytes);
      *position += bytes.size();
      return true;
    };
    Reply reply = request_bytes(file, offset, end, receive);
    if (overlong) return std::nullopt;
    if (!reply.failure.empty() && position.value_or(0) > offset) {
      offset = *position;
      retries = 0;
    } else if (!back_off(reply, file.name, retries++)) {
      if (file.size > options_.xet_bytes && reply.status >= 400 && !reply.may_pass)
        throw NeedsXet(fmt::format("HTTP status {} for {}", reply.status, file.name));
      check(reply, file.commit, file.name);
      return position >= end ? position : std::nullopt;
    }
  }
  return offset;
}

}  // namespace nybble::hub
