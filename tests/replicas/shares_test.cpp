// Which devices each replica gets. No machine of the tests has several GPUs, so this is all that checks it.

#include <gmock/gmock.h>

#include "cli/replica_shares.h"

namespace nybble::test {
namespace {

using cli::ReplicaShare;
using cli::share_devices;
using testing::ElementsAre;

TEST(ReplicaShares, GpusAreTakenInTurn) {
  const cli::Devices gpus{Device::kCuda, {"4", "5", "GPU-ab", "7"}, 120};
  const auto on = [](const char* names, uint64_t bytes) { return ReplicaShare{"cuda", names, bytes}; };
  EXPECT_THAT(share_devices(gpus, 3, 1), ElementsAre(on("4", 120), on("5", 120), on("GPU-ab", 120)));
  EXPECT_THAT(share_devices(gpus, 2, 2), ElementsAre(on("4,5", 120), on("GPU-ab,7", 120)));
  EXPECT_THAT(share_devices(gpus, 2, 3), ElementsAre(on("4,5,GPU-ab", 60), on("7,4,5", 60)));
}

// The plan divides a share again, among the ranks of one replica.
TEST(ReplicaShares, OneDeviceIsDividedAmongReplicasAlone) {
  EXPECT_THAT(share_devices({Device::kCuda, {"0"}, 120}, 3, 2), testing::Each(ReplicaShare{"cuda", "0", 40}));
  EXPECT_THAT(share_devices({Device::kCpu, {"cpu"}, 120}, 4, 2), testing::Each(ReplicaShare{"cpu", "", 30}));
}

TEST(ReplicaShares, OpenClRanksDoNotWrapAround) {
  const cli::Devices gpus{Device::kOpenCl, {"opencl:1", "opencl:2", "opencl:4"}, 120};
  EXPECT_THAT(share_devices(gpus, 2, 2),
              ElementsAre(ReplicaShare{"opencl:1", "", 120}, ReplicaShare{"opencl:4", "", 120}));
}

}  // namespace
}  // namespace nybble::test
