#include "serving/reply.h"

#include <fmt/core.h>

#include <random>

namespace nybble {

std::string random_id() {
  thread_local std::random_device source;
  return fmt::format("{:08x}{:08x}{:08x}", source(), source(), source());
}

}  // namespace nybble
