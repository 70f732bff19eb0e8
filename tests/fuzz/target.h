#pragma once

#include <algorithm>
#include <random>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "text/token_constraint.h"

namespace nybble::fuzz {

// Each target defines this. It may throw an Error; anything else is a finding.
void run(std::string_view input);

inline void require(bool holds, const char* promise) {
  if (!holds) throw std::logic_error(promise);
}

// Any token that the constraint allows, if there is one, and tells it so unless that ends the reply.
inline int32_t draw(TokenConstraint* constraint, int vocabulary, int32_t end, std::minstd_rand& random) {
  std::vector<uint32_t> mask(vocabulary / 32);
  if (constraint == nullptr || !constraint->fill_mask(mask)) std::ranges::fill(mask, ~0U);
  require(std::ranges::count(mask, 0) < std::ssize(mask), "a mask allows a token");
  const auto allows = [&](int32_t token) { return (mask[token / 32] >> (token % 32) & 1) != 0; };
  // Closing marks are favoured, or no string would ever end.
  auto token = static_cast<int32_t>(random() % 2 == 0 ? "\"}],:{["[random() % 7] : random() % vocabulary);
  while (!allows(token)) token = (token + 1) % vocabulary;
  if (constraint != nullptr && token != end) constraint->accept(token);
  return token;
}

}  // namespace nybble::fuzz
