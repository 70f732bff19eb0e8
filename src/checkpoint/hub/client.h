#pragma once

// The HTTP client for the Hugging Face hub, over libcurl, with retries and resumed downloads. The Downloader has one
// for each connection.

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/function_ref.h"
#include "checkpoint/hub/hub.h"

namespace nybble::hub {

// Whether this is a commit hash or an etag, and so safe as a file name.
bool is_hash(std::string_view text);

struct RemoteFile {
  std::string name;
  std::string commit;
  std::string etag;
  uint64_t size = 0;
  std::string location;  // where the hub has sent us for its bytes, if it has; such an address expires
};

// The server has refused a file of more than HubOptions::xet_bytes.
class NeedsXet : public Error {
 public:
  using Error::Error;
};

// Speaks to one repository. It asks for files by name, since some mirrors cannot list them.
class Client {
 public:
  // Takes the bytes that stand at an offset in the file.
  using Sink = FunctionRef<void(uint64_t, std::string_view)>;

  // `has_answered` says that the endpoint is known to be within reach.
  Client(std::string id, HubOptions options, bool has_answered);

  // Nothing if the repository has no such file.
  std::optional<RemoteFile> find(const std::string& revision, const std::string& name);

  // Delivers the file from `offset` to `end`, or more of it if the server knows no ranges. A broken connection is taken
  // up again at once if it gained something. Returns where the bytes ended, or nothing if they turn out not to be of
  // the announced size.
  std::optional<uint64_t> download(const RemoteFile& file, uint64_t offset, uint64_t end, Sink sink);

 private:
  struct Reply {
    long status = 0;
    std::string failure;                         // why the exchange broke off, if it did
    std::map<std::string, std::string> headers;  // over all redirects; the first of a name counts
    std::string location;                        // the redirect that a HEAD did not follow
    bool may_pass = false;                       // the same request may succeed later
    double asked_wait = 0;                       // seconds, by the server
  };
  using Body = FunctionRef<bool(std::string_view)>;  // false stops the transfer

  std::string url_of(const std::string& revision, const std::string& name) const;
  // A GET of a range such as "0-99", or of all if that is empty. With no `body`, a HEAD.
  Reply request(std::string url, const std::string& range = "", const Body* body = nullptr);
  Reply request_bytes(const RemoteFile& file, uint64_t offset, uint64_t end, Body body);
  // Waits and returns true if the request should be tried again, after `retries` attempts with no progress.
  bool back_off(const Reply& reply, const std::string& name, int retries) const;
  void check(Reply& reply, const std::string& revision, const std::string& name) const;

  std::string id_;
  HubOptions options_;
  std::unique_ptr<void, void (*)(void*)> curl_;
  bool has_answered_;
  std::string refused_location_;
};

}  // namespace nybble::hub
