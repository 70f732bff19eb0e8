#pragma once

// The server's side of TLS, over OpenSSL: its certificate, its key and what it asks of clients. HttpServer keeps one
// TlsContext, and takes a session from it for the Transport of each connection.

#include <filesystem>
#include <memory>
#include <vector>

#include "base/stopwatch.h"
#include "server/options.h"

struct ssl_ctx_st;
struct ssl_st;

namespace nybble::server {

struct FreeTls {
  void operator()(ssl_ctx_st* context) const;
  void operator()(ssl_st* session) const;
};

using TlsSession = std::unique_ptr<ssl_st, FreeTls>;

class TlsContext {
 public:
  // Fails, naming the flag and the file, unless clients could connect.
  explicit TlsContext(TlsOptions options);

  TlsSession new_session() const;
  // With --enable-ssl-refresh, reads the files again if they have changed. Open sessions keep what they began with,
  // and so do new ones while the files are unusable. It looks once a second, however often it is called.
  void refresh();

 private:
  using Stamps = std::vector<std::filesystem::file_time_type>;

  Stamps stamps() const;

  TlsOptions options_;
  Stamps stamps_;
  Stopwatch since_look_;
  std::unique_ptr<ssl_ctx_st, FreeTls> context_;
};

}  // namespace nybble::server
