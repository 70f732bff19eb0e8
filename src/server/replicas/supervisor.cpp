#include "server/replicas/supervisor.h"

#include <algorithm>
#include <csignal>

#include "base/error.h"
#include "base/interruption.h"
#include "base/log.h"

namespace nybble::server {
namespace {

constexpr double kProbeSeconds = 0.5;       // between questions after health
constexpr double kSecondsToEnd = 5;         // before a replica is killed
constexpr double kLongestRestSeconds = 30;  // between starts, and a replica that has served for so long starts at once

}  // namespace

void Supervisor::Replica::enter(State next) {
  if (const std::shared_ptr<Call> call = probe.lock()) call->cancel();
  state = next;
  in_state = {};
}

void Supervisor::Replica::start() {
  process.emplace(command);
  enter(State::kLoading);
}

bool Supervisor::Replica::finish_loading() {
  if (state != State::kLoading || !process->connect()) return false;
  enter(State::kReady);
  return true;
}

void Supervisor::Replica::ask_to_end() {
  if (state == State::kEnding || state == State::kResting) return;
  process->ask_to_end();
  enter(State::kEnding);
}

Supervisor::Supervisor(HttpServer& http, const std::vector<ReplicaCommand>& commands, double stall_seconds)
    : http_(http), stall_seconds_(stall_seconds) {
  std::signal(SIGCHLD, SIG_DFL);  // if it came ignored, nobody could learn how a replica ended
  for (const ReplicaCommand& command : commands) {
    replicas_.emplace_back().command = command;
    replicas_.back().start();
  }
  for (int loading = size(); loading > 0; Interruption::sleep(0.01)) {
    for (int index = 0; index < size(); ++index) {
      if (const auto cause = replicas_[index].process->ending()) fail("replica {} {}", index, *cause);
      if (replicas_[index].finish_loading()) --loading;
    }
  }
}

Supervisor::~Supervisor() {
  end_all();
  try {
    for (const Replica& replica : replicas_) {
      while (replica.state == State::kEnding && !replica.process->ending() &&
             replica.in_state.seconds() < kSecondsToEnd)
        Interruption::sleep(0.01);
    }
  } catch (const std::exception&) {
    log_failure("the replicas did not end in order", std::current_exception());
  }
}

Descriptor Supervisor::connect(int index) const {
  return is_ready(index) ? replicas_[index].process->connect() : Descriptor();
}

void Supervisor::end_all() {
  for (Replica& replica : replicas_) replica.ask_to_end();
}

void Supervisor::tick(FunctionRef<void(int)> on_loss) {
  for (int index = 0; index < size(); ++index) {
    const Replica& replica = replicas_[index];
    if (const auto cause = replica.state == State::kResting ? std::nullopt : replica.process->ending()) {
      replica.process->kill();  // for its ranks
      on_loss(index);
      rest(index, *cause);
    }
    advance(index);
  }
}

void Supervisor::advance(int index) {
  Replica& replica = replicas_[index];
  const double seconds = replica.in_state.seconds();
  switch (replica.state) {
    case State::kLoading:
      if (replica.finish_loading()) notice("replica {} is ready again", index);
      return;
    case State::kReady:
      if (seconds > kLongestRestSeconds) replica.next_rest_seconds = 0;
      if (replica.probe.expired() && replica.since_probe.seconds() > kProbeSeconds) ask_for_health(index);
      return;
    case State::kEnding:
      if (seconds > kSecondsToEnd) replica.process->kill();
      return;
    case State::kResting:
      if ((replica.process && !replica.process->reap()) || seconds < replica.rest_seconds) return;
      ++replica.restarts;
      try {
        replica.start();
      } catch (const Error& error) {
        rest(index, fmt::format("failed: {}", error.what()));
      }
  }
}

// A replica whose device has failed, or whose step has stalled, lives on and says so here.
void Supervisor::ask_for_health(int index) {
  Replica& replica = replicas_[index];
  replica.since_probe = {};
  Descriptor socket = connect(index);
  if (!socket) return;
  const auto judge = [&replica, index](const Answer& answer) {
    if (answer.state == Answer::State::kOpen || answer.is_ok()) return true;
    warning("replica {} {}, and is ended", index,
            answer.state == Answer::State::kBroken ? "does not answer" : "is not healthy");
    replica.ask_to_end();
    return false;
  };
  replica.probe =
      start_call(http_, std::move(socket), {"GET", "/health"}, std::max(stall_seconds_, kSecondsToEnd), judge);
}

void Supervisor::rest(int index, std::string_view cause) {
  Replica& replica = replicas_[index];
  replica.enter(State::kResting);
  replica.rest_seconds = replica.next_rest_seconds;
  replica.next_rest_seconds = std::clamp(2 * replica.rest_seconds, 1.0, kLongestRestSeconds);
  log_line("error", fmt::format("replica {} {}; it starts again in {:g} s", index, cause, replica.rest_seconds));
}

}  // namespace nybble::server
