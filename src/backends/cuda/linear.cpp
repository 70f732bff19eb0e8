#include <algorithm>
#include <atomic>

#include "backends/cuda/gemv.h"
#include "backends/cuda/input_stage.h"
#include "backends/cuda/loaders.h"
#include "backends/cuda/narrow_gemv.h"
#include "backends/cuda/repack.h"
#include "backends/cuda/tuned_linear.h"
#include "backends/cuda/warpgroup_args.h"
#include "base/log.h"
#include "ops/neighbours.h"

namespace nybble::cuda {
namespace {

constexpr int kPanelRows = 64;
// A fused router with more would not fit beside the blocks of the GEMMs around it.
constexpr int kMaxRouterBytes = 40 * 1024;

// Has `pack(member, rows, worker, bytes)` fill panels of rows on all threads, and sends them on through pinned memory
// while the next are filled. `bytes_of(n)` is the size of a member's first n rows.
void upload_panels(Context& context, uint8_t* device, int members, int rows, FunctionRef<size_t(int)> bytes_of,
                   FunctionRef<void(int, Range, int, uint8_t*)> pack) {
  const int panels_a_member = ceil_div(rows, kPanelRows);
  const int panels = members * panels_a_member;
  const auto offset_of = [&](int panel) {
    return panel / panels_a_member * bytes_of(rows) + bytes_of(panel % panels_a_member * kPanelRows);
  };
  const int batch = std::min(panels, 8 * context.pool.size());
  const size_t half = batch * bytes_of(kPanelRows);
  if (2 * half > context.staging_bytes) {
    context.staging = allocate_pinned(2 * half);
    context.staging_bytes = 2 * half;
  }
  for (int first = 0; first < panels; first += batch) {
    const int end = std::min(panels, first + batch);
    uint8_t* staging = static_cast<uint8_t*>(context.staging.get()) + first / batch % 2 * half;
    context.pool.run(end - first, [&](int task, int worker) {
      const int panel = first + task;
      const int row = panel % panels_a_member * kPanelRows;
      pack(panel / panels_a_member, {row, std::min(rows, row + kPanelRows)}, worker,
           staging + (offset_of(panel) - offset_of(first)));
    });
    check(cudaStreamSynchronize(context.queue.stream));
    check(cudaMemcpyAsync(device + offset_of(first), staging, offset_of(end) - offset_of(first), cudaMemcpyHostToDevice,
                          context.queue.stream));
  }
  check(cudaStreamSynchronize(context.queue.stream));
}

// Calls `launch` with the element as its template argument.
template <size_t kRow = 0>
void with_element(Element element, const auto& launch) {
  if constexpr (kRow < kDecoders.size()) {
    constexpr Element kElement = kDecoders[kRow].element;
    element == kElement ? check(launch.template operator()<kElement>()) : with_element<kRow + 1>(element, launch);
  }
}

void launch_gemm(const Queue& queue, const GemmArgs& args) {
  with_element(args.layout.element, [&]<Element kElement>() { return launch_gemm_of<kElement>(queue, args); });
}

// A stored scale of the inputs is applied to the sums, with that of the weights.
std::vector<float> row_scales(const LinearLayer& layer) {
  std::vector<float> scales = layer.outer_scales();
  for (float& scale : scales) scale *= layer.problem.scheme.activations.value_or(ActivationRounding{}).outer_scale();
  return scales;
}

// What the fused and the emulated GEMM share.
class PreparedLinear : public Linear {
 public:
  PreparedLinear(Context& context, const GroupedLinear& grouped)
      : context_(context),
        pairs_a_token_(grouped.pairs_a_token()),
        routed_(grouped.routing.has_value()),
        input_stage_(context, grouped) {
    const LinearProblem& problem = grouped.problem();
    if (grouped.present().size() < grouped.members.size())
      member_of_expert_ = copy_to_device(gpu::places_of_members(grouped), context.queue.stream);
    constant_ = {.outputs = problem.outputs,
                 .epilogue = problem.epilogue,
                 .gating = problem.gating,
                 .member_of_expert = member_of_expert_.as<int32_t>()};
  }

  void apply(const Matrix& input, const Matrix& output, int tokens) final {
    apply_among({.follows_router = routed_}, input, output, tokens);
  }

  void apply_among(const Neighbours& neighbours, const Matrix& input, const Matrix& output, int tokens) final {
    multiply(input, args_for(neighbours, output, tokens), tokens, neighbours);
  }

 protected:
  GemmArgs args_for(const Neighbours& neighbours, const Matrix& output, int tokens) const {
    GemmArgs gemm = constant_;
    gemm.output = output;
    gemm.rows = tokens * pairs_a_token_;
    if (routed_) gemm.routes = context_.routes;
    gemm.routes_are_old = !neighbours.follows_router;
    return gemm;
  }

  virtual void multiply(const Matrix& input, GemmArgs gemm, int tokens, const Neighbours& neighbours) = 0;

  const InputStage& input_stage() const { return input_stage_; }
  Context& context() const { return context_; }
  bool stores() const { return constant_.epilogue == Epilogue::kStore; }
  bool gated() const { return constant_.epilogue == Epilogue::kGated; }

 private:
  Context& context_;
  int pairs_a_token_;
  bool routed_;
  InputStage input_stage_;
  DeviceBuffer member_of_expert_;
  GemmArgs constant_;
};

bool fits_fp8_gemm(const GroupedLinear& grouped) {
  return std::ranges::all_of(grouped.present(), [&](int index) {
    return cuda::fits_fp8_gemm(grouped.members[index].problem.scheme, grouped.problem().inputs);
  });
}

class FusedLinear : public PreparedLinear, public TunedLinear {
 public:
  FusedLinear(Context& context, const GroupedLinear& grouped, bool warpgroups)
      : PreparedLinear(context, grouped),
        cores_(!warpgroups ? TensorCores::kMma
                           : (fits_fp8_gemm(grouped) ? TensorCores::kByteWarpgroups : TensorCores::kWarpgroups)),
        outputs_(grouped.problem().outputs),
        fits_narrow_(fits_narrow_gemv(grouped) && !context.queue.batch_invariant),
        routing_(grouped.routing),
        layout_(layout_for(grouped.problem().scheme.weights, grouped.problem().inputs).value()),
        weights_(layout_.bytes(grouped.problem().outputs) * grouped.present().size()) {
    if (cores_ == TensorCores::kByteWarpgroups && layout_.scaling == Scaling::kMx) layout_.scaling = Scaling::kFolded;
    const bool dummy = context.options.dummy_weights && outputs_ > 2 * kStripRows;
    const int rows = dummy ? 2 * kStripRows : outputs_;
    std::vector<int> members = grouped.present();
    if (dummy) members.resize(1);
    std::vector<std::vector<RowTerms>> terms;
    for (const int index : members) {
      const LinearLayer& layer = grouped.members[index];
      std::ranges::transform(row_scales(layer), layer.bias(), std::back_inserter(terms.emplace_back()),
                             [](float scale, float bias) { return RowTerms{scale, bias}; });
    }
    std::vector<std::array<WeightPanel, 2>> panels(context.pool.size());
    std::atomic<bool> folds = true;
    upload_panels(
        context, weights_.as<uint8_t>(), members.size(), rows, [&](int count) { return layout_.bytes(count); },
        [&](int member, Range range, int worker, uint8_t* strips) {
          pack(grouped.members[members[member]], terms[member], range, panels[worker], strips);
          for (int first = 0; layout_.scaling == Scaling::kFolded && first < range.size(); first += kStripRows) {
            if (!folds_exactly(layout_, strips + layout_.bytes(first))) folds = false;
          }
        });
    if (!folds) {
      cores_ = TensorCores::kWarpgroups;
      notice("a {} x {} layer stays on the bf16 tensor cores, since the scales of one row span too much for FP8",
             outputs_, grouped.problem().inputs);
    }
    if (routing_) context.expert_cores = std::min(context.expert_cores, cores_);
    if (warpgroups && context.queue.batch_invariant) context.partials.reserve(parked_bytes(context.queue));
    if (fits_narrow_ && outputs_ <= kMaxExperts + 1)
      context.mailbox.reserve(as_router().mail_bytes(), context.queue.stream);
    if (!dummy) return;
    check(launch_random_strips(context.queue, weights_.as<uint8_t>(), layout_, rows / kStripRows,
                               weights_.size() / layout_.strip_bytes));
    check(cudaStreamSynchronize(context.queue.stream));
  }

  FusedLinear(Context& context, const GroupedLinear& grouped, NarrowMma mma) : FusedLinear(context, grouped, false) {
    narrow_mma_ = mma;
    narrow_input_ = narrow_input(mma, grouped.problem().scheme, grouped.problem().inputs).value();
  }

  void look_up(const Matrix& output, int first_token) override {
    check(launch_look_up(context().queue, context().step, weights_.as<uint8_t>(), layout_.strip_bytes,
                         {first_token, first_token + outputs_}, output));
  }

  std::vector<Tile> legal_tiles(int tokens) const override {
    return cores_ == TensorCores::kMma ? std::vector<Tile>{} : cuda::legal_tiles(shape_of(tokens));
  }

  bool multiply_and_route(const Matrix& input, const RouteArgs& route) override {
    RouterGemm gemm = as_router();
    gemm.input = input;
    if (!fits_narrow_ || !stores() || outputs_ > route.rule.members() || gemm.shared_bytes(route) > kMaxRouterBytes)
      return false;
    check(launch_fused_router(context().queue, gemm, route));
    return true;
  }

  Prefetch prefetch() const override {
    Prefetch own = context().prefetch_limits;
    own.weights = weights_.as<uint8_t>();
    own.pieces = weights_.size() / Prefetch::kPieceBytes;
    own.bytes = std::min<size_t>(own.bytes, weights_.size());
    return own;
  }

 private:
  GemmArgs with_weights(GemmArgs gemm) const {
    gemm.weights = weights_.as<uint8_t>();
    gemm.layout = layout_;
    gemm.member_bytes = layout_.bytes(outputs_);
    return gemm;
  }

  RouterGemm as_router() const {
    const PrologueArgs& norm = input_stage().last();
    return {weights_.as<uint8_t>(), layout_, outputs_, {}, norm.constants.gains, norm.epsilon};
  }

  GemmShape shape_of(int tokens) const {
    const Queue& queue = context().queue;
    GemmShape shape{queue.multiprocessors, queue.batch_invariant, layout_, outputs_, tokens};
    shape.bytes = cores_ == TensorCores::kByteWarpgroups;
    if (!routing_) return shape;
    shape.expert_rows = expert_tile_rows(*routing_, tokens, queue.batch_invariant, context().expert_cores);
    return shape;
  }

  GemmCut cut_for(int tokens) const {
    return cores_ == TensorCores::kMma ? GemmCut{} : choose_cut(shape_of(tokens), tiles[bucket_of(tokens)]);
  }

  Element input_type(const GemmCut& cut) const {
    if (cores_ != TensorCores::kByteWarpgroups || cut.tile == Tile{}) return Element::kBF16;
    return layout_.element == Element::kInt8 ? Element::kInt8 : Element::kE4M3;
  }

  // In a gated layer the rows of the two parts alternate.
  void pack(const LinearLayer& layer, const std::vector<RowTerms>& terms, Range range,
            std::array<WeightPanel, 2>& panels, uint8_t* strips) const {
    const int parts = gated() ? 2 : 1;
    const auto first_of = [&](int part) { return part * layer.problem.output_columns() + range.begin / parts; };
    for (int part = 0; part < parts; ++part)
      layer.read_rows({first_of(part), first_of(part) + range.size() / parts}, panels[part]);
    for (int first = 0; first < range.size(); first += kStripRows) {
      std::array<StripRow, kStripRows> rows;
      for (int i = first; i < std::min(range.size(), first + kStripRows); ++i) {
        rows[i - first] = {&panels[i % parts], i / parts, terms[first_of(i % parts) + i / parts]};
      }
      pack_strip(layout_, rows, strips + layout_.bytes(first));
    }
  }

  void multiply(const Matrix& input, GemmArgs gemm, int tokens, const Neighbours& neighbours) override {
    gemm = with_weights(gemm);
    const auto* later = dynamic_cast<const TunedLinear*>(neighbours.prefetched);
    if (later != nullptr && (neighbours.follows_router || context().has_few_keys)) gemm.prefetch = later->prefetch();
    // The usual GEMV would need a prologue of its own too.
    if (tokens == 1 && fits_narrow_ && outputs_ <= 2 * kStripRows && input.columns > kMaxFusedInputs) {
      gemm.input = input;
      return check(launch_narrow_gemv(context().queue, gemm, input_stage().last()));
    }
    const GemmCut cut = cut_for(tokens);
    if (cores_ != TensorCores::kMma && takes_gemv(shape_of(tokens))) {
      const std::optional<PrologueArgs> prologue = input_stage().hand_over(input, gemm);
      gemm.is_beside_next = neighbours.is_beside_next;
      gemm.is_beside_last = neighbours.is_beside_last && context().queue.ends_in_gemv;
      with_element(layout_.element, [&]<Element kElement>() {
        return launch_gemv_of<kElement>(context().queue, gemm, prologue, cut.segments);
      });
      return;
    }
    if (narrow_mma_ && takes_many_rows(context().queue, gemm)) {
      const bool is_scaled = narrow_mma_ == NarrowMma::kScaled;
      input_stage().apply(input, tokens, {narrow_input_, is_scaled}, gemm, neighbours);
      return check((is_scaled ? launch_scaled_gemm : launch_fp8_gemm)(context().queue, gemm));
    }
    input_stage().apply(input, tokens, {input_type(cut)}, gemm, neighbours);
    if (cut.tile == Tile{}) {
      if (tokens <= kMaxFewRows)
        context().queue.next_reads_once = {gemm.weights, std::min(weights_.size(), context().max_streamed_bytes)};
      launch_gemm(context().queue, gemm);
      return;
    }
    WarpgroupArgs args = warpgroup_args(gemm, weights_.size() / gemm.member_bytes, cut);
    args.parked_sums = context().partials.as<float4>();
    with_element(layout_.element,
                 [&]<Element kElement>() { return launch_warpgroups_of<kElement>(context().queue, args); });
    context().queue.has_old_input = true;
  }

  TensorCores cores_;
  std::optional<NarrowMma> narrow_mma_;  // takes the many rows of TensorCores::kMma
  Element narrow_input_ = Element::kBF16;
  int outputs_;
  bool fits_narrow_;
  std::optional<RoutingRule> routing_;
  WeightLayout layout_;
  DeviceBuffer weights_;
};

std::vector<float> of_each_member(const GroupedLinear& grouped,
                                  FunctionRef<std::vector<float>(const LinearLayer&)> values_of) {
  std::vector<float> values;
  for (const int index : grouped.present())
    std::ranges::copy(values_of(grouped.members[index]), std::back_inserter(values));
  return values;
}

// Dequantizes a slice of the rows at a time, and runs the bf16 GEMM on it. Experts are multiplied as they are read.
class EmulatedLinear : public PreparedLinear {
 public:
  EmulatedLinear(Context& context, const GroupedLinear& grouped)
      : PreparedLinear(context, grouped),
        slice_layout_(layout_for({Element::kBF16}, grouped.problem().inputs).value()),
        bias_(copy_to_device(of_each_member(grouped, [](const LinearLayer& layer) { return layer.bias(); }),
                             context.queue.stream)),
        outer_scales_(copy_to_device(
            of_each_member(grouped, [](const LinearLayer& layer) { return row_scales(layer); }), context.queue.stream)),
        plain_{nullptr,
               PlainLayout(grouped.problem().scheme.weights, grouped.problem().inputs),
               bias_.as<float>(),
               outer_scales_.as<float>(),
               grouped.problem().outputs,
               grouped.problem().inputs,
               gated()},
        rows_(plain_.layout.row_bytes() * plain_.outputs * grouped.present().size()) {
    plain_.rows = rows_.as<uint8_t>();
    context.dequantized.reserve(slice_layout_.bytes(std::min(kSliceRows, plain_.outputs)));
    const auto bytes_of = [&](int count) { return plain_.layout.row_bytes() * count; };
    const std::vector<int> members = grouped.present();
    std::vector<WeightPanel> panels(context.pool.size());
    upload_panels(context, rows_.as<uint8_t>(), members.size(), plain_.outputs, bytes_of,
                  [&](int member, Range range, int worker, uint8_t* packed) {
                    grouped.members[members[member]].read_rows(range, panels[worker]);
                    for (int row = 0; row < range.size(); ++row)
                      plain_.layout.pack(panels[worker], row, packed + bytes_of(row));
                  });
  }

  void look_up(const Matrix& output, int first_token) override {
    check(launch_plain_look_up(context().queue, context().step, plain_, first_token, output));
  }

 private:
  static constexpr int kSliceRows = 4096;

  void multiply(const Matrix& input, GemmArgs gemm, int tokens, const Neighbours& neighbours) override {
    input_stage().apply(input, tokens, {}, gemm, neighbours);
    // A GEMM loads its weights before the kernel ahead of it has ended, and here that kernel writes them.
    Queue queue = context().queue;
    queue.overlaps = false;
    if (gemm.routes.tiles != nullptr) return check(launch_plain_experts(queue, plain_, gemm));
    const Matrix output = gemm.output;
    const int rows_a_column = gated() ? 2 : 1;
    gemm.weights = context().dequantized.as<uint8_t>();
    gemm.layout = slice_layout_;
    for (int first = 0; first < plain_.outputs; first += kSliceRows) {
      const Range slice = {first, std::min(plain_.outputs, first + kSliceRows)};
      check(launch_dequantize(queue, plain_, slice, slice_layout_, context().dequantized.as<uint8_t>()));
      gemm.outputs = slice.size();
      gemm.output = output.slice({slice.begin / rows_a_column, slice.end / rows_a_column});
      launch_gemm(queue, gemm);
    }
  }

  WeightLayout slice_layout_;
  DeviceBuffer bias_;
  DeviceBuffer outer_scales_;
  PlainWeights plain_;
  DeviceBuffer rows_;
};

}  // namespace

std::unique_ptr<Linear> emulate_linear(Context& context, const GroupedLinear& grouped) {
  return std::make_unique<EmulatedLinear>(context, grouped);
}

std::unique_ptr<Linear> load_mma_linear(Backend& backend, const GroupedLinear& grouped) {
  return std::make_unique<FusedLinear>(context_for_loading(backend), grouped, false);
}

std::unique_ptr<Linear> load_fp8_mma_linear(Backend& backend, const GroupedLinear& grouped) {
  return std::make_unique<FusedLinear>(context_for_loading(backend), grouped, NarrowMma::kFp8);
}

std::unique_ptr<Linear> load_scaled_mma_linear(Backend& backend, const GroupedLinear& grouped) {
  return std::make_unique<FusedLinear>(context_for_loading(backend), grouped, NarrowMma::kScaled);
}

std::unique_ptr<Linear> load_wgmma_linear(Backend& backend, const GroupedLinear& grouped) {
  return std::make_unique<FusedLinear>(context_for_loading(backend), grouped, true);
}

}  // namespace nybble::cuda
