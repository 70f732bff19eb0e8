#include "server/http.h"

#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http.hpp>
#include <sstream>

#include "base/log.h"
#include "base/machine.h"
#include "base/strings.h"
#include "server/api_error.h"

namespace nybble::server {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using ErrorCode = boost::system::error_code;

constexpr double kIdleSeconds = 75;
constexpr double kTransferSeconds = 60;  // for a whole body to come, or for some of a response to go
constexpr double kLingerSeconds = 2;
constexpr size_t kMostBacklogBytes = 16 << 20;

std::chrono::microseconds duration_of(double seconds) {
  return std::chrono::microseconds(static_cast<int64_t>(std::min(seconds, 1e9) * 1e6));
}

struct Shared {
  HttpHandler* handler = nullptr;
  double header_seconds = 0;
  int open_exchanges = 0;
};

// Reads a request, lets the handler answer it, and starts again.
class Connection : public Exchange, public std::enable_shared_from_this<Connection> {
 public:
  Connection(tcp::socket socket, Shared& shared)
      : socket_(std::move(socket)), timer_(socket_.get_executor()), shared_(shared) {}

  void read_header() {
    request_ = {};
    parser_.emplace();
    parser_->header_limit(kMostHeaderBytes);
    parser_->body_limit(kMostBodyBytes);
    cancel_after(shared_.header_seconds);
    http::async_read_header(socket_, input_, *parser_,
                            [self = shared_from_this()](ErrorCode error, size_t) { self->screen(error); });
  }

  HttpRequest& request() override { return request_; }

  void respond(HttpResponse response) override {
    std::string text = header_text(response, response.body.size());
    if (request_.method != "HEAD") text += response.body;
    answered_ = true;
    send(text);
  }

  void begin_stream() override {
    keep_alive_ = keep_alive_ && chunked_;
    send(header_text({.content_type = "text/event-stream; charset=utf-8",
                      .headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}}},
                     std::nullopt));
  }

  void write(std::string_view events) override {
    if (!events.empty()) send(chunked_ ? fmt::format("{:x}\r\n{}\r\n", events.size(), events) : std::string(events));
  }

  void end_stream() override {
    answered_ = true;
    send(chunked_ ? "0\r\n\r\n" : "");
  }

  bool has_left() const override { return !socket_.is_open(); }
  void on_leave(std::function<void()> callback) override { on_leave_ = std::move(callback); }

 private:
  // Whatever the socket is waiting for then ends in operation_aborted.
  void cancel_after(double seconds) {
    timer_.expires_after(duration_of(seconds));
    timer_.async_wait([self = shared_from_this()](ErrorCode error) {
      if (!error && self->timer_.expiry() <= asio::steady_timer::clock_type::now()) self->socket_.cancel(error);
    });
  }
  void stop_timer() { timer_.expires_at(asio::steady_timer::time_point::max()); }

  void screen(ErrorCode error) {
    if (error) return refuse(error);
    const auto& head = parser_->get();
    const std::string target(head.target());
    request_ = {std::string(head.method_string()), target.substr(0, target.find('?'))};
    for (const auto& field : head)
      request_.headers.emplace_back(ascii_lower(std::string(field.name_string())), std::string(field.value()));
    chunked_ = head.version() >= 11;
    keep_alive_ = head.keep_alive();
    if (std::optional<HttpResponse> early = shared_.handler->screen(request_)) {
      keep_alive_ = keep_alive_ && parser_->is_done();
      open_exchange();
      return respond(std::move(*early));
    }
    if (ascii_lower(request_.header("expect")) == "100-continue") send("HTTP/1.1 100 Continue\r\n\r\n");
    cancel_after(kTransferSeconds);
    http::async_read(socket_, input_, *parser_,
                     [self = shared_from_this()](ErrorCode failure, size_t) { self->dispatch(failure); });
  }

  void dispatch(ErrorCode error) {
    if (error) return refuse(error);
    request_.body = std::move(parser_->get().body());
    parser_.reset();
    open_exchange();
    watch();
    shared_.handler->handle(shared_from_this());
  }

  void refuse(ErrorCode error) {
    const bool late = error == asio::error::operation_aborted && parser_->got_some();
    const bool malformed =
        error.category() == make_error_code(http::error::bad_method).category() && error != http::error::end_of_stream;
    if (!late && !malformed) return close();
    keep_alive_ = false;
    open_exchange();
    if (late) return respond(ApiError(408, "the request did not arrive in time").response());
    if (error == http::error::body_limit)
      return respond(ApiError(413, fmt::format("the body is larger than {} MiB", kMostBodyBytes >> 20)).response());
    if (error == http::error::header_limit)
      return respond(
          ApiError(431, fmt::format("the headers are larger than {} KiB", kMostHeaderBytes >> 10)).response());
    respond(ApiError(400, "the request is not valid HTTP/1.1: " + error.message()).response());
  }

  void open_exchange() {
    stop_timer();
    is_open_ = true;
    answered_ = false;
    ++shared_.open_exchanges;
  }

  void close_exchange() {
    if (std::exchange(is_open_, false)) --shared_.open_exchanges;
    on_leave_ = nullptr;
  }

  // Notices a client that leaves while nothing is being written. The next request of one that pipelines hides that.
  void watch() {
    socket_.async_wait(tcp::socket::wait_read, [self = shared_from_this(), number = finished_](ErrorCode error) {
      if (error || number != self->finished_ || self->has_left()) return;
      char byte = 0;
      const ssize_t count = ::recv(self->socket_.native_handle(), &byte, 1, MSG_PEEK | MSG_DONTWAIT);
      if (count <= 0) count < 0 && errno == EAGAIN ? self->watch() : self->close();
    });
  }

  std::string header_text(const HttpResponse& response, std::optional<size_t> length) const {
    http::response<http::empty_body> head(static_cast<http::status>(response.status), 11);
    if (!response.content_type.empty()) head.set(http::field::content_type, response.content_type);
    for (const Headers& headers : {response.headers, shared_.handler->common_headers(request_)}) {
      for (const auto& [name, value] : headers) head.set(name, value);
    }
    head.keep_alive(keep_alive_);
    length ? head.content_length(*length) : head.chunked(chunked_);
    std::ostringstream text;
    text << head.base();
    return text.str();
  }

  void send(std::string_view bytes) {
    if (has_left()) return;
    // The handler is in the middle of a call, so it hears of this later.
    if (backlog_.size() > kMostBacklogBytes)
      return asio::post(socket_.get_executor(), [self = shared_from_this()] { self->close(); });
    backlog_ += bytes;
    if (!std::exchange(is_writing_, true))
      asio::post(socket_.get_executor(), [self = shared_from_this()] { self->flush(); });
  }

  // The socket never blocks, so most writes are one system call and no more.
  void flush() {
    if (has_left()) return;
    ErrorCode error;
    while (!error && sent_ < backlog_.size()) sent_ += socket_.write_some(asio::buffer(backlog_) + sent_, error);
    if (error == asio::error::would_block) {
      if (sent_ > backlog_.size() / 2) backlog_.erase(0, std::exchange(sent_, 0));
      cancel_after(kTransferSeconds);
      return socket_.async_wait(tcp::socket::wait_write, [self = shared_from_this()](ErrorCode failure) {
        self->stop_timer();
        failure ? self->close() : self->flush();
      });
    }
    if (error) return close();
    backlog_ = std::string();
    sent_ = 0;
    is_writing_ = false;
    if (is_open_ && answered_) finish();
  }

  void finish() {
    close_exchange();
    ++finished_;
    request_ = {};
    ErrorCode ignored;
    socket_.cancel(ignored);
    if (!keep_alive_) {
      socket_.shutdown(tcp::socket::shutdown_send, ignored);
      cancel_after(kLingerSeconds);
      return linger();
    }
    if (input_.size() > 0) return read_header();
    input_.shrink_to_fit();
    cancel_after(kIdleSeconds);
    socket_.async_wait(tcp::socket::wait_read,
                       [self = shared_from_this()](ErrorCode error) { error ? self->close() : self->read_header(); });
  }

  // Closing with a body unread would reset the connection before the client has seen its error.
  void linger() {
    input_.clear();
    socket_.async_read_some(input_.prepare(kMostHeaderBytes), [self = shared_from_this()](ErrorCode error, size_t) {
      error || self->timer_.expiry() <= asio::steady_timer::clock_type::now() ? self->close() : self->linger();
    });
  }

  void close() {
    ErrorCode ignored;
    socket_.close(ignored);
    stop_timer();
    const std::function<void()> callback = std::move(on_leave_);
    close_exchange();
    if (callback) callback();
  }

  tcp::socket socket_;
  asio::steady_timer timer_;
  Shared& shared_;
  boost::beast::flat_buffer input_;
  std::optional<http::request_parser<http::string_body>> parser_;
  HttpRequest request_;
  std::function<void()> on_leave_;
  std::string backlog_;
  size_t sent_ = 0;
  uint64_t finished_ = 0;
  bool keep_alive_ = false;
  bool chunked_ = true;
  bool is_open_ = false;
  bool answered_ = false;
  bool is_writing_ = false;
};

// The usual soft limit of 1,024 files is less than one client's pool of connections.
void allow_many_files() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

std::string_view HttpRequest::header(std::string_view name) const {
  const auto found = std::ranges::find(headers, name, &Headers::value_type::first);
  return found == headers.end() ? std::string_view() : found->second;
}

class HttpServer::State {
 public:
  void accept() {
    acceptor.async_accept([this](ErrorCode error, tcp::socket socket) {
      // Out of files, most likely. The next tick tries again.
      accepting = !error;
      if (error) return;
      socket.set_option(tcp::no_delay(true), error);
      socket.non_blocking(true, error);
      std::make_shared<Connection>(std::move(socket), shared)->read_header();
      accept();
    });
  }

  void tick() {
    if (!std::exchange(accepting, true)) accept();
    ticker.expires_after(std::chrono::milliseconds(100));
    ticker.async_wait([this](ErrorCode) { tick(); });
    shared.handler->tick();
  }

  void await_signal() {
    signals.async_wait([this](ErrorCode, int) {
      await_signal();
      shared.handler->interrupt();
    });
  }

  Shared shared;
  asio::io_context io{1};
  tcp::acceptor acceptor{io};
  asio::steady_timer ticker{io};
  asio::signal_set signals{io};
  asio::thread_pool workers{static_cast<size_t>(std::clamp(usable_cores() / 4, 2, 8))};
  bool accepting = false;
};

HttpServer::HttpServer(const std::string& host, int port, double header_seconds) : state_(std::make_unique<State>()) {
  state_->shared.header_seconds = header_seconds;
  allow_many_files();
  try {
    const auto found = tcp::resolver(state_->io).resolve(host, std::to_string(port), tcp::resolver::passive);
    // For a name such as localhost, most clients try IPv4.
    const auto ipv4 =
        std::find_if(found.begin(), found.end(), [](const auto& entry) { return entry.endpoint().address().is_v4(); });
    const tcp::endpoint endpoint = *(ipv4 == found.end() ? found.begin() : ipv4);
    state_->acceptor.open(endpoint.protocol());
    state_->acceptor.set_option(tcp::acceptor::reuse_address(true));
    state_->acceptor.bind(endpoint);
  } catch (const boost::system::system_error& error) {
    fail("cannot listen on {}, port {}: {}", host, port, error.code().message());
  }
}

HttpServer::~HttpServer() = default;

std::string HttpServer::url() const {
  std::ostringstream text;
  text << "http://" << state_->acceptor.local_endpoint();
  return text.str();
}

void HttpServer::run(HttpHandler& handler) {
  State& state = *state_;
  state.shared.handler = &handler;
  ErrorCode error;
  state.acceptor.listen(asio::socket_base::max_listen_connections, error);
  if (error) fail("cannot listen on {}: {}", url(), error.message());
  state.signals.add(SIGTERM);
  state.signals.add(SIGINT);
  state.await_signal();
  state.tick();
  notice("listening on {}", url());
  while (!state.io.stopped()) {
    try {
      state.io.run();
    } catch (const std::exception& failure) {
      warning("a connection failed: {}", failure.what());
    }
  }
  state.workers.stop();
  state.workers.join();
}

void HttpServer::stop() { state_->io.stop(); }
int HttpServer::open_exchanges() const { return state_->shared.open_exchanges; }
void HttpServer::post(std::function<void()> work) { asio::post(state_->io, std::move(work)); }
void HttpServer::offload(std::function<void()> work) { asio::post(state_->workers, std::move(work)); }

}  // namespace nybble::server
