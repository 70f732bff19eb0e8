#include "serving/dispatcher.h"

#include "base/log.h"

namespace nybble {

Dispatcher::Dispatcher(Engine& engine, Executor& executor, const ServedModel& model, const ServingOptions& options)
    : executor_(executor),
      model_(model),
      max_sequences_(size_t{1} * model.limits.sequences + options.max_queued),
      stall_seconds_(options.stall_seconds),
      keep_alive_seconds_(options.keep_alive_seconds),
      seeds_(options.seed.value_or(std::random_device()())),
      loop_(engine, [this](std::vector<Output> outputs) {
        executor_.post([this, outputs = std::move(outputs)] {
          for (const Output& output : outputs) deliver(output);
        });
      }) {}

std::optional<std::string> Dispatcher::trouble() const {
  const EngineLoop::Status status = loop_.status();
  if (status.has_stopped) return fmt::format("the engine has stopped: {}", cause_of(status.failure));
  if (status.step_seconds > stall_seconds_) return fmt::format("a step has stalled for over {:g} s", stall_seconds_);
  return std::nullopt;
}

void Dispatcher::require_room(size_t sequences) const {
  if (sequences > max_sequences_)
    throw RequestError(RequestError::Kind::kInvalid,
                       fmt::format("the request has {} choices, and the queue holds {}", sequences, max_sequences_));
  if (tickets_.size() + sequences > max_sequences_)
    throw RequestError(RequestError::Kind::kBusy, fmt::format("the queue of {} sequences is full", max_sequences_));
}

void Dispatcher::start(Job job, const std::shared_ptr<Recipient>& recipient, const Stopwatch& arrival) {
  const size_t count = job.requests.size();
  require_room(count);
  std::vector<Request> requests = std::move(job.requests);
  for (Request& request : requests) {
    if (!request.sampling.seed) request.sampling.seed = seeds_();
  }
  const auto generation =
      std::make_shared<Generation>(std::move(job), recipient, model_.names.front(), arrival, metrics_);
  const uint64_t first_id = loop_.submit(std::move(requests));
  try {
    for (uint64_t id = first_id; id < first_id + count; ++id) tickets_[id] = {generation, first_id};
    recipient->on_leave([=, this] { withdraw(first_id, count, "abort"); });
  } catch (const std::exception&) {
    withdraw(first_id, count, "error");
    throw;
  }
}

void Dispatcher::deliver(const Output& output) {
  const auto found = tickets_.find(output.request);
  if (found == tickets_.end()) return;
  const Ticket ticket = found->second;
  if (output.finish == Finish::kError) {
    ++metrics_.corrupted_requests;
    return fail(ticket, RequestError::Kind::kInternal, output.error.c_str());
  }
  if (output.finish == Finish::kRefused) return fail(ticket, RequestError::Kind::kInvalid, output.error.c_str());
  const auto choice = static_cast<int>(output.request - ticket.first_id);
  try {
    ticket.generation->take(choice, output);
    if (!ticket.generation->reply().choices[choice].finished()) return;
    if (output.finish == Finish::kNotYet) loop_.cancel(output.request);
    tickets_.erase(found);
    if (ticket.generation->finished()) complete(ticket.generation);
  } catch (const RequestError& error) {
    fail(ticket, error.kind(), error.what());
  } catch (const std::exception&) {
    fail(ticket, RequestError::Kind::kInternal, cause_of(std::current_exception()));
  }
}

void Dispatcher::complete(const std::shared_ptr<Generation>& generation) {
  if (generation->streams()) return generation->close_stream();
  // Many long choices take long to spell.
  executor_.offload([this, generation = generation]() mutable {
    std::function<void(Recipient&)> end;
    try {
      end = [json = generation->whole()](Recipient& recipient) { recipient.succeed(json); };
    } catch (const std::exception&) {
      end = [error = RequestError::current()](Recipient& recipient) { recipient.fail(error); };
    }
    executor_.post([generation = std::move(generation), end = std::move(end)] { end(*generation->recipient()); });
  });
}

void Dispatcher::withdraw(uint64_t first_id, size_t count, const char* reason) {
  for (uint64_t id = first_id; id < first_id + count; ++id) {
    if (tickets_.erase(id) == 0) continue;
    ++metrics_.finished[reason];
    try {
      loop_.cancel(id);
    } catch (const std::bad_alloc&) {
      log_failure("a request runs to its end unheard", std::current_exception());
    }
  }
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): withdrawing erases the caller's.
void Dispatcher::fail(Ticket ticket, RequestError::Kind kind, const char* message) {
  withdraw(ticket.first_id, ticket.generation->reply().choices.size(), "error");
  try {
    ticket.generation->fail({kind, message});
  } catch (const std::bad_alloc&) {
    log_failure("a client gets no message", std::current_exception());
  }
}

void Dispatcher::tick() {
  if (const std::optional<std::string> message = trouble()) return fail_all(message->c_str());
  const EngineLoop::Status status = loop_.status();
  while (!tickets_.empty() && tickets_.begin()->first < status.dropped_below)
    fail(tickets_.begin()->second, RequestError::Kind::kUnavailable, cause_of(status.failure));
  for (const auto& [id, ticket] : tickets_) {
    try {
      ticket.generation->keep_alive(keep_alive_seconds_);
    } catch (const std::exception&) {
      return fail(ticket, RequestError::Kind::kInternal, cause_of(std::current_exception()));
    }
  }
}

void Dispatcher::fail_all(const char* message) {
  while (!tickets_.empty()) fail(tickets_.begin()->second, RequestError::Kind::kUnavailable, message);
}

}  // namespace nybble
