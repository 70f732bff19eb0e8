#include "server/replicas/relay.h"

#include "base/json_value.h"
#include "server/json_response.h"

namespace nybble::server {
namespace {

// The first id in a response's JSON, or in its first event, is its own.
std::string first_id(std::string_view json) {
  constexpr std::string_view kKey = R"("id":")";
  const size_t key = json.find(kKey);
  if (key == std::string_view::npos) return "";
  const size_t begin = key + kKey.size() - 1;
  size_t end = begin + 1;
  while (end < json.size() && json[end] != '"') end += json[end] == '\\' ? 2 : 1;
  return parse_json(json.substr(begin, end + 1 - begin), "a response's id").get<std::string>();
}

// As the protocol's own writer would end the stream, as far as that can be done without the reply.
SharedText failure_events(std::string_view path, const RequestError& error, const std::string& response_id,
                          size_t events_before) {
  if (path == "/v1/messages")
    return SharedText("event: error\n").join(event_of(to_text(ApiError(error).json(ErrorShape::kMessages))));
  if (path != "/v1/responses") return ApiError(error).last_events();
  const Json response = {{"id", response_id},
                         {"object", "response"},
                         {"status", "failed"},
                         {"error", {{"code", "server_error"}, {"message", error.what()}}},
                         {"output", Json::array()}};
  const Json event = {{"type", "response.failed"}, {"sequence_number", events_before}, {"response", response}};
  return SharedText("event: response.failed\n").join(event_of(to_text(event)));
}

class Relay {
 public:
  Relay(std::shared_ptr<Exchange> exchange, int replica, std::vector<PromptKey> keys,
        std::shared_ptr<Balancer> balancer, std::shared_ptr<RequestMemory> memory)
      : exchange_(std::move(exchange)),
        replica_(replica),
        keys_(std::move(keys)),
        balancer_(std::move(balancer)),
        claim_(std::move(memory)) {
    balancer_->begin(replica_, keys_);
  }
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  ~Relay() { balancer_->end(replica_, keys_); }

  // Returns whether the replica should go on.
  bool take(Answer& answer) {
    try {
      exchange_->take_body_claim();  // the body has been sent
      answer.streams ? pass_events(answer) : pass_whole(answer);
      if (answer.state != Answer::State::kBroken) return true;
      throw RequestError(RequestError::Kind::kUnavailable, fmt::format("replica {} has stopped", replica_));
    } catch (const std::exception&) {
      fail(RequestError::current());
      return false;
    }
  }

 private:
  void pass_whole(Answer& answer) {
    claim_.resize(answer.length, "the reply");
    if (answer.state != Answer::State::kComplete) return;
    if (answer.is_ok()) note_response(answer.body);
    answer.head.body = std::move(answer.body);
    exchange_->hold(std::move(claim_));
    exchange_->respond(std::move(answer.head));
  }

  // Only whole events go on, so that one more can follow whenever the replica dies.
  void pass_events(Answer& answer) {
    if (!std::exchange(streams_, true)) exchange_->begin_stream();
    size_t whole = 0;
    for (size_t end = answer.body.find("\n\n", searched_); end != std::string::npos;
         end = answer.body.find("\n\n", whole)) {
      whole = end + 2;
      ++events_;
    }
    std::string events = answer.body.substr(0, whole);
    answer.body.erase(0, whole);
    searched_ = answer.body.empty() ? 0 : answer.body.size() - 1;
    note_response(events);
    exchange_->write(std::move(events));
    answer.state == Answer::State::kComplete ? exchange_->end_stream() : exchange_->require_keeping_up();
  }

  void note_response(std::string_view json) {
    if (!response_id_.empty() || exchange_->request().path != "/v1/responses") return;
    response_id_ = first_id(json);
    if (!response_id_.empty()) balancer_->note_response(replica_, response_id_);
  }

  void fail(const RequestError& error) {
    exchange_->request().is_logged_by_replica = false;
    if (!streams_) return exchange_->fail(error);
    exchange_->note_stream_error(error);
    exchange_->write(failure_events(exchange_->request().path, error, response_id_, events_));
    exchange_->end_stream();
  }

  std::shared_ptr<Exchange> exchange_;
  int replica_;
  std::vector<PromptKey> keys_;
  std::shared_ptr<Balancer> balancer_;
  MemoryClaim claim_;
  std::string response_id_;
  size_t events_ = 0;
  size_t searched_ = 0;  // of the unfinished event, for its end
  bool streams_ = false;
};

}  // namespace

void start_relay(HttpServer& http, std::shared_ptr<Exchange> exchange, Descriptor socket, int replica,
                 std::vector<PromptKey> keys, std::shared_ptr<Balancer> balancer,
                 std::shared_ptr<RequestMemory> memory) {
  Exchange& client = *exchange;
  HttpRequest& request = client.request();
  // The connection leaves the body out of its answer to a HEAD.
  HttpRequest passed{request.method == "HEAD" ? "GET" : request.method, request.path, {}, std::move(request.body)};
  const auto relay =
      std::make_shared<Relay>(std::move(exchange), replica, std::move(keys), std::move(balancer), std::move(memory));
  const std::weak_ptr<Call> call = start_call(http, std::move(socket), std::move(passed), std::nullopt,
                                              [relay](Answer& answer) { return relay->take(answer); });
  request.is_logged_by_replica = true;
  client.on_leave([call] {
    if (const std::shared_ptr<Call> open = call.lock()) open->cancel();
  });
}

}  // namespace nybble::server
