#include "backends/cuda/nccl.h"

#include <unistd.h>

#include <array>
#include <cstdlib>

#include "base/shared_library.h"
#include "ops/device_error.h"

namespace nybble::cuda {
namespace {

// The part of NCCL 2's binary interface that is used, so that building needs none of its files.
struct Nccl {
  using Id = std::array<char, 128>;
  static constexpr int kSum = 0;
  static constexpr int kFloat32 = 7;
  static constexpr int kBfloat16 = 9;

  void check(int status) const {
    if (status != 0) throw DeviceError(fmt::format("NCCL failed: {}; NCCL_DEBUG=WARN says more", describe(status)));
  }

  SharedLibrary library{"libnccl.so.2", "-tp on GPUs needs NCCL"};
  const char* (*describe)(int) = library["ncclGetErrorString"];
  int (*make_id)(Id*) = library["ncclGetUniqueId"];
  int (*join)(void**, int, Id, int) = library["ncclCommInitRank"];
  int (*abort)(void*) = library["ncclCommAbort"];
  int (*poll)(void*, int*) = library["ncclCommGetAsyncError"];
  int (*all_reduce)(const void*, void*, size_t, int, int, void*, cudaStream_t) = library["ncclAllReduce"];
  int (*all_gather)(const void*, void*, size_t, int, void*, cudaStream_t) = library["ncclAllGather"];
};

const Nccl& nccl() {
  static const Nccl kNccl;
  return kNccl;
}

constexpr size_t kOrderedValues = 1 << 20;

}  // namespace

Communicator::Communicator(RankGroup& ranks, int devices, const Queue& queue) : ranks_(ranks) {
  const Rank rank = ranks.rank();
  // NCCL refuses two ranks on one GPU, unless it takes them for two machines.
  if (ranks.on_host().count > devices) {
    ::setenv("NCCL_HOSTID", fmt::format("nybble-{}-{}", rank.index, ::getpid()).c_str(), 1);
    if (ranks.on_host().count == rank.count) ::setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  }
  // NCCL's order of addition depends on a value's place, which shows from three terms on.
  if (queue.batch_invariant && rank.count > 2) terms_ = DeviceBuffer(sizeof(float) * kOrderedValues * rank.count);
  const Nccl& api = nccl();
  Nccl::Id id{};
  if (rank.leads()) api.check(api.make_id(&id));
  std::string message(id.begin(), id.end());
  ranks.broadcast(message);
  std::ranges::copy(message, id.begin());
  api.check(api.join(&handle_, rank.count, id, rank.index));
}

Communicator::~Communicator() { nccl().abort(handle_); }

void Communicator::all_gather(const Queue& queue, const Matrix& matrix, int rows) {
  const size_t count = size_t{1} * rows * matrix.stride;
  const auto* own = static_cast<const char*>(matrix.data) + ranks_.rank().index * count * bit_width(matrix.type) / 8;
  const int type = matrix.type == Element::kF32 ? Nccl::kFloat32 : Nccl::kBfloat16;
  queue.ends_in_gemv = false;
  nccl().check(nccl().all_gather(own, matrix.data, count, type, handle_, queue.stream));
}

void Communicator::all_reduce(const Queue& queue, const Matrix& matrix, int rows) {
  const Nccl& api = nccl();
  const size_t all = size_t{1} * rows * matrix.stride;
  const int type = Nccl::kFloat32;
  queue.ends_in_gemv = false;
  if (terms_.size() == 0)
    return api.check(api.all_reduce(matrix.data, matrix.data, all, type, Nccl::kSum, handle_, queue.stream));
  for (size_t first = 0; first < all; first += kOrderedValues) {
    const size_t count = std::min(kOrderedValues, all - first);
    float* own = matrix.row<float>(0) + first;
    api.check(api.all_gather(own, terms_.as<void>(), count, type, handle_, queue.stream));
    check(launch_add_in_order(queue, terms_.as<float>(), ranks_.rank().count, static_cast<int>(count), own));
  }
}

void Communicator::wait_for(cudaEvent_t event) const {
  while (cudaEventQuery(event) == cudaErrorNotReady) {
    ranks_.check();
    int status = 0;
    nccl().check(nccl().poll(handle_, &status));
    nccl().check(status);
  }
}

}  // namespace nybble::cuda
