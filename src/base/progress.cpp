#include "base/progress.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/interruption.h"
#include "base/strings.h"

namespace nybble {

ProgressBar::ProgressBar(std::string label, double quiet_seconds)
    : label_(std::move(label)), next_draw_(quiet_seconds), terminal_(::isatty(STDERR_FILENO) != 0) {}

ProgressBar::~ProgressBar() {
  if (drawn_ && terminal_) std::fputc('\n', stderr);
}

void ProgressBar::update(uint64_t done, uint64_t total) {
  constexpr int kWidth = 20;
  Interruption::check();
  const double now = clock_.seconds();
  if (total == 0 || complete_ || (now < next_draw_ && !(drawn_ && done >= total))) return;
  next_draw_ = now + (terminal_ ? 0.1 : 5);
  drawn_ = true;
  complete_ = done >= total;
  const double share = std::min(1.0, static_cast<double>(done) / static_cast<double>(total));
  const std::string line =
      fmt::format("{} [{:<{}}] {:3}% of {}", escape_controls(label_), std::string(share * kWidth, '#'), kWidth,
                  static_cast<int>(share * 100), format_bytes(total));
  std::fputs((terminal_ ? "\r" + line + "\x1b[K" : line + "\n").c_str(), stderr);
}

}  // namespace nybble
