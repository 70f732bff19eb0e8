#include "media/processor.h"

#include <fmt/core.h>

namespace nybble {

int read_count(const Setting& setting, int fallback, int most) {
  const int count = setting.value_or(fallback);
  if (count < 1 || count > most) setting.reject(fmt::format("must be from 1 to {}, not {}", most, count));
  return count;
}

}  // namespace nybble
