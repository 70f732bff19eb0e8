#include "text/template/budget.h"

#include "base/error.h"
#include "base/interruption.h"

namespace nybble::jinja {
namespace {

constexpr size_t kMaxSteps = 100'000'000;
constexpr size_t kStepsBetweenChecks = 4096;
constexpr size_t kMaxBytes = 256'000'000;
// Fresh memory is mostly filled by copying, which is much faster than the scans that spend_on_bytes pays for.
constexpr size_t kCopiedBytesPerStep = 128;

thread_local Budget* current = nullptr;

}  // namespace

Budget::Budget() { current = this; }
Budget::~Budget() { current = nullptr; }

void Budget::spend(size_t steps) {
  if (current == nullptr) return;
  if ((current->steps_ + steps) / kStepsBetweenChecks != current->steps_ / kStepsBetweenChecks) Interruption::check();
  current->steps_ += steps;
  if (current->steps_ > kMaxSteps) fail("rendering takes more than {} million steps", kMaxSteps / 1'000'000);
}

void Budget::hold(size_t bytes) {
  if (current == nullptr) return;
  if (bytes > kMaxBytes - current->bytes_) fail("rendering takes more than {} MB", kMaxBytes / 1'000'000);
  spend(1 + bytes / kCopiedBytesPerStep);
  current->bytes_ += bytes;
}

void Budget::release(size_t bytes) {
  if (current != nullptr) current->bytes_ -= bytes;
}

Nesting::Nesting(int& depth, int limit) : depth_(depth) {
  if (depth_ >= limit) fail("the template nests or recurses too deeply");
  ++depth_;
}

}  // namespace nybble::jinja
