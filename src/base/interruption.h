#pragma once

// Cooperative cancellation. The server or the Python module installs a poll for its thread, and slow work far below,
// such as parsing, tokenizing or downloading, calls check() without knowing who asked.

#include "base/function_ref.h"

namespace nybble {

// While one lives, the long waits and loops of its thread call `poll` now and then, which throws to end them.
class Interruption {
 public:
  explicit Interruption(FunctionRef<void()> poll);
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption();

  static void check();
  static void sleep(double seconds);

 private:
  FunctionRef<void()> poll_;
  Interruption* outer_;
};

// For a hot loop: calls Interruption::check() once in so many steps that it costs nothing.
class CheckEvery {
 public:
  void step() {
    if (++steps_ % kSteps == 0) Interruption::check();
  }

 private:
  static constexpr unsigned kSteps = 1024;

  unsigned steps_ = 0;
};

}  // namespace nybble
