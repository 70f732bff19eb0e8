#include "checkpoint/export/safetensors_writer.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "base/json_value.h"

namespace nybble {

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path, std::vector<Tensor> tensors) : file_(path) {
  // The format allows no gaps, and readers need alignment, so the widest types go first.
  std::ranges::stable_sort(tensors, std::greater<>(), [](const Tensor& tensor) { return dtype_bits(tensor.dtype); });
  Json::object_t header = {{"__metadata__", {{"format", "pt"}}}};
  for (const Tensor& tensor : tensors) {
    const uint64_t start = starts_[tensor.name] = data_bytes_;
    data_bytes_ += std::accumulate(tensor.shape.begin(), tensor.shape.end(), int64_t{dtype_bits(tensor.dtype)},
                                   std::multiplies<>()) /
                   8;
    header.emplace(tensor.name,
                   Json{{"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {start, data_bytes_}}});
  }
  std::string text = Json(std::move(header)).dump();
  const uint64_t length = round_up(text.size(), 8);
  text.resize(length, ' ');
  file_.write(&length, sizeof length);
  file_.write(text);
  header_bytes_ = sizeof length + length;
}

void SafetensorsWriter::write(const std::string& tensor, uint64_t offset, std::span<const uint8_t> bytes) const {
  file_.write_at(header_bytes_ + starts_.at(tensor) + offset, bytes);
}

}  // namespace nybble
