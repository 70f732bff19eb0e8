#pragma once

// Keeps the replicas running, for the front: starts them, asks for their health, ends one that is beyond help, and
// starts it again. All of it happens on the server's thread.

#include <deque>

#include "base/function_ref.h"
#include "base/stopwatch.h"
#include "server/replicas/call.h"

namespace nybble::server {

class Supervisor {
 public:
  // Returns once all have loaded the model, and fails with the cause if one cannot. A replica that does not answer for
  // `stall_seconds` is ended.
  Supervisor(HttpServer& http, const std::vector<ReplicaCommand>& commands, double stall_seconds);
  // Gives them a few seconds to end in order.
  ~Supervisor();

  int size() const { return static_cast<int>(replicas_.size()); }
  bool is_ready(int index) const { return replicas_[index].state == State::kReady; }
  uint64_t restarts(int index) const { return replicas_[index].restarts; }
  // None unless it is ready, and has room for a connection.
  Descriptor connect(int index) const;

  // Call it a few times a second, until shutdown. It tells `on_loss` of each replica that has ended.
  void tick(FunctionRef<void(int)> on_loss);
  void end_all();

 private:
  enum class State : uint8_t { kLoading, kReady, kEnding, kResting };

  struct Replica {
    ReplicaCommand command;
    std::optional<ReplicaProcess> process;  // while it rests, what is left of the last one
    State state = State::kResting;
    Stopwatch in_state;
    std::weak_ptr<Call> probe;
    Stopwatch since_probe;
    double rest_seconds = 0;       // before its next start
    double next_rest_seconds = 0;  // if it then ends soon
    uint64_t restarts = 0;

    void enter(State next);
    void start();
    // Whether it has just become ready.
    bool finish_loading();
    void ask_to_end();
  };

  void advance(int index);
  void ask_for_health(int index);
  void rest(int index, std::string_view cause);

  HttpServer& http_;
  double stall_seconds_;
  std::deque<Replica> replicas_;
};

}  // namespace nybble::server
