#include "server/dispatcher.h"

namespace nybble::server {

Dispatcher::Dispatcher(Engine& engine, HttpServer& http, const ServedModel& model, const Options& options)
    : http_(http),
      model_(model),
      most_sequences_(size_t{1} * model.limits.sequences + options.max_queued),
      seeds_(options.seed.value_or(std::random_device()())),
      loop_(engine, [this](std::vector<Output> outputs) {
        http_.post([this, outputs = std::move(outputs)] {
          for (const Output& output : outputs) deliver(output);
        });
      }) {}

void Dispatcher::require_room(size_t sequences) const {
  if (sequences > most_sequences_)
    throw ApiError(400, fmt::format("the request has {} choices, and the queue holds {}", sequences, most_sequences_));
  if (tickets_.size() + sequences > most_sequences_)
    throw ApiError(429, fmt::format("the queue of {} sequences is full", most_sequences_));
}

void Dispatcher::start(Job job, const std::shared_ptr<Exchange>& exchange, const Stopwatch& arrival) {
  const size_t count = job.requests.size();
  require_room(count);
  std::vector<Request> requests = std::move(job.requests);
  for (Request& request : requests) {
    if (!request.sampling.seed) request.sampling.seed = seeds_();
  }
  const auto generation =
      std::make_shared<Generation>(std::move(job), exchange, model_.names.front(), arrival, metrics_);
  const uint64_t first_id = loop_.submit(std::move(requests));
  for (size_t choice = 0; choice < count; ++choice)
    tickets_[first_id + choice] = {generation, static_cast<int>(choice)};
  exchange->on_leave([=, this] { withdraw(first_id, count, "abort"); });
}

void Dispatcher::deliver(const Output& output) {
  const auto found = tickets_.find(output.request);
  if (found == tickets_.end()) return;
  if (output.finish == Finish::kError) {
    ++metrics_.corrupted_requests;
    return fail(output.request, {500, output.error});
  }
  const auto [generation, choice] = found->second;
  try {
    generation->take(choice, output);
  } catch (const std::exception& error) {
    return fail(output.request, {500, error.what()});
  }
  if (!generation->reply().choices[choice].finished()) return;
  if (output.finish == Finish::kNotYet) loop_.cancel(output.request);
  tickets_.erase(found);
  if (generation->finished()) complete(generation);
}

void Dispatcher::complete(const std::shared_ptr<Generation>& generation) {
  if (generation->streams()) return generation->close_stream();
  // The log-probabilities of long prompts take long to spell.
  http_.offload([this, generation = generation]() mutable {
    HttpResponse response;
    try {
      response = generation->whole();
    } catch (const std::exception&) {
      response = ApiError::current().response();
    }
    http_.post([generation = std::move(generation), response = std::move(response)]() mutable {
      generation->exchange()->respond(std::move(response));
    });
  });
}

void Dispatcher::withdraw(uint64_t first_id, size_t count, const char* reason) {
  for (uint64_t id = first_id; id < first_id + count; ++id) {
    if (tickets_.erase(id) == 0) continue;
    loop_.cancel(id);
    ++metrics_.finished[reason];
  }
}

void Dispatcher::fail(uint64_t id, const ApiError& error) {
  const Ticket ticket = tickets_.at(id);
  withdraw(id - ticket.choice, ticket.generation->reply().choices.size(), "error");
  ticket.generation->fail(error);
}

void Dispatcher::fail_all(const ApiError& error) {
  while (!tickets_.empty()) fail(tickets_.begin()->first, error);
}

}  // namespace nybble::server
