#include "checkpoint/tensor_store.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"
#include "checkpoint/hub/client.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

bool leads_down(const fs::path& path) { return !path.empty() && path.is_relative() && *path.begin() != ".."; }

// By its layout, since a machine may have many: models--NAME/blobs/HASH, blobs/HA/HASH for what models share, and
// models--NAME/snapshots/COMMIT/FILE where there are no links.
bool is_in_hub_cache(const fs::path& file) {
  const fs::path folder = file.parent_path();
  const auto is_part = [](const fs::path& path, const char* name) {
    return path.filename() == name && path.parent_path().filename().string().starts_with("models--");
  };
  return is_part(folder, "blobs") || is_part(folder.parent_path(), "snapshots") ||
         (folder.parent_path().filename() == "blobs" && hub::is_hash(file.filename().string()));
}

Shape without_ones(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

std::string name_some(std::string_view state, std::vector<std::string> names) {
  constexpr size_t kShown = 3;
  const size_t count = names.size();
  names.resize(std::min(count, kShown));
  return fmt::format("{} tensor{} {}{}", state, count > 1 ? "s" : "", join(names),
                     count > kShown ? fmt::format(" and {} more", count - kShown) : "");
}

}  // namespace

// The single file wins over an index, as in transformers.
std::set<fs::path> TensorStore::shards_of(const fs::path& folder) {
  if (fs::exists(folder / kSingleFile)) return {folder / kSingleFile};
  std::set<fs::path> shards;
  for (const auto& [tensor, file] : Setting::load_if_present(folder / kIndexFile)["weight_map"].entries()) {
    const fs::path name = fs::path(file.as<std::string>()).lexically_normal();
    if (!leads_down(name) || name.native().find('\0') != std::string::npos)
      file.reject("names a file outside the model's folder");
    if (!shards.insert(folder / name).second) continue;
    const fs::path target = fs::weakly_canonical(folder / name);
    if (!leads_down(target.lexically_relative(fs::canonical(folder))) && !is_in_hub_cache(target))
      file.reject(
          fmt::format("names a link to {}, outside the model's folder and the hub's cache; use a copy or a hard link",
                      target.string()));
  }
  return shards;
}

TensorStore::TensorStore(const fs::path& folder) {
  const std::set<fs::path> shards = shards_of(folder);
  if (shards.empty()) fail("{} holds neither {} nor the shards of {}", folder.string(), kSingleFile, kIndexFile);
  for (const fs::path& shard : shards) {
    for (const Tensor& tensor : read_safetensors(shard)) {
      if (!tensors_.emplace(tensor.name, tensor).second) {
        fail("tensor {} is stored twice, the second time in {}", tensor.name, shard.string());
      }
    }
  }
}

bool TensorStore::is_complete(const fs::path& folder) {
  const std::set<fs::path> shards = shards_of(folder);
  return !shards.empty() && std::ranges::all_of(shards, [](const fs::path& shard) { return fs::exists(shard); });
}

const Tensor* TensorStore::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

std::vector<std::string> TensorStore::names() const {
  std::vector<std::string> all;
  all.reserve(tensors_.size());
  for (const auto& [name, tensor] : tensors_) all.push_back(name);
  return all;
}

bool TensorStore::has_prefix(const std::string& prefix) const {
  const auto next = tensors_.lower_bound(prefix);
  return next != tensors_.end() && next->first.starts_with(prefix);
}

const std::vector<const Tensor*>& TensorStore::ending_in(const std::string& ending) {
  if (const auto known = by_ending_.find(ending); known != by_ending_.end()) return known->second;
  std::vector<const Tensor*> found;
  for (const auto& [name, tensor] : tensors_) {
    if (name.ends_with(ending)) found.push_back(&tensor);
  }
  return by_ending_.emplace(ending, std::move(found)).first->second;
}

Tensor TensorStore::take(const std::string& name, const Dtypes& dtypes, const Shape& shape) {
  const Tensor* tensor = find(name);
  if (tensor == nullptr) {
    missing_.push_back(name);
    return {name, dtypes.front(), shape};
  }
  if (std::ranges::find(dtypes, tensor->dtype) == dtypes.end() || without_ones(tensor->shape) != without_ones(shape)) {
    fail("tensor {} is {} {}, but the config calls for {} {}", name, tensor->dtype, to_string(tensor->shape),
         join(dtypes, " or "), to_string(shape));
  }
  used_.insert(name);
  return {name, tensor->dtype, shape, tensor->bytes, tensor->file, tensor->transposed};
}

void TensorStore::add_view(const Tensor& view) {
  if (!tensors_.emplace(view.name, view).second) fail("tensor {} is stored both alone and in a stack", view.name);
}

void TensorStore::audit(FunctionRef<bool(const std::string&)> known_unread) const {
  std::vector<std::string> unused;
  for (const auto& [name, tensor] : tensors_) {
    if (!used_.contains(name) && !known_unread(name)) unused.push_back(name);
  }
  std::vector<std::string> faults;
  if (!missing_.empty()) faults.push_back(name_some("missing", missing_));
  if (!unused.empty()) faults.push_back(name_some("unused", unused));
  if (!faults.empty()) fail("the checkpoint does not match its config: {}", join(faults, "; "));
}

}  // namespace nybble
