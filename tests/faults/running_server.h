#pragma once

#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <mutex>
#include <thread>

#include "cli/http_options.h"
#include "options/serve_command.h"
#include "options/serve_setup.h"
#include "server/server.h"
#include "support/chat_model.h"

namespace nybble::test {

// A server on the loopback address, in this process.
class RunningServer : KernelLoader {
 public:
  // Is called before the first GEMM of each step, on the engine's thread, and may spoil its output.
  using Hook = std::function<void(Matrix& output)>;

  explicit RunningServer(std::vector<std::string> arguments) {
    arguments.insert(arguments.begin(),
                     {folder_.path(), "--load-format", "dummy", "--threads", "1", "--max-num-seqs", "4",
                      "--max-num-batched-tokens", "16", "--max-model-len", "512", "--batch-invariant"});
    command_ = options::parse_serve_command(arguments, {});
    setup_.emplace(options::ServeSetup::make(command_.model, command_.serving));
    http_options_ = cli::http_options(command_.listen);
    engine_.emplace(std::move(setup_->plan), static_cast<const KernelLoader&>(*this));
    const std::string url = http_.url();
    address_ = {AF_INET, htons(std::stoi(url.substr(url.rfind(':') + 1))), {htonl(INADDR_LOOPBACK)}};
    thread_ = std::thread(
        [this] { server::run_server(http_, *engine_, setup_->served, facts_, command_.serving, http_options_); });
    while (ask("GET /health").empty()) std::this_thread::yield();
  }
  ~RunningServer() override {
    http_.stop();
    thread_.join();
  }

  void before_steps(Hook hook) {
    const std::lock_guard lock(mutex_);
    hook_ = std::move(hook);
  }

  static std::string request_text(const std::string& line, const std::string& body) {
    return fmt::format("{} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{}", line, body.size(), body);
  }
  // Returns the socket.
  int send(const std::string& text) const {
    const int socket = ::socket(AF_INET, SOCK_STREAM, 0);
    const timeval patience = {60, 0};
    ::setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    if (::connect(socket, reinterpret_cast<const sockaddr*>(&address_), sizeof address_) == 0)
      ::send(socket, text.data(), text.size(), MSG_NOSIGNAL);
    return socket;
  }
  // Without the ids and times, which differ from one response to the next.
  static std::string receive(int socket) {
    std::string text;
    std::array<char, 4096> block{};
    ssize_t count = 0;
    while ((count = ::read(socket, block.data(), block.size())) > 0) text.append(block.data(), count);
    EXPECT_FALSE(count < 0 && errno == EAGAIN) << "the server hangs, after: " << text;
    ::close(socket);
    for (const std::string_view key : {"\"id\":", "\"created\":", "\"cached_tokens\":", "Content-Length"}) {
      for (size_t at = 0; (at = text.find(key, at)) != std::string::npos;)
        text.erase(at, text.find_first_of(",}\r", at) - at);
    }
    return text;
  }
  std::string ask(const std::string& line, const std::string& body = "") const {
    return receive(send(request_text(line, body)));
  }

  // Whether it comes to hold no request and no page.
  bool comes_to_rest() const {
    for (const Stopwatch clock; clock.seconds() < 60; std::this_thread::yield()) {
      const std::string metrics = ask("GET /metrics");
      const auto is_zero = [&](const char* name) {
        const size_t line = metrics.find(fmt::format("\nvllm:{}{{", name));
        return line != std::string::npos && std::stod(metrics.substr(metrics.find("} ", line) + 2)) == 0;
      };
      if (is_zero("num_requests_running") && is_zero("num_requests_waiting") && is_zero("kv_cache_usage_perc"))
        return true;
    }
    return false;
  }

 private:
  class Hooked : public Linear {
   public:
    Hooked(const RunningServer& owner, std::unique_ptr<Linear> kernel) : owner_(owner), kernel_(std::move(kernel)) {}
    void look_up(const Matrix& output, int first_token) override { kernel_->look_up(output, first_token); }
    void apply(const Matrix& input, const Matrix& output, int tokens) override {
      Matrix own = output;
      if (const std::lock_guard lock(owner_.mutex_); owner_.hook_) owner_.hook_(own);
      kernel_->apply(input, own, tokens);
    }

   private:
    const RunningServer& owner_;
    std::unique_ptr<Linear> kernel_;
  };

  std::unique_ptr<Linear> linear(Backend& backend, const LinearSlot& slot) const override {
    std::unique_ptr<Linear> kernel = KernelLoader::linear(backend, slot);
    if (!slot.modules.front().ends_with("layers.0.self_attn.q_proj")) return kernel;
    return std::make_unique<Hooked>(*this, std::move(kernel));
  }

  ChatModel folder_;
  options::ServeCommand command_;
  server::Options http_options_;
  std::optional<options::ServeSetup> setup_;
  mutable std::mutex mutex_;
  Hook hook_;
  std::optional<Engine> engine_;
  server::PlanFacts facts_;
  server::HttpServer http_{server::Options{.host = "127.0.0.1", .header_seconds = 600}};
  sockaddr_in address_{};
  std::thread thread_;
};

}  // namespace nybble::test
