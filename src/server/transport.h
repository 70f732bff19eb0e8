#pragma once

// The bytes of one client's socket, in the clear or through TLS. A Connection reads and writes here, and waits on the
// socket itself. No call blocks.

#include "server/tls.h"

// After our header: Asio 1.74 forgets to include <utility>.
#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/post.hpp>

namespace nybble::server {

// TCP, or a Unix socket between the front and a replica.
using Socket = boost::asio::generic::stream_protocol::socket;

// OpenSSL works on the socket directly, and shakes hands within the first reads. Asio's TLS stream would not do: it has
// no write that returns when the socket is full, and cannot notice a client that leaves without taking its bytes.
class Transport {
 public:
  using ErrorCode = boost::system::error_code;
  using executor_type = Socket::executor_type;

  // What a read fails with when a client speaks plain HTTP to TLS. The transport is then in the clear, for the answer.
  static constexpr auto kNotTls = boost::asio::error::no_protocol_option;

  // With no session, it is in the clear.
  Transport(Socket& socket, TlsSession session);

  executor_type get_executor() { return socket_.get_executor(); }

  // As a socket's, for Beast, which reads into a single buffer.
  template <typename Buffers, typename Handler>
  void async_read_some(const Buffers& buffers, Handler handler) {
    const boost::asio::mutable_buffer buffer = *boost::asio::buffer_sequence_begin(buffers);
    if (!session_) return socket_.async_read_some(buffer, std::move(handler));
    const Attempt read = decrypt(buffer);
    if (read.error != boost::asio::error::would_block) {
      boost::asio::post(get_executor(), [read, then = std::move(handler)]() mutable { then(read.error, read.bytes); });
      return;
    }
    socket_.async_wait(read.awaited, [this, buffer, then = std::move(handler)](ErrorCode error) mutable {
      error ? then(error, 0) : async_read_some(buffer, std::move(then));
    });
  }

  // After would_block, the next call must begin with the same bytes.
  size_t write_some(std::string_view bytes, ErrorCode& error);

  enum class Input : uint8_t { kNone, kSome, kEnded };
  // Takes nothing from later reads.
  Input peek();
  // Whether a read has left bytes here, of which the socket no longer knows.
  bool holds_input() const;
  // Tells the client that nothing more will come.
  void end_output();

 private:
  struct Attempt {
    size_t bytes = 0;
    ErrorCode error;
    Socket::wait_type awaited = Socket::wait_read;  // after would_block
  };

  Attempt decrypt(boost::asio::mutable_buffer buffer);
  // Of a call to OpenSSL that has just returned `result`.
  Attempt outcome(int result, size_t bytes) const;

  Socket& socket_;
  TlsSession session_;
};

}  // namespace nybble::server
