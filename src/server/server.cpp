#include "server/server.h"

#include <atomic>
#include <cstdlib>
#include <ctime>
#include <map>

#include "base/interruption.h"
#include "base/json_value.h"
#include "base/log.h"
#include "base/work_pool.h"
#include "server/gate.h"
#include "server/json_response.h"
#include "server/protocols/json_text.h"
#include "server/protocols/model_routes.h"
#include "server/protocols/protocols.h"
#include "serving/dispatcher.h"

namespace nybble::server {
namespace {

// A body on its way to a worker.
struct Upload {
  std::string text;
  MemoryClaim claim;
  std::atomic<bool> is_abandoned = false;

  Setting read(const ServedModel& model) {
    claim.resize(kMemoryPerBodyByte * text.size(), "reading the request");
    mend_lone_surrogates(text);
    Setting body = Setting::parse(std::exchange(text, {}), "the request");
    if (!body.is_object()) fail("the request must be a JSON object");
    model.require_name(body["model"].value_or<std::string>(""));
    return body;
  }
};

class Server : public Gate {
 public:
  Server(HttpServer& http, Engine& engine, const ServedModel& model, const PlanFacts& plan,
         const ServingOptions& serving, const Options& options)
      : Gate(http, options),
        engine_(engine),
        model_(model),
        serving_(serving),
        dispatcher_(engine, http, model, serving) {
    const auto constant = [&](const char* path, const HttpResponse& response) {
      answer("GET", path, [response] { return response; });
    };
    for (const auto& [path, file] : page()) constant(path.c_str(), file);
    constant("/explain", {200, "application/json", plan.explanation});
    constant("/version", json_response({{"version", NYBBLE_VERSION}}));
    const Json models = list_models(model, std::time(nullptr));
    constant("/v1/models", json_response(models));
    for (const Json& entry : models["data"])
      constant(("/v1/models/" + entry["id"].get<std::string>()).c_str(), json_response(entry));
    if (serving.tokenizer_info) constant("/tokenizer_info", json_response(tokenizer_info(model)));
    for (const char* path : {"/health", "/ping"}) {
      answer("GET", path, [this] {
        require_health();
        return HttpResponse{};
      });
    }
    answer("GET", "/metrics", [this, &plan] {
      return HttpResponse{200, "text/plain; version=0.0.4; charset=utf-8",
                          dispatcher_.metrics().text(model_.names.front(), dispatcher_.loop().status().stats,
                                                     plan.kv_pages, plan.prefix_caching, memory()->in_use())};
    });
    for (const char* path : {"/reset_prefix_cache", "/flush_cache"}) {
      answer("POST", path, [this] {
        dispatcher_.loop().reset_prefix_cache();
        return HttpResponse{};
      });
    }
    compute("/tokenize", tokenize);
    compute("/detokenize", detokenize);
    generate("/v1/completions", read_completion);
    generate("/v1/chat/completions", read_chat);
    generate("/v1/responses", [this](const ServedModel& served, const Setting& body) {
      return read_response(served, body, responses_);
    });
    generate("/v1/messages", read_anthropic_message);
    compute("/v1/messages/count_tokens", count_message_tokens);
    generate("/generate", read_generate);
    generate("/v1/embeddings", read_embeddings);
    for (const char* path : {"/score", "/v1/score"}) generate(path, read_score);
    for (const char* path : {"/rerank", "/v1/rerank", "/v2/rerank"}) generate(path, read_rerank);
  }

  std::optional<HttpResponse> screen(const HttpRequest& request) override {
    if (std::optional<HttpResponse> early = Gate::screen(request)) return early;
    if (request.path.starts_with(kStoredResponses)) return stored_response(request);
    const auto route = routes_.find(request.path);
    if (route == routes_.end())
      return error_response(request, ApiError(404, fmt::format("there is no route {:.200}", request.path)));
    const bool is_like_get = request.method == "HEAD" || (request.method == "POST" && request.path == "/ping");
    if (route->second.method == (is_like_get ? "GET" : request.method)) return std::nullopt;
    return wrong_method(request, route->second.method);
  }

  void handle(std::shared_ptr<Exchange> exchange) override {
    guarded(*exchange, [&] { routes_.at(exchange->request().path).handle(exchange); });
  }

  std::shared_ptr<RequestMemory> memory() override { return model_.request_memory; }

  void tick() override {
    dispatcher_.tick();
    if (engine_.lost_rank()) give_up();
    drain([&] { dispatcher_.fail_all("the server has shut down"); });
  }

  // A step that never ends, as on a device that hangs, would keep the process from ending too.
  void exit_if_stuck() {
    constexpr double kGraceSeconds = 5;
    const Stopwatch clock;
    for (double seconds = 0; (seconds = dispatcher_.loop().status().step_seconds) > 0;) {
      if (seconds > serving_.stall_seconds && clock.seconds() > kGraceSeconds) {
        log_line("error", "the stalled step has not ended");
        std::_Exit(1);
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

 private:
  struct Route {
    std::string method;
    std::function<void(const std::shared_ptr<Exchange>&)> handle;
  };

  static HttpResponse wrong_method(const HttpRequest& request, const std::string& allowed) {
    HttpResponse refusal =
        error_response(request, ApiError(405, fmt::format("{:.200} takes {}", request.path, allowed)));
    refusal.headers.emplace_back("Allow", allowed);
    return refusal;
  }

  HttpResponse stored_response(const HttpRequest& request) {
    const std::string id = request.path.substr(kStoredResponses.size());
    try {
      if (request.method == "GET" || request.method == "HEAD")
        return {200, "application/json", responses_->find(id).json};
      if (request.method != "DELETE") return wrong_method(request, "GET, DELETE");
      responses_->erase(id);
      return json_response({{"id", id}, {"object", "response"}, {"deleted", true}});
    } catch (const RequestError& error) {
      return error_response(request, ApiError(error));
    }
  }

  void require_health() {
    if (const std::optional<std::string> trouble = dispatcher_.trouble())
      throw RequestError(RequestError::Kind::kUnavailable, *trouble);
    refuse_if_draining();
  }

  void answer(const char* method, const char* path, std::function<HttpResponse()> make) {
    routes_[path] = {
        method, [make = std::move(make)](const std::shared_ptr<Exchange>& exchange) { exchange->respond(make()); }};
  }

  // Has a worker read the body. What that returns runs back on this thread, unless the client has left by then.
  void read_elsewhere(std::shared_ptr<Exchange> exchange,
                      std::function<std::function<void(const std::shared_ptr<Exchange>&)>(const Setting&)> read) {
    auto upload = std::make_shared<Upload>();
    upload->text = std::move(exchange->request().body);
    upload->claim = exchange->take_body_claim();
    exchange->on_leave([upload] { upload->is_abandoned = true; });
    http_.offload([this, exchange = std::move(exchange), upload = std::move(upload), read = std::move(read)]() mutable {
      std::function<void(const std::shared_ptr<Exchange>&)> then;
      try {
        const auto stop_if_unwanted = [&] {
          if (upload->is_abandoned || is_out_of_time()) throw Cancelled();
        };
        const Interruption interruption(stop_if_unwanted);
        stop_if_unwanted();
        then = read(upload->read(model_));
      } catch (const std::exception&) {
        then = [error = RequestError::current()](const std::shared_ptr<Exchange>& own) { own->fail(error); };
      }
      upload->text = std::string();
      upload->claim.release();
      http_.post([exchange = std::move(exchange), then = std::move(then)] {
        if (!exchange->has_left()) guarded(*exchange, [&] { then(exchange); });
      });
    });
  }

  void compute(const char* path, Json (*make)(const ServedModel&, const Setting&)) {
    routes_[path] = {"POST", [=, this](const std::shared_ptr<Exchange>& exchange) {
                       read_elsewhere(exchange, [=, this](const Setting& body) {
                         return [this,
                                 response = json_response(make(model_, body))](const std::shared_ptr<Exchange>& own) {
                           MemoryClaim claim(memory());
                           claim.resize(response.body.size(), "the reply");
                           own->hold(std::move(claim));
                           own->respond(response);
                         };
                       });
                     }};
  }

  void generate(const char* path, const std::function<Job(const ServedModel&, const Setting&)>& read) {
    routes_[path] = {"POST", [=, this](const std::shared_ptr<Exchange>& exchange) {
                       require_health();
                       dispatcher_.require_room(1);
                       read_elsewhere(exchange, [=, this, arrival = Stopwatch()](const Setting& body) {
                         return [this, arrival, job = std::make_shared<Job>(read(model_, body))](
                                    const std::shared_ptr<Exchange>& own) {
                           dispatcher_.start(std::move(*job), own, arrival);
                         };
                       });
                     }};
  }

  const Engine& engine_;
  const ServedModel& model_;
  const ServingOptions& serving_;
  const std::shared_ptr<ResponseStore> responses_ = std::make_shared<ResponseStore>(serving_.response_store_bytes);
  Dispatcher dispatcher_;
  std::map<std::string, Route> routes_;
};

}  // namespace

void run_server(HttpServer& http, Engine& engine, const ServedModel& model, const PlanFacts& plan,
                const ServingOptions& serving, const Options& options) {
  Server server(http, engine, model, plan, serving, options);
  http.run(server);
  server.exit_if_stuck();
  if (const std::exception_ptr loss = engine.lost_rank()) std::rethrow_exception(loss);
}

}  // namespace nybble::server
