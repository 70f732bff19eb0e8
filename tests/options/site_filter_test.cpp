// What depends on the address that a server listens on. test_access.py has the rest, with a real server on loopback.

#include <gtest/gtest.h>

#include "options/launch_line.h"
#include "server/access.h"

namespace nybble::test {
namespace {

int status_at(const char* url, const std::string& flags, const server::Headers& headers) {
  const server::Options options = parse("m " + flags).http;
  const auto refusal = server::SiteFilter(options, url).refusal({.method = "GET", .path = "/", .headers = headers});
  return refusal ? refusal->status : 200;
}

TEST(SiteFilter, EveryLoopbackAddressChecksTheHost) {
  for (const char* url : {"http://127.0.1.1:80", "http://[::1]:8000", "http://[::ffff:127.0.0.1]:8000"}) {
    EXPECT_EQ(status_at(url, "", {{"host", "other.test"}}), 403) << url;
    EXPECT_EQ(status_at(url, "--host Box", {{"host", "box:8000"}}), 200) << url;
  }
}

TEST(SiteFilter, OtherAddressesCheckTheHostOnlyIfNamesAreListed) {
  for (const char* url : {"http://0.0.0.0:8000", "http://[::]:8000", "http://192.0.2.1:8000"}) {
    EXPECT_EQ(status_at(url, "", {{"host", "box:8000"}, {"origin", "http://box:8000"}}), 200) << url;
    EXPECT_EQ(status_at(url, "", {{"host", "box:8000"}, {"origin", "http://other.test"}}), 403) << url;
    EXPECT_EQ(status_at(url, "--allowed-hosts box", {{"host", "box:8000"}}), 200) << url;
    EXPECT_EQ(status_at(url, "--allowed-hosts box", {{"host", "other.test"}}), 403) << url;
  }
}

}  // namespace
}  // namespace nybble::test
