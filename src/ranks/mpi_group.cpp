#include "ranks/mpi_group.h"

#include <algorithm>
#include <cstring>
#include <thread>
#include <vector>

#include "base/machine.h"
#include "base/shared_library.h"
#include "base/stopwatch.h"
#include "ops/device_error.h"

namespace nybble::ranks {
namespace {

// The part of Open MPI's binary interface that is used, so that building needs none of its files.
struct OpenMpi {
  static constexpr int kThreadSerialized = 2;

  SharedLibrary library{"libmpi.so.40", "ranks under mpirun need Open MPI"};
  void* world = library["ompi_mpi_comm_world"];
  void* byte = library["ompi_mpi_byte"];
  int (*init)(int*, char***, int, int*) = library["MPI_Init_thread"];
  int (*finalize)() = library["MPI_Finalize"];
  int (*start_all_gather)(const void*, int, void*, void*, int, void*, void*, void**) = library["MPI_Iallgather"];
  int (*test)(void**, int*, void*) = library["MPI_Test"];
};

void require_success(int status) {
  if (status != 0) throw DeviceError(fmt::format("MPI failed with error {}", status));
}

// MPI's own sums add in an order that depends on their size, so it only gathers.
class MpiGroup : public RankGroup {
 public:
  explicit MpiGroup(const Launch& launch)
      : RankGroup(launch.rank, launch.on_host), outbox_(kBoxBytes), boxes_(kBoxBytes * launch.rank.count) {
    int granted = 0;
    static const int kStatus = mpi_.init(nullptr, nullptr, OpenMpi::kThreadSerialized, &granted);  // once a process
    require_success(kStatus);
  }

  uint64_t least(uint64_t value) {
    std::memcpy(outbox(), &value, sizeof value);
    const Boxes boxes = exchange(sizeof value);
    for (int other = 0; other < rank().count; ++other) {
      uint64_t theirs = 0;
      std::memcpy(&theirs, boxes.first + other * boxes.stride, sizeof theirs);
      value = std::min(value, theirs);
    }
    return value;
  }

  void close() override {
    std::string nothing;
    if (rank().leads()) broadcast(nothing);
    require_success(mpi_.finalize());
  }

 private:
  std::byte* outbox() override { return outbox_.data(); }

  // MPI's own waits would spin for as long as a server is idle.
  Boxes exchange(size_t bytes) override {
    constexpr double kPollSeconds = 2e-3;
    constexpr double kLongestNap = 2e-3;
    const int size = std::max(1, static_cast<int>(bytes));
    void* request = nullptr;
    require_success(
        mpi_.start_all_gather(outbox_.data(), size, mpi_.byte, boxes_.data(), size, mpi_.byte, mpi_.world, &request));
    for (const Stopwatch clock;;) {
      int done = 0;
      require_success(mpi_.test(&request, &done, nullptr));
      if (done != 0) return {boxes_.data(), static_cast<size_t>(size)};
      if (clock.seconds() < kPollSeconds) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::duration<double>(std::min(kLongestNap, clock.seconds() / 64)));
      }
    }
  }

  OpenMpi mpi_;
  std::vector<std::byte> outbox_;
  std::vector<std::byte> boxes_;
};

int launch_number(const std::string& name, int fallback) {
  const std::optional<std::string> text = environment_variable(("OMPI_COMM_WORLD_" + name).c_str());
  return text ? std::atoi(text->c_str()) : fallback;
}

}  // namespace

std::optional<Launch> mpi_launch() {
  const Launch launch = {{launch_number("RANK", 0), launch_number("SIZE", 1)},
                         {launch_number("LOCAL_RANK", 0), std::max(1, launch_number("LOCAL_SIZE", 1))}};
  return launch.rank.count > 1 ? std::optional(launch) : std::nullopt;
}

uint64_t least_over_ranks(const Launch& launch, uint64_t own) { return MpiGroup(launch).least(own); }

std::unique_ptr<RankGroup> join_mpi(const Launch& launch) { return std::make_unique<MpiGroup>(launch); }

}  // namespace nybble::ranks
