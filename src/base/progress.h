#pragma once

// A progress bar for work that is counted in bytes. Downloads, loading weights, `quantize` and `verify` show one.

#include <cstdint>
#include <string>

#include "base/stopwatch.h"

namespace nybble {

// Shows bytes done on standard error: a bar on a terminal, and a line now and then in a log.
// Work that ends before `quiet_seconds` shows nothing.
class ProgressBar {
 public:
  explicit ProgressBar(std::string label, double quiet_seconds = 0);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void update(uint64_t done, uint64_t total);

 private:
  std::string label_;
  Stopwatch clock_;
  double next_draw_;
  bool terminal_;
  bool drawn_ = false;
  bool complete_ = false;
};

}  // namespace nybble
