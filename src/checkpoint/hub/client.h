#pragma once

// The HTTP client for the Hugging Face hub, over libcurl, with retries and resumed downloads. hub.cpp looks files up
// through it, and the cache stores what it delivers.

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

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
};

// Speaks to one repository. It asks for files by name, since some mirrors cannot list them.
class Client {
 public:
  // Takes the bytes that stand at an offset in the file.
  using Sink = FunctionRef<void(uint64_t, std::string_view)>;

  Client(std::string id, HubOptions options);

  // Nothing if the repository has no such file.
  std::optional<RemoteFile> find(const std::string& revision, const std::string& name);

  // Delivers the file from `offset`, or from earlier if the server cannot resume. A broken connection is taken up
  // again at once if it gained something. False if the server's bytes turn out not to be of the announced size.
  bool download(const RemoteFile& file, uint64_t offset, Sink sink);

 private:
  struct Reply {
    long status = 0;
    std::string failure;                         // why the exchange broke off, if it did
    std::map<std::string, std::string> headers;  // over all redirects; the first of a name counts
    bool may_pass = false;                       // the same request may succeed later
    double asked_wait = 0;                       // seconds, by the server
  };
  using Body = FunctionRef<bool(std::string_view)>;  // false stops the transfer

  // A GET from `offset` on, or a HEAD if there is no `body`.
  Reply request(const std::string& revision, const std::string& name, uint64_t offset = 0, const Body* body = nullptr);
  // Waits and returns true if the request should be tried again, after `retries` attempts with no progress.
  bool back_off(const Reply& reply, const std::string& name, int retries) const;
  void check(Reply& reply, const std::string& revision, const std::string& name) const;

  std::string id_;
  HubOptions options_;
  std::unique_ptr<void, void (*)(void*)> curl_;
  bool has_answered_ = false;
};

}  // namespace nybble::hub
