#pragma once

// The interface between structured output and the engine. text/grammar/ implements it, and the engine asks it for a
// mask before each draw, and so knows nothing of grammars.

#include <cstdint>
#include <span>

namespace nybble {

// Says which tokens may come next in one reply. Used by one thread at a time.
class TokenConstraint {
 public:
  virtual ~TokenConstraint() = default;

  // Writes all of `mask`, in which bit t % 32 of word t / 32 allows token t; at least one is set. If it returns false,
  // any token may come and the mask means nothing. It may be slow, and throws an Error if it would be too slow.
  virtual bool fill_mask(std::span<uint32_t> mask) = 0;
  // Takes a token that the last mask allowed.
  virtual void accept(int32_t token) = 0;

  // For drafts: rewind() takes back all tokens since mark().
  virtual void mark() = 0;
  virtual void rewind() = 0;
};

}  // namespace nybble
