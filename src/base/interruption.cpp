#include "base/interruption.h"

#include <thread>
#include <utility>

#include "base/stopwatch.h"

namespace nybble {
namespace {

thread_local Interruption* current = nullptr;

}  // namespace

Interruption::Interruption(FunctionRef<void()> poll) : poll_(poll), outer_(std::exchange(current, this)) {}
Interruption::~Interruption() { current = outer_; }

void Interruption::check() {
  for (const Interruption* one = current; one != nullptr; one = one->outer_) one->poll_();
}

void Interruption::sleep(double seconds) {
  for (const Stopwatch clock; clock.seconds() < seconds; check())
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
}

}  // namespace nybble
