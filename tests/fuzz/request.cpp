// The body of a request to the route that its "_route" numbers. Random tokens stand in for the engine's.

#include "base/json_value.h"
#include "embed/offline.h"
#include "fuzz/target.h"
#include "server/protocols/json_text.h"
#include "server/protocols/model_routes.h"
#include "server/protocols/protocols.h"
#include "serving/generation.h"
#include "support/chat_model.h"

namespace nybble::fuzz {
namespace {

using namespace server;

// A server streams events. The libraries stream lines of JSON.
enum class Framing { kEvents, kLines };

class Sink : public Recipient {
 public:
  explicit Sink(Framing framing) : framing_(framing) {}

 private:
  void succeed(SharedText /*json*/) override {}
  void fail(const RequestError& /*error*/) override {}
  void begin_stream() override {}
  void write(const SharedText& events) override {
    if (events.empty()) return;
    const std::string text = events.str();
    if (framing_ == Framing::kEvents) return require(text.ends_with("\n\n"), "events are whole");
    require(text.find('\n') == text.size() - 1 && Json::accept(text), "a line is JSON");
  }
  void end_stream() override {}
  void on_leave(std::function<void()> /*callback*/) override {}

  Framing framing_;
};

void answer(Job job, Framing framing, std::minstd_rand random) {
  constexpr int kTokens = 12;
  const std::vector<Request> requests = std::move(job.requests);
  Metrics metrics;
  Generation generation(std::move(job), std::make_shared<Sink>(framing), "model", {}, metrics);
  for (int choice = 0; choice < std::ssize(requests); ++choice) {
    const Request& request = requests[choice];
    for (size_t i = 1; request.sampling.prompt_logprobs && i < request.prompt.size(); ++i)
      generation.take(choice, {.scores = TokenScores{}});
    for (int count = 1; !generation.reply().choices[choice].finished(); ++count) {
      Output output{.token = draw(request.constraint.get(), test::kChatVocabulary, test::kEnd, random)};
      if (request.sampling.logprobs) output.scores.emplace();
      if (count == kTokens) output.finish = Finish::kLength;
      if (output.token == test::kEnd) output.finish = Finish::kStop;
      generation.take(choice, output);
    }
  }
  generation.streams() ? generation.close_stream() : require(Json::accept(generation.whole().str()), "a reply is JSON");
}

Job read_stored_response(const ServedModel& model, const Setting& body) {
  static const auto kStore = std::make_shared<ResponseStore>(1 << 16);
  return read_response(model, body, kStore);
}

ServedModel model_with(const std::vector<std::string>& special_tokens) {
  const test::ChatModel folder(special_tokens);
  return {"model", folder.path(), folder.path(), {}, {.context = 1024, .vocabulary = test::kChatVocabulary}};
}

}  // namespace

void run(std::string_view input) {
  static const std::array kModels = {model_with({}), model_with({"<|start|>", "<|channel|>", "<|message|>", "<|end|>",
                                                                 "<|constrain|>", "<|call|>", "<|return|>"})};
  constexpr std::array kReaders = {read_completion, read_chat,           read_stored_response,
                                   read_generate,   embed::read_offline, read_anthropic_message};
  const Setting body = Setting::parse(input, "the request");
  const auto number = static_cast<unsigned>(body["_route"].value_or(0));
  constexpr std::array kAnswers = {tokenize, detokenize, count_message_tokens};
  constexpr size_t kRoutes = kReaders.size() + kAnswers.size();
  const size_t route = number % kRoutes;
  const ServedModel& model = kModels[number / kRoutes % 2];
  model.require_name(body["model"].value_or<std::string>(""));
  if (route < kReaders.size()) {
    const Framing framing = kReaders[route] == embed::read_offline ? Framing::kLines : Framing::kEvents;
    return answer(kReaders[route](model, body), framing, std::minstd_rand(input.size()));
  }
  to_text(kAnswers[route - kReaders.size()](model, body));
}

}  // namespace nybble::fuzz
