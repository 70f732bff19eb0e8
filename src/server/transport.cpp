#include "server/transport.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

namespace nybble::server {

namespace asio = boost::asio;

Transport::Transport(Socket& socket, TlsSession session) : socket_(socket), session_(std::move(session)) {
  if (!session_) return;
  if (SSL_set_fd(session_.get(), socket.native_handle()) != 1) throw std::bad_alloc();
  SSL_set_accept_state(session_.get());
}

// OpenSSL's errors belong to the thread, so one that stayed would be taken for the next connection's.
Transport::Attempt Transport::outcome(int result, size_t bytes) const {
  if (result == 1) return {.bytes = bytes};
  const int kind = SSL_get_error(session_.get(), result);
  const bool is_http = kind == SSL_ERROR_SSL && ERR_GET_REASON(ERR_peek_error()) == SSL_R_HTTP_REQUEST;
  ERR_clear_error();
  if (is_http) return {.error = kNotTls};
  if (kind == SSL_ERROR_WANT_READ) return {.error = asio::error::would_block};
  if (kind == SSL_ERROR_WANT_WRITE) return {.error = asio::error::would_block, .awaited = Socket::wait_write};
  if (kind == SSL_ERROR_ZERO_RETURN) return {.error = asio::error::eof};
  return {.error = asio::error::connection_reset};
}

Transport::Attempt Transport::decrypt(asio::mutable_buffer buffer) {
  // The number of a closed socket may already be another client's.
  if (!socket_.is_open()) return {.error = asio::error::bad_descriptor};
  if (buffer.size() == 0) return {};
  size_t count = 0;
  const int result = SSL_read_ex(session_.get(), buffer.data(), buffer.size(), &count);
  const Attempt read = outcome(result, count);
  if (read.error == kNotTls) session_.reset();
  return read;
}

size_t Transport::write_some(std::string_view bytes, ErrorCode& error) {
  if (!session_ || !socket_.is_open()) return socket_.write_some(asio::buffer(bytes), error);
  size_t count = 0;
  const int result = SSL_write_ex(session_.get(), bytes.data(), bytes.size(), &count);
  const Attempt write = outcome(result, count);
  error = write.error;
  return write.bytes;
}

Transport::Input Transport::peek() {
  if (!socket_.is_open()) return Input::kEnded;
  char byte = 0;
  if (!session_) {
    const ssize_t count = ::recv(socket_.native_handle(), &byte, 1, MSG_PEEK | MSG_DONTWAIT);
    if (count > 0) return Input::kSome;
    return count < 0 && errno == EAGAIN ? Input::kNone : Input::kEnded;
  }
  size_t count = 0;
  const Attempt look = outcome(SSL_peek_ex(session_.get(), &byte, 1, &count), 1);
  if (!look.error) return Input::kSome;
  if (look.error != asio::error::would_block) return Input::kEnded;
  // Input that OpenSSL will not take before it can write would wake the caller again at once.
  return look.awaited == Socket::wait_read ? Input::kNone : Input::kSome;
}

bool Transport::holds_input() const { return session_ && SSL_pending(session_.get()) > 0; }

void Transport::end_output() {
  if (session_ && socket_.is_open()) {
    SSL_shutdown(session_.get());
    ERR_clear_error();
  }
  ErrorCode ignored;
  socket_.shutdown(Socket::shutdown_send, ignored);
}

}  // namespace nybble::server
