#pragma once

// Finds a checkpoint's tensors by name across its shards, and records which were taken, so that a missing or unused one
// stops start-up. Checkpoint owns it, and dialects take from it.

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "base/function_ref.h"
#include "checkpoint/safetensors.h"

namespace nybble {

using Dtypes = std::vector<std::string>;
inline const Dtypes kWideFloats = {"BF16", "F16", "F32"};

// The tensors of all shards of a checkpoint, and the account of which were used.
class TensorStore {
 public:
  explicit TensorStore(const std::filesystem::path& folder);

  static std::set<std::filesystem::path> shards_of(const std::filesystem::path& folder);
  // Whether the folder holds a single file, or an index and all its shards.
  static bool is_complete(const std::filesystem::path& folder);

  const Tensor* find(const std::string& name) const;
  std::vector<std::string> names() const;
  bool has_prefix(const std::string& prefix) const;
  // Remembers its answers, as every module asks for the tensors that all share.
  const std::vector<const Tensor*>& ending_in(const std::string& ending);

  // Marks a tensor as used. Another type or shape is an error, but for axes of size 1. One that is missing comes back
  // with no bytes and fails the audit, which can then also name the unused tensor that was probably meant.
  Tensor take(const std::string& name, const Dtypes& dtypes, const Shape& shape);

  // Adds a part of a tensor that was taken, under a name of its own.
  void add_view(const Tensor& view);

  // Fails unless every tensor asked for was there, and every other one is `known_unread`.
  void audit(FunctionRef<bool(const std::string&)> known_unread) const;

 private:
  std::map<std::string, Tensor> tensors_;
  std::map<std::string, std::vector<const Tensor*>> by_ending_;
  std::set<std::string> used_;
  std::vector<std::string> missing_;
};

}  // namespace nybble
