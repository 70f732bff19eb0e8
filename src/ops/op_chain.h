#pragma once

// Portable ops of which each reads only the whole output of the one before, taken as one op so that a row of the kernel
// table can claim them together. A link with no inputs changes that output in place, and the first may have a cache.
// Its name is theirs with "+" between. compile/ makes one only where such a row accepts it, so it has a reference but
// no portable kernel.

#include "ops/portable_op.h"

namespace nybble {

class OpChain : public PortableOp {
 public:
  // Its inputs are those of the first link, and then those of each later link but its first.
  static OpProblem of(std::vector<OpProblem> links);
  explicit OpChain(std::vector<OpProblem> links);

  const std::vector<OpProblem>& links() const { return links_; }

  std::string_view name() const override { return name_; }
  std::string describe() const override;
  int64_t state_floats() const override;
  int cached_columns() const override { return links_.front().op->cached_columns(); }
  int kv_kind() const override { return links_.front().op->kv_kind(); }
  int entry_tokens() const override { return links_.front().op->entry_tokens(); }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

 private:
  std::vector<OpProblem> links_;
  std::string name_;
};

// The links of a chain, or a problem of one op as its only link.
std::span<const OpProblem> links_of(const OpProblem& problem);
template <typename T>
const T& op_of(const OpProblem& problem, int link = 0) {
  return dynamic_cast<const T&>(*links_of(problem)[link].op);
}

}  // namespace nybble
