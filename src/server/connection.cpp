#include "server/connection.h"

#include <algorithm>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http.hpp>
#include <sstream>

#include "base/stopwatch.h"
#include "base/strings.h"
#include "server/json_response.h"

namespace nybble::server {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using ErrorCode = boost::system::error_code;

constexpr double kIdleSeconds = 75;
constexpr double kTransferSeconds = 60;  // for a whole body to come, or for some of a response to go
constexpr double kLingerSeconds = 2;
constexpr size_t kBytesPerTurn = 1 << 20;  // written to one socket before the others get theirs
constexpr size_t kReadBytes = 64 << 10;

std::chrono::microseconds duration_of(double seconds) {
  return std::chrono::microseconds(static_cast<int64_t>(std::min(seconds, 1e9) * 1e6));
}

class BeastConnection : public Connection, public std::enable_shared_from_this<BeastConnection> {
  // A callback that keeps the connection alive, and closes it if `work` throws. Nothing else would wake it again.
  auto guarded(auto work) {
    return [this, self = shared_from_this(), work](auto... arguments) -> void {
      try {
        work(arguments...);
      } catch (const std::exception&) {
        close();
        throw;
      }
    };
  }

 public:
  BeastConnection(Socket socket, TlsSession tls, HttpHandler& handler, double header_seconds)
      : socket_(std::move(socket)),
        transport_(socket_, std::move(tls)),
        timer_(socket_.get_executor()),
        handler_(handler),
        header_seconds_(header_seconds),
        body_claim_(handler.memory()),
        backlog_claim_(handler.memory()) {}

  void read_header() {
    request_ = {};
    parser_.emplace();
    parser_->header_limit(kMaxHeaderBytes);
    parser_->body_limit(kMaxBodyBytes);
    cancel_after(header_seconds_);
    http::async_read_header(transport_, input_, *parser_, guarded([this](ErrorCode error, size_t bytes) {
                              // The parser's own limit is for each line, or each read.
                              screen(!error && bytes > kMaxHeaderBytes ? http::error::header_limit : error);
                            }));
  }

  bool owes_response() const override { return is_open_; }
  void close_if_orphaned() override {
    if (is_open_ && !answered_ && handle_.expired()) close();
  }

  HttpRequest& request() override { return request_; }

  void respond(HttpResponse response) override {
    if (streams_) return close_later();
    SharedText text = header_text(response, response.body.size());
    if (request_.method != "HEAD") text.join(response.body);
    send(text);
    outcome_.status = response.status;
    answered_ = true;
  }

  void succeed(SharedText json) override { respond({200, "application/json", std::move(json)}); }
  void fail(const RequestError& error) override { respond(error_response(request_, ApiError(error))); }

  void begin_stream() override {
    keep_alive_ = keep_alive_ && chunked_;
    send(header_text({.content_type = "text/event-stream; charset=utf-8",
                      .headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}}},
                     std::nullopt));
    streams_ = true;
    outcome_.status = 200;
  }

  void write(const SharedText& events) override {
    if (events.empty()) return;
    send(chunked_ ? SharedText(fmt::format("{:x}\r\n", events.size())).join(events).add("\r\n") : events);
  }

  void end_stream() override {
    send(chunked_ ? "0\r\n\r\n" : "");
    answered_ = true;
  }

  void note_usage(const Usage& usage, std::optional<double> first_token_seconds) override {
    outcome_.usage = usage;
    outcome_.first_token_seconds = first_token_seconds;
  }
  void note_stream_error(const RequestError& error) override { outcome_.stream_error = ApiError(error).status(); }

  void hold(MemoryClaim claim) override { job_claim_ = std::move(claim); }

  // What the socket would take at once costs nothing, however large it is.
  void require_keeping_up() override {
    const size_t waiting = is_blocked_ ? backlog_.size() : 0;
    backlog_claim_.resize(waiting - std::min<uint64_t>(waiting, job_claim_.bytes()),
                          "the events that the client has not read");
  }

  MemoryClaim take_body_claim() override { return std::exchange(body_claim_, MemoryClaim(handler_.memory())); }

  bool has_left() const override { return !socket_.is_open(); }
  void on_leave(std::function<void()> callback) override { on_leave_ = std::move(callback); }

 private:
  // Whatever the socket is waiting for then ends in operation_aborted.
  void cancel_after(double seconds) {
    timer_.expires_after(duration_of(seconds));
    timer_.async_wait([weak = weak_from_this()](ErrorCode error) {
      const std::shared_ptr<BeastConnection> self = weak.lock();
      if (self && !error && self->timer_.expiry() <= asio::steady_timer::clock_type::now()) self->socket_.cancel(error);
    });
  }
  void stop_timer() { timer_.expires_at(asio::steady_timer::time_point::max()); }

  // Empty until the request's first line has come.
  std::string parsed_path() const {
    const std::string target(parser_->get().target());
    return target.substr(0, target.find('?'));
  }

  void screen(ErrorCode error) {
    arrival_ = {};
    if (error) return refuse(error);
    const auto& head = parser_->get();
    request_ = {std::string(head.method_string()), parsed_path()};
    for (const auto& field : head)
      request_.headers.emplace_back(ascii_lower(std::string(field.name_string())), std::string(field.value()));
    chunked_ = head.version() >= 11;
    keep_alive_ = head.keep_alive();
    if (std::optional<HttpResponse> early = handler_.screen(request_)) {
      keep_alive_ = keep_alive_ && parser_->is_done();
      open_exchange();
      return respond(std::move(*early));
    }
    if (ascii_lower(request_.header("expect")) == "100-continue") send("HTTP/1.1 100 Continue\r\n\r\n");
    cancel_after(kTransferSeconds);
    parser_->eager(true);
    read_body();
  }

  // A body counts as it arrives: its declared length would let a client take the budget without sending anything.
  void read_body() {
    try {
      body_claim_.resize(parser_->get().body().size(), "the body");
    } catch (const RequestError& error) {
      keep_alive_ = false;
      parser_.reset();
      open_exchange();
      return fail(error);
    }
    if (parser_->is_done()) return dispatch();
    if (timer_.expiry() <= asio::steady_timer::clock_type::now()) return refuse(asio::error::operation_aborted);
    if (parser_->content_length_remaining().value_or(0) >= kReadBytes) input_.reserve(kReadBytes);
    http::async_read_some(transport_, input_, *parser_,
                          guarded([this](ErrorCode error, size_t) { error ? refuse(error) : read_body(); }));
  }

  void dispatch() {
    request_.body = std::move(parser_->get().body());
    parser_.reset();
    open_exchange();
    watch();
    const auto handle = std::make_shared<std::shared_ptr<Connection>>(shared_from_this());
    handle_ = handle;
    handler_.handle({handle, this});
  }

  void refuse(ErrorCode error) {
    const bool late = error == asio::error::operation_aborted && parser_->got_some();
    const bool malformed =
        error.category() == make_error_code(http::error::bad_method).category() && error != http::error::end_of_stream;
    const bool is_plain = error == Transport::kNotTls;
    if (!late && !malformed && !is_plain) return close();
    request_.path = parsed_path();
    keep_alive_ = false;
    open_exchange();
    if (is_plain) return respond(error_response(request_, ApiError(400, "this port speaks TLS: use https://")));
    if (late) return respond(error_response(request_, ApiError(408, "the request did not arrive in time")));
    if (error == http::error::body_limit)
      return respond(
          error_response(request_, ApiError(413, fmt::format("the body is larger than {} MiB", kMaxBodyBytes >> 20))));
    if (error == http::error::header_limit)
      return respond(error_response(
          request_, ApiError(431, fmt::format("the headers are larger than {} KiB", kMaxHeaderBytes >> 10))));
    respond(error_response(request_, ApiError(400, "the request is not valid HTTP/1.1: " + error.message())));
  }

  void open_exchange() {
    stop_timer();
    is_open_ = true;
    answered_ = streams_ = false;
    outcome_ = {};
  }

  void close_exchange() {
    outcome_.seconds = arrival_.seconds();
    if (is_open_) handler_.record(request_, outcome_);
    is_open_ = false;
    on_leave_ = nullptr;
  }

  // Notices a client that leaves while nothing is being written. The next request of one that pipelines hides that.
  void watch() {
    socket_.async_wait(Socket::wait_read, guarded([this, number = finished_](ErrorCode error) {
                         if (error || number != finished_ || has_left()) return;
                         const Transport::Input input = transport_.peek();
                         if (input == Transport::Input::kNone) watch();
                         if (input == Transport::Input::kEnded) close();
                       }));
  }

  std::string header_text(const HttpResponse& response, std::optional<size_t> length) const {
    http::response<http::empty_body> head(static_cast<http::status>(response.status), 11);
    if (!response.content_type.empty()) head.set(http::field::content_type, response.content_type);
    for (const Headers& headers : {response.headers, handler_.common_headers(request_)}) {
      for (const auto& [name, value] : headers) head.set(name, value);
    }
    head.keep_alive(keep_alive_);
    length ? head.content_length(*length) : head.chunked(chunked_);
    std::ostringstream text;
    text.exceptions(std::ios::badbit);  // or it would hide a lack of memory
    text << head.base();
    return text.str();
  }

  void send(const SharedText& bytes) {
    if (has_left()) return;
    if (!is_writing_) flush_later();
    is_writing_ = true;
    backlog_.join(bytes);
  }

  void flush_later() {
    asio::post(socket_.get_executor(), guarded([this] { flush(); }));
  }

  // For when the handler is in the middle of a call, and must hear of it afterwards.
  void close_later() {
    asio::post(socket_.get_executor(), guarded([this] { close(); }));
  }

  // The socket never blocks, so most writes are one system call and no more.
  void flush() {
    if (has_left()) return;
    ErrorCode error;
    for (size_t sent = 0; !error && !backlog_.empty();) {
      if (sent >= kBytesPerTurn) return flush_later();
      const size_t count = transport_.write_some(backlog_.front(), error);
      backlog_.drop(count);
      sent += count;
    }
    if (error == asio::error::would_block) {
      is_blocked_ = true;
      cancel_after(kTransferSeconds);
      return socket_.async_wait(Socket::wait_write, guarded([this](ErrorCode failure) {
                                  stop_timer();
                                  failure ? close() : flush();
                                }));
    }
    if (error) return close();
    backlog_claim_.release();
    is_writing_ = is_blocked_ = false;
    if (is_open_ && answered_) finish();
  }

  void finish() {
    outcome_.is_delivered = true;
    close_exchange();
    ++finished_;
    request_ = {};
    body_claim_.release();
    job_claim_.release();
    ErrorCode ignored;
    socket_.cancel(ignored);
    if (!keep_alive_) {
      transport_.end_output();
      cancel_after(kLingerSeconds);
      return linger();
    }
    if (input_.size() > 0 || transport_.holds_input()) return read_header();
    input_.shrink_to_fit();
    cancel_after(kIdleSeconds);
    socket_.async_wait(Socket::wait_read, guarded([this](ErrorCode error) { error ? close() : read_header(); }));
  }

  // Closing with a body unread would reset the connection before the client has seen its error.
  void linger() {
    input_.clear();
    socket_.async_read_some(input_.prepare(kMaxHeaderBytes), guarded([this](ErrorCode error, size_t) {
                              error || timer_.expiry() <= asio::steady_timer::clock_type::now() ? close() : linger();
                            }));
  }

  void close() {
    ErrorCode ignored;
    socket_.close(ignored);
    stop_timer();
    const std::function<void()> callback = std::move(on_leave_);
    close_exchange();
    if (callback) callback();
  }

  Socket socket_;
  Transport transport_;
  asio::steady_timer timer_;
  HttpHandler& handler_;
  double header_seconds_;
  boost::beast::flat_buffer input_;
  std::optional<http::request_parser<http::string_body>> parser_;
  HttpRequest request_;
  Stopwatch arrival_;
  Outcome outcome_;
  std::function<void()> on_leave_;
  std::weak_ptr<void> handle_;  // what the handler holds of this exchange
  SharedText backlog_;
  MemoryClaim body_claim_;
  MemoryClaim job_claim_;
  MemoryClaim backlog_claim_;  // for what the job's does not cover
  uint64_t finished_ = 0;
  bool keep_alive_ = false;
  bool chunked_ = true;
  bool is_open_ = false;
  bool answered_ = false;
  bool streams_ = false;
  bool is_writing_ = false;
  bool is_blocked_ = false;  // the socket has been full since the backlog was last empty
};

}  // namespace

std::shared_ptr<Connection> start_connection(Socket socket, TlsSession tls, HttpHandler& handler,
                                             double header_seconds) {
  ErrorCode ignored;
  socket.set_option(asio::ip::tcp::no_delay(true), ignored);
  socket.non_blocking(true, ignored);
  const auto connection = std::make_shared<BeastConnection>(std::move(socket), std::move(tls), handler, header_seconds);
  connection->read_header();
  return connection;
}

}  // namespace nybble::server
