#pragma once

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

}  // namespace nybble
