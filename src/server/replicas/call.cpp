#include "server/replicas/call.h"

#include <fmt/core.h>

#include <array>
#include <boost/asio/io_context.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <limits>

namespace nybble::server {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using ErrorCode = boost::system::error_code;

constexpr size_t kReadBytes = 16 << 10;

class BeastCall : public Call, public std::enable_shared_from_this<BeastCall> {
 public:
  BeastCall(asio::io_context& io, Descriptor socket, Listener listener)
      : socket_(io, asio::local::stream_protocol(), socket.get()), timer_(io), listener_(std::move(listener)) {
    socket.release();
    input_.reserve(kReadBytes);
    parser_.body_limit(std::numeric_limits<uint64_t>::max());
  }

  void send(HttpRequest request) {
    body_ = std::move(request.body);
    head_ = fmt::format("{} {} HTTP/1.1\r\nContent-Length: {}\r\n\r\n", request.method, request.path, body_.size());
    // A replica that refuses a request may not read all of it, so its answer counts even if this fails.
    asio::async_write(socket_, std::array{asio::buffer(head_), asio::buffer(body_)},
                      [this, self = shared_from_this()](ErrorCode, size_t) {
                        std::string().swap(body_);
                        read();
                      });
  }

  void break_after(double seconds) {
    timer_.expires_after(std::chrono::milliseconds(static_cast<int64_t>(seconds * 1e3)));
    timer_.async_wait([weak = weak_from_this()](ErrorCode error) {
      if (const std::shared_ptr<BeastCall> self = weak.lock(); self && !error) self->socket_.close(error);
    });
  }

  void cancel() override {
    is_cancelled_ = true;
    ErrorCode ignored;
    socket_.close(ignored);
  }

 private:
  void read() {
    http::async_read_some(socket_, input_, parser_,
                          [this, self = shared_from_this()](ErrorCode error, size_t) { take(error); });
  }

  void take(ErrorCode error) {
    if (is_cancelled_) return;
    if (!has_head_ && parser_.is_header_done()) take_head();
    std::string& part = parser_.get().body();
    // Beast reserves a whole body at once, and so it is not copied.
    if (answer_.streams) answer_.body += std::exchange(part, {});
    if (!answer_.streams && parser_.is_done()) answer_.body = std::move(part);
    if (parser_.is_done()) answer_.state = Answer::State::kComplete;
    if (error) answer_.state = Answer::State::kBroken;
    const bool is_open = answer_.state == Answer::State::kOpen;
    const bool is_wanted = (is_open && !has_head_) || listener_(answer_);
    if (is_open && is_wanted && !is_cancelled_) read();
  }

  void take_head() {
    has_head_ = true;
    parser_.eager(true);
    answer_.streams = parser_.chunked();
    answer_.length = parser_.content_length().value_or(0);
    answer_.head.status = static_cast<int>(parser_.get().result_int());
    for (const auto& field : parser_.get()) {
      using enum http::field;
      const http::field name = field.name();
      if (name == content_type) {
        answer_.head.content_type = std::string(field.value());
      } else if (name != connection && name != content_length && name != transfer_encoding) {
        answer_.head.headers.emplace_back(std::string(field.name_string()), std::string(field.value()));
      }
    }
  }

  asio::local::stream_protocol::socket socket_;
  asio::steady_timer timer_;
  Listener listener_;
  std::string head_;
  std::string body_;
  boost::beast::flat_buffer input_;
  http::response_parser<http::string_body> parser_;
  Answer answer_;
  bool has_head_ = false;
  bool is_cancelled_ = false;
};

}  // namespace

std::weak_ptr<Call> start_call(HttpServer& http, Descriptor socket, HttpRequest request, std::optional<double> seconds,
                               Call::Listener listener) {
  const auto call = std::make_shared<BeastCall>(http.io(), std::move(socket), std::move(listener));
  if (seconds) call->break_after(*seconds);
  call->send(std::move(request));
  return call;
}

}  // namespace nybble::server
