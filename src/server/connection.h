#pragma once

// One client's HTTP/1.1 connection, over Boost.Beast: limits, time-outs, keep-alive and chunked streams. http.cpp
// starts one for each socket that it accepts.

#include "server/http.h"
#include "server/transport.h"

namespace nybble::server {

// Reads a request, lets the handler answer it, and starts again. It lives as long as it waits for something.
class Connection : public Exchange {
 public:
  virtual bool owes_response() const = 0;
  // The handler lets go of an exchange without an answer only when it has no memory for one.
  virtual void close_if_orphaned() = 0;
};

std::shared_ptr<Connection> start_connection(Socket socket, TlsSession tls, HttpHandler& handler,
                                             double header_seconds);

}  // namespace nybble::server
