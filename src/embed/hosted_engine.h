#pragma once

// Runs requests inside the caller's process, for the C library and the Python package. It goes through the same
// Dispatcher as the server.

#include <unistd.h>

#include <condition_variable>
#include <list>
#include <mutex>

#include "options/serve_command.h"
#include "options/serve_setup.h"
#include "serving/dispatcher.h"

namespace nybble::embed {

// The server without its HTTP: an engine on a thread of its own, which any thread may give jobs and wait for.
class HostedEngine {
 public:
  // One job, until its reply has been taken.
  struct Call;

  // Takes what follows `nybble serve`.
  static std::shared_ptr<HostedEngine> open(const std::vector<std::string>& arguments);
  HostedEngine(options::ServeSetup setup, const options::ServeCommand& command);

  const ServedModel& model() const { return model_; }
  // From a directory or a hub id, for Job::adapt().
  ServedAdapter open_adapter(const std::string& path) const;
  void reset_prefix_cache() { dispatcher_.loop().reset_prefix_cache(); }

  // `number` is the caller's name for a job that streams.
  std::shared_ptr<Call> start(Job job, uint64_t number = 0);
  // Does nothing to a call that has ended.
  void cancel(Call& call);
  // Waits so long for it, if at all.
  bool has_ended(const Call& call, double seconds = 0);

  // Both give nothing if the time runs out, and throw a RequestError if the call has failed.
  // What the answer has gained since the last time, which is empty only at its end.
  std::optional<std::string> read_answer(Call& call, double seconds);
  // The JSON of the job's writer.
  std::optional<std::string> read_whole(Call& call, double seconds);

  // The numbers of the streams that have gained events or ended since they were last read; none if the time runs out.
  std::vector<uint64_t> wait_for_news(double seconds);
  // What a stream has gained. Once it has ended, read_whole() says whether it failed.
  std::string read_events(Call& call);

 private:
  // Work runs on the thread that posts it, under the lock.
  struct Monitor : Executor {
    void post(std::function<void()> work) override;
    void offload(std::function<void()> work) override { work(); }

    std::recursive_mutex mutex;
    std::condition_variable_any changed;
  };
  using Lock = std::unique_lock<std::recursive_mutex>;

  bool wait(Lock& lock, double seconds, FunctionRef<bool()> is_over);

  options::ModelOptions flags_;
  ServedModel model_;
  Engine engine_;
  pid_t owner_ = ::getpid();
  Monitor monitor_;
  std::list<uint64_t> news_;
  Dispatcher dispatcher_;
};

}  // namespace nybble::embed
