#pragma once

// Where the Dispatcher's work runs. The server implements it with its event loop and workers, and HostedEngine with a
// lock.

#include <functional>

namespace nybble {

// Both calls are safe from any thread.
class Executor {
 public:
  virtual ~Executor() = default;

  // Posted work runs in order, one piece at a time.
  virtual void post(std::function<void()> work) = 0;
  // For slow work, which may run beside the rest.
  virtual void offload(std::function<void()> work) = 0;
};

}  // namespace nybble
