// Downloads a request's picture or sound with libcurl. The host that is checked is the one that libcurl's own parser
// finds, and the parsed URL is what it gets, so the two cannot differ.

#include <curl/curl.h>

#include <algorithm>
#include <exception>
#include <memory>

#include "base/certificates.h"
#include "base/error.h"
#include "base/interruption.h"
#include "base/stopwatch.h"
#include "base/strings.h"
#include "media/source.h"

namespace nybble {
namespace {

constexpr int kMaxRedirects = 5;
constexpr double kFetchSeconds = 10;  // over all redirects

using ParsedUrl = std::unique_ptr<CURLU, decltype(&curl_url_cleanup)>;

std::string part_of(const ParsedUrl& url, CURLUPart part) {
  char* text = nullptr;
  if (curl_url_get(url.get(), part, &text, 0) != CURLUE_OK) return "";
  return ascii_lower(std::unique_ptr<char, decltype(&curl_free)>(text, curl_free).get());
}

ParsedUrl allowed_url(const std::string& text, const std::vector<std::string>& domains, bool is_redirect) {
  const char* subject = is_redirect ? "the URL redirects to one that" : "the URL";
  ParsedUrl url(curl_url(), curl_url_cleanup);
  if (!url) throw std::bad_alloc();
  if (text.find('\0') != std::string::npos || curl_url_set(url.get(), CURLUPART_URL, text.c_str(), 0) != CURLUE_OK)
    fail("{} is malformed", subject);
  if (const std::string scheme = part_of(url, CURLUPART_SCHEME); scheme != "http" && scheme != "https")
    fail("{} is not HTTP", subject);
  const std::string host = part_of(url, CURLUPART_HOST);
  if (std::ranges::count(domains, host, ascii_lower) == 0) {
    fail("{} has the host {:.200}, which is not among --allowed-media-domains; send the data inline", subject,
         escape_controls(host));
  }
  return url;
}

// Exceptions must not pass through libcurl, so its callbacks keep them here.
struct Download {
  bool attempt(FunctionRef<void()> work) {
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    return failure == nullptr;
  }

  static size_t take(const char* data, size_t /*one*/, size_t count, void* self) {
    Download& own = *static_cast<Download*>(self);
    const auto append = [&] {
      if (own.body.size() + count > kMaxMediaBytes) fail("the file is larger than {} MiB", kMaxMediaBytes >> 20);
      own.body.append(data, count);
    };
    return own.attempt(append) ? count : 0;
  }

  static int poll(void* self, curl_off_t /*all*/, curl_off_t /*got*/, curl_off_t /*to_send*/, curl_off_t /*sent*/) {
    return static_cast<Download*>(self)->attempt([] { Interruption::check(); }) ? 0 : 1;
  }

  std::string body;
  std::exception_ptr failure;
};

}  // namespace

std::string fetch_media(const std::string& url, const std::vector<std::string>& domains) {
  const Stopwatch clock;
  std::string next = url;
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    const ParsedUrl parsed = allowed_url(next, domains, redirects > 0);
    const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> owner(curl_easy_init(), curl_easy_cleanup);
    CURL* curl = owner.get();
    if (curl == nullptr) throw std::bad_alloc();
    Download download;
    curl_easy_setopt(curl, CURLOPT_CURLU, parsed.get());
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "nybble");
    curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS,
                     std::max(1L, static_cast<long>(1e3 * (kFetchSeconds - clock.seconds()))));
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, Download::take);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &download);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, Download::poll);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &download);
    Certificates::find().apply_to(curl);
    const CURLcode result = curl_easy_perform(curl);
    if (download.failure) std::rethrow_exception(download.failure);
    if (result != CURLE_OK) fail("the URL cannot be fetched: {}", curl_easy_strerror(result));
    long status = 0;
    const char* location = nullptr;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &location);
    if (status == 200) return std::move(download.body);
    if (location == nullptr) fail("the URL cannot be fetched: its server answers {}", status);
    next = location;
  }
  fail("the URL redirects more than {} times", kMaxRedirects);
}

}  // namespace nybble
