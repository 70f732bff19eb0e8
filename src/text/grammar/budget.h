#pragma once

// The limit on the work of compiling one request's schemas. Every stage of the compiler spends from it, which is also
// where a cancelled request is noticed.

#include <cstddef>

#include "base/error.h"
#include "base/interruption.h"

namespace nybble {

// Bounds the time and memory of one compilation. A short schema can describe an exponentially large grammar.
class CompileBudget {
 public:
  static constexpr size_t kSteps = 4'000'000;

  struct Exhausted : Error {
    using Error::Error;
  };

  void spend(size_t steps) {
    if (steps > left_)
      throw Exhausted(fmt::format("the schema is too large: it takes over {} steps to compile", kSteps));
    if ((left_ - steps) / kStepsBetweenChecks != left_ / kStepsBetweenChecks) Interruption::check();
    left_ -= steps;
  }
  // About as much memory as the grammar that has been built takes.
  size_t bytes() const { return (kSteps - left_) * kBytesPerStep; }

 private:
  static constexpr size_t kBytesPerStep = 24;
  static constexpr size_t kStepsBetweenChecks = 4096;

  size_t left_ = kSteps;
};

}  // namespace nybble
