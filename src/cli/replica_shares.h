#pragma once

// Divides a machine's devices among the replicas of --data-parallel-size. replicas.cpp starts each with its share.

#include <string>
#include <vector>

#include "ops/platform.h"

namespace nybble::cli {

// Those of one kind that the server may use.
struct Devices {
  Device kind = Device::kCpu;
  std::vector<std::string> names;  // CUDA's as CUDA_VISIBLE_DEVICES takes them, and the others' as --device does
  uint64_t memory_bytes = 0;       // the least that is free on one
};

struct ReplicaShare {
  std::string device;           // its --device
  std::string visible_devices;  // its CUDA_VISIBLE_DEVICES; empty without CUDA
  uint64_t memory_bytes = 0;    // the most that it may plan for on a device

  bool operator==(const ReplicaShare&) const = default;
};

// The ranks of all replicas take the devices in turn. All get the same memory, so that they have the same limits.
std::vector<ReplicaShare> share_devices(const Devices& devices, int replicas, int ranks);

}  // namespace nybble::cli
