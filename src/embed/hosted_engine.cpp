#include "embed/hosted_engine.h"

#include "base/json_value.h"
#include "base/log.h"
#include "checkpoint/peft.h"
#include "options/serve_environment.h"
#include "options/usage_error.h"

namespace nybble::embed {

struct HostedEngine::Call {
  std::string unread;
  bool has_ended = false;
  // Both are absent at the end if memory was too short for either.
  std::optional<SharedText> json;
  std::optional<RequestError> error;
  std::function<void()> withdraw;
  // Of a stream. The list holds the number while the call is not among the news, so that joining them cannot fail.
  std::optional<uint64_t> number;
  std::list<uint64_t> next_news;

  void require_success() const {
    if (error) throw RequestError(*error);
    if (!json) throw std::bad_alloc();
  }
};

namespace {

class CallRecipient : public Recipient {
 public:
  CallRecipient(std::shared_ptr<HostedEngine::Call> call, std::list<uint64_t>& news)
      : call_(std::move(call)), news_(news) {}
  ~CallRecipient() override {
    call_->has_ended = true;
    announce();
  }

  void succeed(SharedText json) override { call_->json = std::move(json); }
  void fail(const RequestError& error) override { call_->error = error; }
  void overhear(std::string_view answer) override {
    if (!call_->number) call_->unread += answer;
  }
  void on_leave(std::function<void()> callback) override { call_->withdraw = std::move(callback); }

  void begin_stream() override {}
  void write(const SharedText& events) override {
    if (events.empty()) return;
    call_->unread += events.str();
    announce();
  }
  void note_stream_error(const RequestError& error) override { fail(error); }
  void end_stream() override { call_->json.emplace(); }

 private:
  void announce() { news_.splice(news_.end(), call_->next_news); }

  std::shared_ptr<HostedEngine::Call> call_;
  std::list<uint64_t>& news_;
};

}  // namespace

std::shared_ptr<HostedEngine> HostedEngine::open(const std::vector<std::string>& arguments) {
  options::Environment environment = options::read_environment(environ);
  environment.erase("VLLM_API_KEY");  // nothing listens, so an empty one does no harm
  options::ServeCommand command = options::parse_serve_command(arguments, environment);
  if (command.wants_help) options::fail_usage("`nybble serve --help` lists the flags");
  if (command.replicas > 1) fail("cannot honour --data-parallel-size other than 1 (only `nybble serve` has replicas)");
  for (const std::string& line : command.notices) notice("{}", line);
  // The caller holds its own queue in memory anyway.
  command.serving.max_queued = std::numeric_limits<int>::max();
  if (!command.serving.max_request_memory) command.serving.max_request_memory = std::numeric_limits<uint64_t>::max();
  // After fork() there is no thread to join, and its locks may be held for good.
  const auto close = [](HostedEngine* engine) {
    if (::getpid() == engine->owner_) delete engine;
  };
  return {new HostedEngine(options::ServeSetup::make(command.model, command.serving), command), close};
}

HostedEngine::HostedEngine(options::ServeSetup setup, const options::ServeCommand& command)
    : flags_(command.model),
      model_(std::move(setup.served)),
      engine_(std::move(setup.plan)),
      dispatcher_(engine_, monitor_, model_, command.serving) {}

ServedAdapter HostedEngine::open_adapter(const std::string& path) const {
  if (model_.limits.adapters == 0) fail("a LoRARequest needs enable_lora=True");
  const std::filesystem::path folder = resolve_adapter(path, flags_.hub_options());
  return {path, path, std::make_shared<const Adapter>(read_peft_adapter(folder, model_.adapter_limits))};
}

void HostedEngine::Monitor::post(std::function<void()> work) {
  const Lock lock(mutex);
  work();
  changed.notify_all();
}

std::shared_ptr<HostedEngine::Call> HostedEngine::start(Job job, uint64_t number) {
  if (::getpid() != owner_)
    throw RequestError(RequestError::Kind::kUnavailable, "an engine does not survive fork(); open one in this process");
  auto call = std::make_shared<Call>();
  if (job.streams) call->number = call->next_news.emplace_back(number);
  const Lock lock(monitor_.mutex);
  if (const std::optional<std::string> trouble = dispatcher_.trouble())
    throw RequestError(RequestError::Kind::kUnavailable, *trouble);
  dispatcher_.start(std::move(job), std::make_shared<CallRecipient>(call, news_), {});
  return call;
}

void HostedEngine::cancel(Call& call) {
  const Lock lock(monitor_.mutex);
  if (!call.has_ended) call.withdraw();
}

bool HostedEngine::has_ended(const Call& call, double seconds) {
  Lock lock(monitor_.mutex);
  return seconds > 0 ? wait(lock, seconds, [&] { return call.has_ended; }) : call.has_ended;
}

bool HostedEngine::wait(Lock& lock, double seconds, FunctionRef<bool()> is_over) {
  constexpr double kTickSeconds = 0.1;
  for (const Stopwatch clock; !is_over();) {
    const std::chrono::duration<double> next(std::clamp(seconds - clock.seconds(), 0.0, kTickSeconds));
    if (monitor_.changed.wait_for(lock, next, is_over)) break;
    dispatcher_.tick();
    if (clock.seconds() >= seconds) return is_over();
  }
  return true;
}

std::optional<std::string> HostedEngine::read_answer(Call& call, double seconds) {
  Lock lock(monitor_.mutex);
  if (!wait(lock, seconds, [&] { return call.has_ended || !call.unread.empty(); })) return std::nullopt;
  if (call.unread.empty()) call.require_success();
  return std::exchange(call.unread, {});
}

std::optional<std::string> HostedEngine::read_whole(Call& call, double seconds) {
  Lock lock(monitor_.mutex);
  if (!wait(lock, seconds, [&] { return call.has_ended; })) return std::nullopt;
  call.require_success();
  return call.json.value().str();
}

std::vector<uint64_t> HostedEngine::wait_for_news(double seconds) {
  Lock lock(monitor_.mutex);
  wait(lock, seconds, [&] { return !news_.empty(); });
  std::vector<uint64_t> numbers(news_.begin(), news_.end());
  news_.clear();
  return numbers;
}

std::string HostedEngine::read_events(Call& call) {
  const Lock lock(monitor_.mutex);
  call.next_news.assign(1, call.number.value());
  return std::exchange(call.unread, {});
}

}  // namespace nybble::embed
