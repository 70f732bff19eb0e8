#pragma once

#include <cstddef>

#include "base/error.h"

namespace nybble {

// Bounds the time and memory of one compilation. A short schema can describe an exponentially large grammar.
class CompileBudget {
 public:
  struct Exhausted : Error {
    using Error::Error;
  };

  void spend(size_t steps) {
    if (steps > left_)
      throw Exhausted(fmt::format("the schema is too large: it takes over {} steps to compile", kSteps));
    left_ -= steps;
  }

 private:
  static constexpr size_t kSteps = 4'000'000;

  size_t left_ = kSteps;
};

}  // namespace nybble
