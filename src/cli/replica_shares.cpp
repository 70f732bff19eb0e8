#include "cli/replica_shares.h"

#include <algorithm>

#include "base/strings.h"

namespace nybble::cli {

std::vector<ReplicaShare> share_devices(const Devices& devices, int replicas, int ranks) {
  const auto count = static_cast<int>(devices.names.size());
  const bool is_cuda = devices.kind == Device::kCuda;
  std::vector<ReplicaShare> shares(replicas);
  std::vector<int> users(count);
  for (int replica = 0; replica < replicas; ++replica) {
    const int first = replica * ranks % count;
    // OpenCL's ranks take only the devices from their first one's on.
    std::vector<std::string> own(std::min(ranks, is_cuda ? count : count - first));
    for (int rank = 0; rank < std::ssize(own); ++rank) {
      own[rank] = devices.names[(first + rank) % count];
      ++users[(first + rank) % count];
    }
    shares[replica] = is_cuda ? ReplicaShare{"cuda", join(own, ",")} : ReplicaShare{own.front()};
  }
  for (ReplicaShare& share : shares) share.memory_bytes = devices.memory_bytes / std::ranges::max(users);
  return shares;
}

}  // namespace nybble::cli
