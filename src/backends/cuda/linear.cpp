#include <algorithm>

#include "backends/cuda/input_stage.h"
#include "backends/cuda/repack.h"

namespace nybble::cuda {
namespace {

constexpr int kPanelRows = 128;

// Has `pack(rows, worker, bytes)` fill panels of rows on all threads, and sends them on through pinned memory.
// `bytes_of(n)` is the size of the first n rows.
void upload_panels(Context& context, uint8_t* device, int rows, FunctionRef<size_t(int)> bytes_of,
                   FunctionRef<void(Range, int, uint8_t*)> pack) {
  const int batch_rows = kPanelRows * 4 * context.pool.size();
  if (const size_t bytes = bytes_of(std::min(rows, batch_rows)); bytes > context.staging_bytes) {
    context.staging = allocate_pinned(bytes);
    context.staging_bytes = bytes;
  }
  auto* staging = static_cast<uint8_t*>(context.staging.get());
  for (int first = 0; first < rows; first += batch_rows) {
    const int count = std::min(batch_rows, rows - first);
    context.pool.run(ceil_div(count, kPanelRows), [&](int panel, int worker) {
      const int at = panel * kPanelRows;
      pack({first + at, first + std::min(count, at + kPanelRows)}, worker, staging + bytes_of(at));
    });
    copy_to_device(device + bytes_of(first), staging, bytes_of(count), context.queue.stream);
  }
}

template <size_t kRow = 0>
void launch_product(const Queue& queue, const ProductArgs& args) {
  if constexpr (kRow < kDecoders.size()) {
    constexpr Element kElement = kDecoders[kRow].element;
    args.layout.element == kElement ? check(launch_product_of<kElement>(queue, args))
                                    : launch_product<kRow + 1>(queue, args);
  }
}

// What the fused and the emulated product share.
class PreparedLinear : public Linear {
 public:
  PreparedLinear(Context& context, const LinearLayer& layer)
      : context_(context),
        outputs_(layer.problem.outputs),
        epilogue_(layer.problem.epilogue),
        input_stage_(context, layer) {}

  void apply(const Matrix& input, const Matrix& output, int rows) final {
    ProductArgs product{.outputs = outputs_, .epilogue = epilogue_, .output = output, .rows = rows};
    input_stage_.apply(input, product);
    multiply(product);
  }

 protected:
  virtual void multiply(ProductArgs product) = 0;

  Context& context() const { return context_; }
  bool gated() const { return epilogue_ == Epilogue::kGated; }

 private:
  Context& context_;
  int outputs_;
  Epilogue epilogue_;
  InputStage input_stage_;
};

class FusedLinear : public PreparedLinear {
 public:
  FusedLinear(Context& context, const LinearLayer& layer)
      : PreparedLinear(context, layer),
        layout_(layout_for(layer.problem.scheme.weights, layer.problem.inputs).value()),
        weights_(layout_.bytes(layer.problem.outputs)) {
    const int outputs = layer.problem.outputs;
    const int rows = context.options.dummy_weights ? std::min(outputs, 2 * kStripRows) : outputs;
    std::vector<RowTerms> terms(outputs);
    std::ranges::transform(layer.outer_scales(), layer.bias(), terms.begin(),
                           [](float scale, float bias) { return RowTerms{scale, bias}; });
    std::vector<std::array<WeightPanel, 2>> panels(context.pool.size());
    upload_panels(
        context, weights_.as<uint8_t>(), rows, [&](int count) { return layout_.bytes(count); },
        [&](Range range, int worker, uint8_t* strips) { pack(layer, terms, range, panels[worker], strips); });
    if (rows == outputs) return;
    check(launch_random_strips(context.queue, weights_.as<uint8_t>(), layout_, rows / kStripRows,
                               ceil_div(outputs, kStripRows)));
    check(cudaStreamSynchronize(context.queue.stream));
  }

  void look_up(const Matrix& output) override {
    check(launch_look_up(context().queue, context().step, weights_.as<uint8_t>(), layout_.strip_bytes, output));
  }

 private:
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

  void multiply(ProductArgs product) override {
    product.weights = weights_.as<uint8_t>();
    product.layout = layout_;
    launch_product(context().queue, product);
  }

  WeightLayout layout_;
  DeviceBuffer weights_;
};

// Dequantizes a slice of the rows at a time, and runs the bf16 product on it.
class EmulatedLinear : public PreparedLinear {
 public:
  EmulatedLinear(Context& context, const LinearLayer& layer)
      : PreparedLinear(context, layer),
        slice_layout_(layout_for({Element::kBF16}, layer.problem.inputs).value()),
        bias_(copy_to_device(layer.bias(), context.queue.stream)),
        outer_scales_(copy_to_device(layer.outer_scales(), context.queue.stream)),
        plain_{nullptr,
               PlainLayout(layer.problem.scheme.weights, layer.problem.inputs),
               bias_.as<float>(),
               outer_scales_.as<float>(),
               layer.problem.outputs,
               layer.problem.inputs,
               gated()},
        rows_(plain_.layout.row_bytes() * plain_.outputs) {
    plain_.rows = rows_.as<uint8_t>();
    context.dequantized.reserve(slice_layout_.bytes(std::min(kSliceRows, plain_.outputs)));
    const auto bytes_of = [&](int count) { return plain_.layout.row_bytes() * count; };
    std::vector<WeightPanel> panels(context.pool.size());
    upload_panels(context, rows_.as<uint8_t>(), plain_.outputs, bytes_of,
                  [&](Range range, int worker, uint8_t* packed) {
                    layer.read_rows(range, panels[worker]);
                    for (int row = 0; row < range.size(); ++row)
                      plain_.layout.pack(panels[worker], row, packed + bytes_of(row));
                  });
  }

  void look_up(const Matrix& output) override {
    check(launch_plain_look_up(context().queue, context().step, plain_, output));
  }

 private:
  static constexpr int kSliceRows = 4096;

  void multiply(ProductArgs product) override {
    // A product loads its weights before the kernel ahead of it has ended, and here that kernel writes them.
    Queue queue = context().queue;
    queue.overlaps = false;
    const Matrix output = product.output;
    const int rows_a_column = gated() ? 2 : 1;
    product.weights = context().dequantized.as<uint8_t>();
    product.layout = slice_layout_;
    for (int first = 0; first < plain_.outputs; first += kSliceRows) {
      const Range slice = {first, std::min(plain_.outputs, first + kSliceRows)};
      check(launch_dequantize(queue, plain_, slice, slice_layout_, context().dequantized.as<uint8_t>()));
      product.outputs = slice.size();
      product.output = output.slice({slice.begin / rows_a_column, slice.end / rows_a_column});
      launch_product(queue, product);
    }
  }

  WeightLayout slice_layout_;
  DeviceBuffer bias_;
  DeviceBuffer outer_scales_;
  PlainWeights plain_;
  DeviceBuffer rows_;
};

}  // namespace

std::unique_ptr<Linear> load_linear(Context& context, const LinearLayer& layer, bool emulated) {
  if (emulated) return std::make_unique<EmulatedLinear>(context, layer);
  return std::make_unique<FusedLinear>(context, layer);
}

}  // namespace nybble::cuda
