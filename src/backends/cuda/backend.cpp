#include "backends/cuda/backend.h"

#include <algorithm>
#include <map>

#include "backends/cuda/attention_launches.h"
#include "backends/cuda/context.h"
#include "backends/cuda/loaders.h"
#include "backends/cuda/nccl.h"
#include "backends/cuda/quantizer_launches.h"
#include "backends/cuda/sampling_launches.h"
#include "backends/cuda/self_test.h"
#include "backends/cuda/step_upload.h"
#include "backends/gpu/gpu_backend.h"
#include "base/error.h"
#include "base/strings.h"

namespace nybble::cuda {
namespace {

int device_attribute(const Platform& platform, cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, platform.index));
  return value;
}

// The H100's L2 cache keeps two copies of much, and so holds less than half its size.
Prefetch prefetch_limits(const Platform& platform) {
  constexpr double kShareOfCache = 0.4;
  constexpr double kShareOfRate = 0.77;
  const double bytes_a_cycle = 2.0 * device_attribute(platform, cudaDevAttrGlobalMemoryBusWidth) / 8 *
                               device_attribute(platform, cudaDevAttrMemoryClockRate) /
                               device_attribute(platform, cudaDevAttrClockRate);
  return {.bytes = static_cast<uint32_t>(kShareOfCache * device_attribute(platform, cudaDevAttrL2CacheSize)),
          .bytes_a_cycle = 1 + static_cast<uint32_t>(kShareOfRate * bytes_a_cycle)};
}

// Hopper has code for the kernels of every other card, and so can stand in for one in tests.
int capability_to_act_as(int own) {
  const char* variable = std::getenv("NYBBLE_CUDA_ACT_AS");
  if (variable == nullptr || *variable == 0) return own;
  if (own != 90) fail("NYBBLE_CUDA_ACT_AS needs sm_90, not sm_{}", own);
  for (const int capability : {80, 89, 120}) {
    if (ascii_lower(variable) == fmt::format("sm_{}", capability)) return capability;
  }
  fail("NYBBLE_CUDA_ACT_AS must be sm_80, sm_89 or sm_120");
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

Graph record(cudaStream_t stream, FunctionRef<void()> ops) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  std::exception_ptr failure;
  try {
    ops();
  } catch (...) {
    failure = std::current_exception();
  }
  cudaGraph_t captured = nullptr;
  const cudaError_t status = cudaStreamEndCapture(stream, &captured);
  const Owned<cudaGraph_t, cudaGraphDestroy> owner(captured);
  if (failure) std::rethrow_exception(failure);
  check(status);
  cudaGraphExec_t graph = nullptr;
  check(cudaGraphInstantiate(&graph, captured));
  return Graph(graph);
}

class CudaBackend : public gpu::GpuBackend {
 public:
  CudaBackend(const Platform& platform, const BackendOptions& options)
      : stream_(make_stream()),
        // Only the sm_90a code has the instructions that overlap kernels.
        context_{options, ThreadPool(options.threads),
                 Queue{stream_.get(), device_attribute(platform, cudaDevAttrMultiProcessorCount),
                       platform.compute_capability == 90, options.arithmetic.batch_invariant}},
        upload_(options.limits),
        sampled_(sizeof(int32_t) * options.limits.outputs, stream_.get()),
        draws_(sizeof(DrawState) * options.limits.outputs, stream_.get()),
        segments_(sizeof(LogitSegment) * options.limits.outputs * ceil_div(options.limits.vocabulary, kSegmentTokens)),
        bins_(sizeof(unsigned long long) * kCutBins * options.limits.outputs, stream_.get()),
        scores_(sizeof(TokenScores) * options.limits.outputs, stream_.get()) {
    if (context_.queue.overlaps) {
      context_.prefetch_limits = prefetch_limits(platform);
      context_.max_streamed_bytes = device_attribute(platform, cudaDevAttrMaxAccessPolicyWindowSize);
    }
    context_.spans.reserve(options.limits.sequences);
    context_.prompts.reserve(options.limits.sequences);
    context_.arrivals = DeviceBuffer(sizeof(uint32_t) * partial_blocks(context_.queue), stream_.get());
    allocate_results(options.limits, [&](size_t bytes) {
      return std::span(static_cast<std::byte*>(pinned_.emplace_back(allocate_pinned(bytes)).get()), bytes);
    });
    if (options.ranks != nullptr) communicator_.emplace(*options.ranks, platform.devices, context_.queue);
  }
  ~CudaBackend() override {
    if (!communicator_) cudaStreamSynchronize(stream_.get());
    graphs_.clear();
    communicator_.reset();
    cudaStreamSynchronize(stream_.get());
  }

  Element activation_type() const override { return Element::kBF16; }

  Matrix allocate(Element type, int rows, int columns) override {
    const int stride = round_up(columns, kRowAlignment);
    return {matrices_.emplace_back(bytes_of(type, rows) * stride, stream_.get()).as<void>(), type, columns, stride};
  }

  void upload(std::span<const float> values, const Matrix& matrix) override {
    std::vector<uint16_t> narrow(matrix.type == Element::kBF16 ? values.size() : 0);
    for (size_t i = 0; i < narrow.size(); ++i) narrow[i] = encode_bf16(values[i]);
    const size_t width = bytes_of(matrix.type, matrix.columns);
    const void* from = narrow.empty() ? static_cast<const void*>(values.data()) : narrow.data();
    check(cudaMemcpy2DAsync(matrix.data, bytes_of(matrix.type, matrix.stride), from, width, width,
                            values.size() / matrix.columns, cudaMemcpyHostToDevice, stream_.get()));
    check(cudaStreamSynchronize(stream_.get()));
  }

  void download(const Matrix& matrix, std::span<float> values) override {
    std::vector<uint16_t> narrow(matrix.type == Element::kBF16 ? values.size() : 0);
    const size_t width = bytes_of(matrix.type, matrix.columns);
    void* to = narrow.empty() ? static_cast<void*>(values.data()) : narrow.data();
    check(cudaMemcpy2DAsync(to, width, matrix.data, bytes_of(matrix.type, matrix.stride), width,
                            values.size() / matrix.columns, cudaMemcpyDeviceToHost, stream_.get()));
    check(cudaStreamSynchronize(stream_.get()));
    std::ranges::transform(narrow, values.begin(), decode_bf16);
  }

  Context& context_for_loading() {
    graphs_.clear();
    return context_;
  }
  std::unique_ptr<Linear> load_emulated(const GroupedLinear& grouped) override {
    return emulate_linear(context_for_loading(), grouped);
  }
  std::unique_ptr<Attention> load_emulated(const AttentionLayer& layer) override {
    return emulate_attention(context_for_loading(), layer);
  }
  std::unique_ptr<OpKernel> load_portable(const OpProblem& problem) override {
    return load_portable_op(context_for_loading(), problem);
  }
  std::unique_ptr<Router> load_router(const Routing& routing) override {
    return cuda::load_router(context_for_loading(), routing);
  }

  void all_reduce(const Matrix& matrix, int rows) override {
    communicator_.value().all_reduce(context_.queue, matrix, rows);
  }
  void all_gather(const Matrix& matrix, int rows) override {
    communicator_.value().all_gather(context_.queue, matrix, rows);
  }
  void sample(const Matrix& logits) override {
    check(launch_sampling(
        context_.queue, context_.step, logits,
        {draws_.as<DrawState>(), segments_.as<LogitSegment>(), bins_.as<unsigned long long>(), upload_.delivery()}));
  }

  void quantize(const Matrix& weights, const PackedMatrix& packed) override {
    check(launch_quantize(context_.queue, weights, packed));
  }
  void round(const ActivationRounding& rounding, const Matrix& from, const Matrix& to, int rows) override {
    check(launch_round(context_.queue, rounding, from, to, rows));
  }

  // All layers share the scratch, so work on two streams must not overlap. A graph is ordered by its owner.
  void use_stream(std::optional<void*> stream) override {
    int device = 0;
    check(cudaGetDevice(&device));
    if (device != 0)
      fail("GPU {} is current, but only the first visible one is used; set CUDA_VISIBLE_DEVICES", device);
    cudaStream_t next = stream ? static_cast<cudaStream_t>(*stream) : stream_.get();
    cudaStream_t last = std::exchange(context_.queue.stream, next);
    if (next == last || is_capturing(next) || is_capturing(last)) return;
    const Event done = make_event();
    check(cudaEventRecord(done.get(), last));
    check(cudaStreamWaitEvent(next, done.get()));
  }

  std::vector<double> time(FunctionRef<void()> ops, int runs) override {
    const Graph graph = record(stream_.get(), ops);
    std::vector<Event> marks;
    for (int run = 0; run <= runs; ++run) {
      check(cudaGraphLaunch(graph.get(), stream_.get()));
      check(cudaEventRecord(marks.emplace_back(make_event()).get(), stream_.get()));
    }
    check(cudaStreamSynchronize(stream_.get()));
    std::vector<double> seconds;
    for (int run = 0; run < runs; ++run) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, marks[run].get(), marks[run + 1].get()));
      seconds.push_back(milliseconds / 1e3);
    }
    return seconds;
  }

 private:
  // All that a step's launches depend on.
  struct GraphKey {
    Pass pass;
    int rows;
    int outputs;
    size_t sequences;
    int decoding;
    bool penalizes;
    bool filters;
    bool reports;
    bool has_rope_positions;
    bool has_lone_tokens;
    bool has_few_keys;

    auto operator<=>(const GraphKey&) const = default;
  };
  struct CachedGraph {
    Graph graph;
    uint64_t last_use = 0;
  };

  // Each takes memory on the device that the plan does not count. The one that was used least recently goes.
  static constexpr size_t kMaxGraphs = 512;

  static size_t bytes_of(Element type, size_t count) { return count * bit_width(type) / 8; }

  void queue_step(const Step& step, const Results& to, FunctionRef<void()> ops) override {
    upload_.send(step, reinterpret_cast<int32_t*>(to.tokens.data()), context_);
    if (!step.checks.empty()) {
      check(launch_accept_drafts(context_.queue, upload_.checks(), sampled_.as<int32_t>()));
    }
    context_.step.sampled = sampled_.as<int32_t>();
    context_.step.scores = scores_.as<TokenScores>();
    if (!comes_again(step)) return ops();
    const DeviceStep& sent = context_.step;
    CachedGraph& cached =
        graphs_[{step.pass, sent.rows, sent.outputs, step.sequences.size(), sent.decoding, sent.penalizes, sent.filters,
                 sent.reports, sent.rope_positions != nullptr, context_.has_lone_tokens, context_.has_few_keys}];
    cached.last_use = ++replays_;
    if (!cached.graph) cached.graph = record(stream_.get(), ops);
    check(cudaGraphLaunch(cached.graph.get(), stream_.get()));
    if (graphs_.size() > kMaxGraphs)
      graphs_.erase(std::ranges::min_element(graphs_, {}, [](const auto& one) { return one.second.last_use; }));
  }

  // The sampler has delivered the tokens itself, since a copy would hold up the next step.
  void queue_reading(const Results& to, int set) override {
    if (!to.scores.empty()) {
      check(cudaMemcpyAsync(to.scores.data(), scores_.as<void>(), to.scores.size(), cudaMemcpyDeviceToHost,
                            stream_.get()));
    }
    check(cudaEventRecord(marks_[set].get(), stream_.get()));
  }

  void wait_for_reading(int set) override {
    if (communicator_) communicator_->wait_for(marks_[set].get());
    check(cudaEventSynchronize(marks_[set].get()));
  }

  // Whether a step is worth a graph. With drafts the shapes are many, and a large step hides its launches anyway.
  bool comes_again(const Step& step) const {
    constexpr int kFewRows = 64;
    if (!context_.options.replays_steps || !step.media.empty()) return false;
    const int longest = std::ranges::max(step.sequences, {}, &SequenceSpan::rows).rows;
    const int drafts = context_.options.limits.drafts;
    if (longest > 1 + drafts || step.outputs() < std::ssize(step.sequences)) return false;
    return step.rows() <= kFewRows || step.rows() == longest * std::ssize(step.sequences);
  }

  Stream stream_;
  Context context_;
  StepUpload upload_;
  DeviceBuffer sampled_;
  DeviceBuffer draws_;
  DeviceBuffer segments_;
  DeviceBuffer bins_;
  DeviceBuffer scores_;
  std::vector<DeviceBuffer> matrices_;
  std::optional<Communicator> communicator_;
  std::map<GraphKey, CachedGraph> graphs_;
  uint64_t replays_ = 0;
  std::vector<PinnedMemory> pinned_;
  std::array<Event, 2> marks_ = {make_event(), make_event()};
};

}  // namespace

Context& context_for_loading(Backend& backend) { return dynamic_cast<CudaBackend&>(backend).context_for_loading(); }

bool has_device() {
  int driver = 0;
  int count = 0;
  cudaDriverGetVersion(&driver);
  return driver > 0 && cudaGetDeviceCount(&count) != cudaErrorNoDevice;
}

Platform detect_platform(int rank_on_host) {
  if (!has_device()) fail("no NVIDIA GPU with a driver was found");
  int devices = 0;
  check(cudaGetDeviceCount(&devices));
  const int index = rank_on_host % devices;
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index));
  const int capability = 10 * properties.major + properties.minor;
  if (capability < 80) fail("{} is sm_{}, and the kernels need sm_80 or later", properties.name, capability);
  size_t free = 0;
  size_t total = 0;
  if (index > 0) check(cudaSetDevice(index));
  check(cudaMemGetInfo(&free, &total));
  Platform platform{.name = properties.name,
                    .device = Device::kCuda,
                    .compute_capability = capability_to_act_as(capability),
                    .memory_bytes = free,
                    .devices = devices,
                    .index = index};
  if (has_narrow_mma(platform.compute_capability, NarrowMma::kFp8))
    platform.fp8_mma_test = test_narrow_mma(platform, NarrowMma::kFp8, load_fp8_mma_linear);
  if (has_narrow_mma(platform.compute_capability, NarrowMma::kScaled))
    platform.scaled_mma_test = test_narrow_mma(platform, NarrowMma::kScaled, load_scaled_mma_linear);
  return platform;
}

std::unique_ptr<Backend> create_backend(const Platform& platform, const BackendOptions& options) {
  if (platform.index > 0) check(cudaSetDevice(platform.index));
  return std::make_unique<CudaBackend>(platform, options);
}

}  // namespace nybble::cuda
