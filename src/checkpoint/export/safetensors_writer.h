#pragma once

// Writes one safetensors shard, for export.cpp. The header comes first, so that threads can then write rows at their
// final offsets.

#include <map>
#include <span>

#include "checkpoint/safetensors.h"

namespace nybble {

// A safetensors file whose tensors are filled in any order, from any thread.
class SafetensorsWriter {
 public:
  // Only the names, types and shapes of the tensors are read.
  SafetensorsWriter(const std::filesystem::path& path, std::vector<Tensor> tensors);

  uint64_t data_bytes() const { return data_bytes_; }
  void write(const std::string& tensor, uint64_t offset, std::span<const uint8_t> bytes) const;
  void commit() { file_.commit(); }

 private:
  AtomicFile file_;
  std::map<std::string, uint64_t> starts_;
  uint64_t header_bytes_ = 0;
  uint64_t data_bytes_ = 0;
};

}  // namespace nybble
