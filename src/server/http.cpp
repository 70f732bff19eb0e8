#include "server/http.h"

#include <sys/resource.h>

#include <algorithm>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <cstring>
#include <sstream>

#include "base/error.h"
#include "base/log.h"
#include "base/work_pool.h"
#include "server/connection.h"
#include "server/replicas/process.h"

namespace nybble::server {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using ErrorCode = boost::system::error_code;

// That can be read at once without delaying quick ones.
constexpr int kMaxSlowRequests = 32;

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

// A wait holds a token, and each tick starts those again that an error or an exception has ended.
class HttpServer::State {
 public:
  void accept() {
    acceptor.async_accept([this, token = new_token(accepting)](ErrorCode error, Socket socket) {
      if (error) return;  // out of files, most likely
      if (is_replica && !is_own_user(socket.native_handle())) return accept();
      std::weak_ptr<Connection>& place = connections.emplace_back();
      place = start_connection(std::move(socket), tls ? tls->new_session() : nullptr, *handler, header_seconds);
      accept();
    });
  }

  void await_signal() {
    signals.async_wait([this, token = new_token(awaiting_signal)](ErrorCode, int) {
      await_signal();
      handler->interrupt();
    });
  }

  void tick() {
    if (accepting.expired()) accept();
    if (awaiting_signal.expired()) await_signal();
    ticker.expires_after(std::chrono::milliseconds(100));
    ticker.async_wait([this](ErrorCode error) {
      if (!error) tick();
    });
    std::erase_if(connections, [](const std::weak_ptr<Connection>& weak) {
      const std::shared_ptr<Connection> connection = weak.lock();
      if (connection) connection->close_if_orphaned();
      return !connection;
    });
    if (tls) tls->refresh();
    handler->tick();
  }

  static std::shared_ptr<void> new_token(std::weak_ptr<void>& watcher) {
    auto token = std::make_shared<char>();
    watcher = token;
    return token;
  }

  HttpHandler* handler = nullptr;
  double header_seconds = 0;
  std::optional<TlsContext> tls;
  std::string url;
  bool is_replica = false;
  asio::io_context io{1};
  asio::basic_socket_acceptor<Socket::protocol_type> acceptor{io};
  asio::steady_timer ticker{io};
  asio::signal_set signals{io};
  WorkPool workers{kMaxSlowRequests};
  std::vector<std::weak_ptr<Connection>> connections;
  std::weak_ptr<void> accepting;
  std::weak_ptr<void> awaiting_signal;
};

HttpServer::HttpServer(const Options& options) : state_(std::make_unique<State>()) {
  state_->header_seconds = options.header_seconds;
  if (options.tls) state_->tls.emplace(*options.tls);
  allow_many_files();
  if (options.replica) {
    state_->is_replica = true;
    state_->url = "a replica's socket";
    state_->acceptor.assign({AF_UNIX, 0}, kReplicaSocket);
    return;
  }
  try {
    const auto found =
        tcp::resolver(state_->io).resolve(options.host, std::to_string(options.port), tcp::resolver::passive);
    // For a name such as localhost, most clients try IPv4.
    const auto ipv4 =
        std::find_if(found.begin(), found.end(), [](const auto& entry) { return entry.endpoint().address().is_v4(); });
    tcp::endpoint endpoint = *(ipv4 == found.end() ? found.begin() : ipv4);
    state_->acceptor.open(endpoint.protocol());
    state_->acceptor.set_option(tcp::acceptor::reuse_address(true));
    state_->acceptor.bind(endpoint);
    std::memcpy(endpoint.data(), state_->acceptor.local_endpoint().data(), endpoint.size());  // for a port of 0
    std::ostringstream text;
    text << (options.tls ? "https://" : "http://") << endpoint;
    state_->url = text.str();
  } catch (const boost::system::system_error& error) {
    fail("cannot listen on {}, port {}: {}", options.host, options.port, error.code().message());
  }
}

HttpServer::~HttpServer() = default;

std::string HttpServer::url() const { return state_->url; }

void HttpServer::run(HttpHandler& handler) {
  State& state = *state_;
  state.handler = &handler;
  ErrorCode error;
  state.acceptor.listen(asio::socket_base::max_listen_connections, error);
  if (error) fail("cannot listen on {}: {}", url(), error.message());
  state.signals.add(SIGTERM);
  state.signals.add(SIGINT);
  const auto keeps_running = asio::make_work_guard(state.io);
  if (!state.is_replica) notice("listening on {}", url());
  while (!state.io.stopped()) {
    try {
      state.tick();
      state.io.run();
    } catch (const std::exception&) {
      log_failure("a connection failed", std::current_exception());
    }
  }
  state.workers.stop();
}

void HttpServer::stop() { state_->io.stop(); }

int HttpServer::open_exchanges() const {
  return static_cast<int>(std::ranges::count_if(state_->connections, [](const std::weak_ptr<Connection>& weak) {
    const std::shared_ptr<Connection> connection = weak.lock();
    return connection && connection->owes_response();
  }));
}

asio::io_context& HttpServer::io() { return state_->io; }

void HttpServer::post(std::function<void()> work) { asio::post(state_->io, std::move(work)); }

void HttpServer::offload(std::function<void()> work) { state_->workers.post(std::move(work)); }

}  // namespace nybble::server
