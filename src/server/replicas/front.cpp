#include "server/replicas/front.h"

#include <charconv>

#include "base/interruption.h"
#include "base/json_value.h"
#include "base/work_pool.h"
#include "server/gate.h"
#include "server/protocols/json_text.h"
#include "server/protocols/protocols.h"
#include "server/replicas/merged_metrics.h"
#include "server/replicas/relay.h"
#include "server/replicas/supervisor.h"

namespace nybble::server {
namespace {

constexpr double kSecondsToAnswerAll = 2;  // after which a scraper takes metrics for stale
constexpr uint64_t kSmallestResponseBytes = 256;

// What a request says of where it should go.
struct Destination {
  std::vector<PromptKey> keys;
  std::string response_id;  // that it reads or continues
};

// Routes that read a prompt and leave nothing in the cache.
bool only_counts(std::string_view path) { return path.ends_with("tokenize") || path.ends_with("/count_tokens"); }

// A body that cannot be read here goes to any replica, which says what is wrong with it.
Destination read_destination(std::string& text, const std::shared_ptr<RequestMemory>& memory) {
  try {
    MemoryClaim claim(memory);
    claim.resize(kMemoryPerBodyByte * text.size(), "reading the request");
    mend_lone_surrogates(text);
    const Setting body = Setting::parse(text, "the request");
    if (!body.is_object()) return {};
    if (const Setting previous = body["previous_response_id"]) return {.response_id = previous.as<std::string>()};
    return {.keys = prompt_keys(body.json())};
  } catch (const RequestError&) {
    throw;
  } catch (const Error&) {
    return {};
  }
}

class Front : public Gate {
 public:
  Front(HttpServer& http, const std::vector<ReplicaCommand>& commands, const ServingOptions& serving,
        const Options& options)
      : Gate(http, options),
        memory_(std::make_shared<RequestMemory>(serving.max_request_memory.value())),
        replicas_(http, commands, serving.stall_seconds),
        balancer_(
            std::make_shared<Balancer>(replicas_.size(), serving.response_store_bytes / kSmallestResponseBytes + 1)) {}

  void handle(std::shared_ptr<Exchange> exchange) override {
    guarded(*exchange, [&] { route(exchange); });
  }

  std::shared_ptr<RequestMemory> memory() override { return memory_; }

  void tick() override {
    // The replicas fail their own requests, and so in each protocol's words.
    if (is_draining()) return drain([&] { replicas_.end_all(); });
    replicas_.tick([&](int index) {
      balancer_->forget_prompts(index);
      balancer_->forget_responses(index);
    });
  }

 private:
  void route(const std::shared_ptr<Exchange>& exchange) {
    const HttpRequest& request = exchange->request();
    const std::string& path = request.path;
    const bool reads = request.method == "GET" || request.method == "HEAD";
    const bool posts = request.method == "POST";
    if ((reads && path == "/health") || ((reads || posts) && path == "/ping")) return report_health(*exchange);
    if (reads && path == "/metrics") return report_metrics(exchange);
    if (posts && (path == "/reset_prefix_cache" || path == "/flush_cache")) return reset_caches(exchange);
    if (path.starts_with(kStoredResponses))
      return pass(exchange, {.response_id = path.substr(kStoredResponses.size())});
    if (!posts || only_counts(path)) return pass(exchange, {});
    refuse_if_draining();
    read_and_pass(exchange);
  }

  [[noreturn]] static void fail_unavailable(const std::string& message) {
    throw RequestError(RequestError::Kind::kUnavailable, message);
  }

  void report_health(Exchange& exchange) const {
    refuse_if_draining();
    if (!balancer_->choose({}, [&](int index) { return replicas_.is_ready(index); }))
      fail_unavailable("no replica is ready");
    exchange.respond({});
  }

  // Asks every replica that is ready. The others' answers stay open.
  void ask_all(const HttpRequest& request, std::shared_ptr<Exchange> exchange,
               std::function<HttpResponse(const std::vector<Answer>&)> join) {
    struct Poll {
      std::shared_ptr<Exchange> exchange;
      std::function<HttpResponse(const std::vector<Answer>&)> join;
      std::vector<Answer> answers;
      int awaited = 1;  // until all have been asked

      void count() {
        if (--awaited == 0) guarded(*exchange, [&] { exchange->respond(join(answers)); });
      }
    };
    const auto poll =
        std::make_shared<Poll>(Poll{std::move(exchange), std::move(join), std::vector<Answer>(replicas_.size())});
    for (int index = 0; index < replicas_.size(); ++index) {
      Descriptor socket = replicas_.connect(index);
      if (!socket && replicas_.is_ready(index)) poll->answers[index].state = Answer::State::kBroken;
      if (!socket) continue;
      ++poll->awaited;
      start_call(http_, std::move(socket), request, kSecondsToAnswerAll, [poll, index](Answer& answer) {
        if (answer.state == Answer::State::kOpen) return true;
        poll->answers[index] = std::move(answer);
        poll->count();
        return false;
      });
    }
    poll->count();
  }

  void report_metrics(const std::shared_ptr<Exchange>& exchange) {
    ask_all({"GET", "/metrics"}, exchange, [this](const std::vector<Answer>& answers) {
      std::vector<std::string> texts(answers.size());
      for (int index = 0; index < std::ssize(answers); ++index) {
        if (answers[index].is_ok()) texts[index] = answers[index].body;
        texts[index] += fmt::format(
            "# HELP nybble:replica_ready Whether the replica takes requests.\n"
            "# TYPE nybble:replica_ready gauge\n"
            "nybble:replica_ready{{engine=\"0\"}} {:d}\n"
            "# HELP nybble:replica_restarts_total Times that the replica was started again.\n"
            "# TYPE nybble:replica_restarts_total counter\n"
            "nybble:replica_restarts_total{{engine=\"0\"}} {}\n",
            replicas_.is_ready(index), replicas_.restarts(index));
      }
      return HttpResponse{200, "text/plain; version=0.0.4; charset=utf-8", merge_metrics(texts)};
    });
  }

  void reset_caches(const std::shared_ptr<Exchange>& exchange) {
    for (int index = 0; index < replicas_.size(); ++index) balancer_->forget_prompts(index);
    ask_all({"POST", "/reset_prefix_cache"}, exchange, [](const std::vector<Answer>& answers) {
      const auto silent = std::ranges::find(answers, Answer::State::kBroken, &Answer::state);
      if (silent != answers.end()) fail_unavailable(fmt::format("replica {} did not answer", silent - answers.begin()));
      return HttpResponse{};
    });
  }

  // A worker reads the body, whose length the client decides. The exchange is touched on this thread alone.
  void read_and_pass(std::shared_ptr<Exchange> exchange) {
    const auto is_abandoned = std::make_shared<std::atomic<bool>>(false);
    exchange->on_leave([is_abandoned] { *is_abandoned = true; });
    auto body = std::make_shared<std::string>(std::move(exchange->request().body));
    http_.offload([this, exchange = std::move(exchange), body = std::move(body), is_abandoned]() mutable {
      Destination destination;
      std::optional<RequestError> failure;
      try {
        const auto stop_if_unwanted = [&] {
          if (*is_abandoned || is_out_of_time()) throw Cancelled();
        };
        const Interruption interruption(stop_if_unwanted);
        stop_if_unwanted();
        destination = read_destination(*body, memory_);
      } catch (const std::exception&) {
        failure = RequestError::current();
      }
      http_.post([this, exchange = std::move(exchange), body, destination = std::move(destination), failure] {
        if (exchange->has_left()) return;
        if (failure) return exchange->fail(*failure);
        exchange->request().body = std::move(*body);
        guarded(*exchange, [&] { pass(exchange, destination); });
      });
    });
  }

  // The one replica that can take this request, if it is not for the balancer to say. Routers choose by the header.
  std::optional<int> required_replica(const HttpRequest& request, const Destination& destination) const {
    if (const std::optional<int> owner = balancer_->owner_of_response(destination.response_id)) return owner;
    const std::string_view text = request.header("x-data-parallel-rank");
    if (text.empty()) return std::nullopt;
    int index = -1;
    const char* end = std::from_chars(text.begin(), text.end(), index).ptr;
    if (end != text.end() || index < 0 || index >= replicas_.size())
      fail("X-data-parallel-rank must be a number from 0 to {}", replicas_.size() - 1);
    return index;
  }

  // A replica may have died since the last tick. Nothing has been sent to one that takes no connection.
  void pass(const std::shared_ptr<Exchange>& exchange, const Destination& destination) {
    const std::optional<int> required = required_replica(exchange->request(), destination);
    std::vector<bool> has_refused(replicas_.size());
    const auto may_take = [&](int index) {
      return replicas_.is_ready(index) && !has_refused[index] && required.value_or(index) == index;
    };
    while (const std::optional<int> index = balancer_->choose(destination.keys, may_take)) {
      if (Descriptor socket = replicas_.connect(*index))
        return start_relay(http_, exchange, std::move(socket), *index, destination.keys, balancer_, memory_);
      has_refused[*index] = true;
    }
    fail_unavailable(required ? fmt::format("replica {} is not ready", *required) : "no replica is ready");
  }

  std::shared_ptr<RequestMemory> memory_;
  Supervisor replicas_;
  std::shared_ptr<Balancer> balancer_;
};

}  // namespace

void run_front(HttpServer& http, const std::vector<ReplicaCommand>& replicas, const ServingOptions& serving,
               const Options& options) {
  Front front(http, replicas, serving, options);
  http.run(front);
}

Options replica_options(const Options& front, int index) {
  constexpr double kHeaderSeconds = 60;
  Options own{.header_seconds = kHeaderSeconds,
              .drain_seconds = front.drain_seconds,
              .logs_requests = front.logs_requests,
              .unlogged_paths = front.unlogged_paths,
              .replica = index};
  own.unlogged_paths.insert(own.unlogged_paths.end(), {"/health", "/metrics", "/reset_prefix_cache"});
  return own;
}

}  // namespace nybble::server
