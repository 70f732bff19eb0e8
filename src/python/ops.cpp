#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "arrays.h"
#include "base/error.h"
#include "bindings.h"
#include "embed/layer_ops.h"

namespace nybble::python {
namespace {

namespace nb = nanobind;
using namespace embed;

// The format's name, rows, columns and group; then codes, scales, zero points and the outer scale.
using Packed = std::tuple<std::string, int, int, int, Array, Array, std::optional<Array>, std::optional<Array>>;
using Options = std::tuple<std::string, int, std::string>;

void* as_stream(uintptr_t handle) { return reinterpret_cast<void*>(handle); }  // NOLINT(performance-no-int-to-ptr)

LayerOptions layer_options(const Options& options) {
  const auto& [activations, rotation, kernel] = options;
  return {activations, rotation, kernel};
}

PackedMatrix packed_matrix(const Packed& packed, Device device) {
  const auto& [name, rows, columns, group, codes, scales, zeros, outer_scale] = packed;
  if (rows < 1 || columns < 1) fail("the weights are empty");
  PackedMatrix matrix{quantizer_format(name, columns), rows, columns};
  WeightFormat& format = matrix.format;
  if (matrix.has_byte_scales() ? group != format.group : group < 0 || group % kNvBlock != 0)
    fail("{} cannot have groups of {}", name, group);
  if (zeros && !is_integer(format.element)) fail("{} has no zero points", name);
  if (outer_scale && !format.has_outer_scale()) fail("{} has no outer scale", name);
  format.group = group;
  format.zero_points = zeros.has_value();
  const size_t groups = matrix.group_index(rows, 0);
  matrix.codes =
      static_cast<uint8_t*>(dense_data(codes, "codes", device, true, rows * field_bytes(columns, format.element)));
  matrix.scales = dense_data(scales, "scales", device, matrix.has_byte_scales(), groups);
  if (zeros) matrix.zeros = static_cast<uint8_t*>(dense_data(*zeros, "zeros", device, true, groups));
  if (format.has_outer_scale())
    matrix.outer_scale =
        static_cast<float*>(dense_data(outer_scale.value_or(Array()), "outer_scale", device, false, 1));
  return matrix;
}

OpWeights weights_of(const Packed& packed, std::vector<float> bias) {
  PackedMatrix matrix = packed_matrix(packed, Device::kCpu);
  matrix.narrow_scale_type();
  const int codes = 1 << bit_width(matrix.format.element);
  if (matrix.zeros != nullptr &&
      *std::max_element(matrix.zeros, matrix.zeros + matrix.group_index(matrix.rows, 0)) >= codes)
    fail("zeros must be below {}", codes);
  return {matrix, std::move(bias)};
}

Rows output_for(const Rows& input, const OutputArray& out, Device device) {
  const Rows output = rows_of(Array(out), "out", device);
  if (output.count != input.count) fail("out has {} rows, and x has {}", output.count, input.count);
  if (output.overlaps(input)) fail("out overlaps x");
  return output;
}

void bind_context(nb::module_& module, const auto& without_gil) {
  nb::class_<KernelSet>(module, "Context")
      .def(
          "__init__",
          [](KernelSet* self, const std::string& device, int threads, int max_tokens, bool invariant) {
            if (threads < 0 || threads > 1024) fail("threads must be from 1 to 1024, or 0 for all cores");
            options::ModelOptions options{.device = device, .threads = threads};
            options.engine.arithmetic.batch_invariant = invariant;
            new (self) KernelSet(options, max_tokens);
          },
          without_gil)
      .def(
          "quantize",
          [](KernelSet& set, const Array& weight, const Packed& packed, uintptr_t stream) {
            const Rows rows = rows_of(weight, "weight", set.device());
            const PackedMatrix matrix = packed_matrix(packed, set.device());
            if (matrix.rows != rows.count || matrix.columns != rows.matrix.columns) fail("the shapes differ");
            set.quantize(rows.matrix, matrix, as_stream(stream));
          },
          without_gil)
      .def(
          "round",
          [](KernelSet& set, const std::string& format, const Array& x, const OutputArray& out, uintptr_t stream) {
            const Rows input = rows_of(x, "x", set.device());
            const Rows output = output_for(input, out, set.device());
            if (output.matrix.columns != input.matrix.columns) fail("out must have the shape of x");
            set.round(activation_rounding_named(format), input.matrix, output.matrix, input.count, as_stream(stream));
          },
          without_gil);
}

template <typename Op>
nb::class_<Op> bind_layer(nb::module_& module, const char* name) {
  return nb::class_<Op>(module, name).def("selection", [](const Op& op) {
    std::vector<std::pair<std::string, std::string>> refused;
    for (const RefusedKernel& refusal : op.selection().refused) refused.emplace_back(refusal.kernel, refusal.reason);
    return std::tuple(op.selection().kernel, op.selection().description, refused);
  });
}

void bind_linear(nb::module_& module, const auto& without_gil) {
  bind_layer<LinearOp>(module, "Linear")
      .def(
          "__init__",
          [](LinearOp* self, const std::shared_ptr<KernelSet>& set, const Packed& weight, std::vector<float> bias,
             const Options& options) {
            new (self) LinearOp(set, weights_of(weight, std::move(bias)), layer_options(options));
          },
          without_gil)
      .def(
          "apply",
          [](LinearOp& op, const Array& x, const OutputArray& out, uintptr_t stream) {
            const Rows input = rows_of(x, "x", op.set().device());
            op.apply(input.matrix, output_for(input, out, op.set().device()).matrix, input.count, as_stream(stream));
          },
          without_gil);
}

void bind_experts(nb::module_& module, const auto& without_gil) {
  // Experts, top_k, sigmoid, renormalizes, factor, groups, kept groups and the choice bias.
  using Rule = std::tuple<int, int, bool, bool, float, int, int, std::vector<float>>;
  bind_layer<ExpertsOp>(module, "Experts")
      .def(
          "__init__",
          [](ExpertsOp* self, const std::shared_ptr<KernelSet>& set, const Packed& gate_up,
             std::vector<float> gate_up_bias, const Packed& down, std::vector<float> down_bias, const Rule& rule,
             std::tuple<float, float, float> gating, const Options& options) {
            const auto& [experts, top_k, sigmoid, renormalizes, factor, groups, kept_groups, choice_bias] = rule;
            const Routing routing{{experts, top_k, sigmoid ? Scoring::kSigmoid : Scoring::kSoftmax, renormalizes,
                                   factor, groups, kept_groups},
                                  choice_bias};
            const auto& [alpha, limit, offset] = gating;
            new (self)
                ExpertsOp(set, weights_of(gate_up, std::move(gate_up_bias)), weights_of(down, std::move(down_bias)),
                          routing, {alpha, limit, offset}, layer_options(options));
          },
          without_gil)
      .def(
          "apply",
          [](ExpertsOp& op, const Array& x, const Array& router_logits, const OutputArray& out, uintptr_t stream) {
            const Device device = op.set().device();
            const Rows input = rows_of(x, "x", device);
            const Rows logits = rows_of(router_logits, "router_logits", device);
            if (logits.count != input.count) fail("router_logits has {} rows, and x has {}", logits.count, input.count);
            op.apply(input.matrix, logits.matrix, output_for(input, out, device).matrix, input.count,
                     as_stream(stream));
          },
          without_gil);
}

}  // namespace

void bind_ops(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  // Bits a code, inputs a group, and whether it has 8-bit scales, zero points and an outer scale.
  module.def("layout", [](const std::string& name, int columns) {
    const PackedMatrix matrix{quantizer_format(name, columns)};
    const WeightFormat& format = matrix.format;
    return std::tuple(bit_width(format.element), format.group, matrix.has_byte_scales(), format.zero_points,
                      format.has_outer_scale());
  });
  bind_context(module, without_gil);
  bind_linear(module, without_gil);
  bind_experts(module, without_gil);
}

}  // namespace nybble::python
