#include "checkpoint/dialects/module_reader.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/error.h"
#include "checkpoint/config.h"

namespace nybble {

FieldView ModuleReader::fields(std::string_view name, const Dtypes& dtypes, int word_bits, const Packing& packing,
                               int rows, int columns) {
  const bool by_outputs = packing.major == Major::kOutputs;
  const int64_t lines = by_outputs ? rows : columns;
  const int64_t field_bits = packing.whole_bytes ? 8 : bit_width(scheme_.weights.element);
  const int64_t words = ceil_div((by_outputs ? columns : rows) * field_bits, word_bits);
  return {store_.take(full(name), dtypes, packing.runs_down ? Shape{words, lines} : Shape{lines, words}), packing};
}

Dtypes ModuleReader::element_dtypes(const Packing& packing) const {
  if (scheme_.weights.element == Element::kE4M3) return {"F8_E4M3"};
  if (scheme_.weights.element == Element::kE5M2) return {"F8_E5M2"};
  // DeepSeek stores pairs of FP4 codes as signed bytes.
  if (scheme_.weights.element == Element::kE2M1) return {"U8", "I8"};
  return {packing.is_signed ? "I8" : "U8"};
}

std::string_view ModuleReader::first_of(std::initializer_list<std::string_view> names) const {
  return *std::find_if(names.begin(), names.end() - 1, [&](std::string_view name) { return has(name); });
}

void ModuleReader::codes(std::string_view name, const Packing& packing) {
  packed_.codes = fields(name, element_dtypes(packing), 8, packing, module_.outputs, module_.inputs);
}

void ModuleReader::code_words(std::string_view name, const Packing& packing) {
  packed_.codes = fields(name, {"I32"}, 32, packing, module_.outputs, module_.inputs);
}

void ModuleReader::scales(std::string_view name, Major major, int padded_groups) {
  WeightFormat& format = scheme_.weights;
  const int64_t bands = format.bands(module_.outputs);
  const int64_t groups = std::max(padded_groups, format.groups(module_.inputs));
  Dtypes dtypes = kWideFloats;
  if (format.scale == Element::kE4M3) dtypes = {"F8_E4M3"};
  if (format.scale == Element::kE8M0) dtypes = {"U8", "F8_E8M0"};
  if (format.has_blocks() && is_wide_float(format.scale)) dtypes.insert(dtypes.end(), {"F8_E8M0", "U8"});
  packed_.scales = {
      store_.take(full(name), dtypes, major == Major::kOutputs ? Shape{bands, groups} : Shape{groups, bands}), major};
  if (is_wide_float(format.scale)) format.scale = packed_.scales.tensor.wide_float().value_or(Element::kE8M0);
}

void ModuleReader::zeros(std::string_view name, const Packing& packing) {
  const WeightFormat& format = scheme_.weights;
  packed_.zeros =
      fields(name, element_dtypes(packing), 8, packing, format.bands(module_.outputs), format.groups(module_.inputs));
}

void ModuleReader::zero_words(std::string_view name, const Packing& packing, int padded_groups) {
  const WeightFormat& format = scheme_.weights;
  packed_.zeros = fields(name, {"I32"}, 32, packing, format.bands(module_.outputs),
                         std::max(padded_groups, format.groups(module_.inputs)));
}

void ModuleReader::group_indices(std::string_view name) {
  const std::vector<float> groups = vector(name, {"I32", "I64"}, module_.inputs);
  // A list of -1 stands for no order at all. A missing one is empty, and fails the audit later.
  if (scheme_.weights.group == 0 || std::ranges::count(groups, -1.0F) == std::ssize(groups)) return;
  std::vector<int32_t> order(groups.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int32_t input) { return groups[input]; });
  for (int column = 0; column < std::ssize(order); ++column) {
    if (groups[order[column]] != static_cast<float>(scheme_.weights.group_of(column))) {
      fail("tensor {} does not put {} inputs in each group", full(name), scheme_.weights.group);
    }
  }
  if (std::ranges::is_sorted(order)) return;
  if (scheme_.activations && scheme_.activations->group != 0) {
    fail("tensor {} reorders inputs that are rounded in groups, which is not supported", full(name));
  }
  packed_.order = scheme_.transform.order = order;
}

void ModuleReader::input_scale(std::string_view name, std::string_view outer_name) {
  std::optional<ActivationRounding>& rounding = scheme_.activations;
  if (rounding && rounding->has_stored_scale())
    rounding->stored_scale = scalar_scale(rounding->has_two_levels() ? outer_name : name);
}

std::vector<float> ModuleReader::vector(std::string_view name, const Dtypes& dtypes, int size) {
  return read_numbers(store_.take(full(name), dtypes, {size}));
}

float ModuleReader::scalar_scale(std::string_view name) {
  const std::vector<float> value = vector(name, kWideFloats, 1);
  if (value.empty()) return 1;
  if (!std::isnormal(value[0]) || value[0] < 0) fail("tensor {} is {}, which is no scale", full(name), value[0]);
  return value[0];
}

int ModuleReader::scalar_zero(std::string_view name, int least, int most) {
  const std::vector<float> value = vector(name, {"I8", "U8", "I32", "F8_E4M3"}, 1);
  if (value.empty()) return 0;
  if (!(value[0] >= least && value[0] <= most))
    fail("tensor {} is {}, not from {} to {}", full(name), value[0], least, most);
  return static_cast<int>(value[0]);
}

ModuleWeights ModuleReader::finish() {
  return {scheme_,
          std::make_shared<PackedWeights>(scheme_.weights, module_.outputs, module_.inputs, std::move(packed_))};
}

std::string find_shared(TensorStore& tensors, const Module& module, const std::string& ending, const Shape& shape) {
  std::string own = module.name + ending;
  if (tensors.find(own) != nullptr) return own;
  const Tensor* shared = nullptr;
  for (const Tensor* tensor : tensors.ending_in(ending)) {
    if (tensor->shape != shape) continue;
    if (shared != nullptr && !std::ranges::equal(shared->bytes, tensor->bytes)) {
      fail("tensor {} is missing, and could be {} or {}, which differ", own, shared->name, tensor->name);
    }
    shared = tensor;
  }
  return shared == nullptr ? own : shared->name;
}

Rotation read_rotation(const Tensor& matrix, double factor, bool transposed, const std::vector<float>& order) {
  if (matrix.bytes.empty()) return Rotation::hadamard(1);
  matrix.fetch(matrix.bytes);
  const int size = static_cast<int>(matrix.shape[0]);
  const std::vector<float> whole = transposed || !order.empty() ? read_numbers(matrix) : std::vector<float>{};
  const auto moved = [&](int index) { return order.empty() ? size_t{1} * index : static_cast<size_t>(order[index]); };
  const Rotation rotation = Rotation::of_matrix(size, factor, [&](int i, std::span<float> row) {
    if (whole.empty()) return read_numbers(matrix, size_t{1} * i * size, row);
    for (int j = 0; j < size; ++j) row[j] = whole[transposed ? moved(j) * size + moved(i) : moved(i) * size + moved(j)];
  });
  MappedFile::evict(matrix.bytes);
  if (!std::ranges::all_of(rotation.matrix(), [](float entry) { return std::isfinite(entry); })) {
    fail("tensor {} is not finite", matrix.name);
  }
  return rotation;
}

Rotation dummy_rotation(int size, bool hadamard) {
  const int sylvester = hadamard ? size & -size : 1;
  if (sylvester == size) return Rotation::hadamard(size);
  const Rotation inner = Rotation::hadamard(sylvester);
  return Rotation::of_matrix(size, 1, [&](int i, std::span<float> row) {
    for (int j = 0; j < size; ++j) row[j] = i / sylvester == j / sylvester ? inner.at(i % sylvester, j % sylvester) : 0;
  });
}

int read_group(const Setting& setting, int fallback) {
  return setting.value_or(0) == -1 ? 0 : read_size(setting, fallback);
}

int read_activation_group(const Setting& setting) {
  const int group = read_group(setting);
  if (group != 0 && (group < 8 || group > 256 || !std::has_single_bit<unsigned>(group))) {
    setting.reject(fmt::format("is {}, but activations are rounded in groups of a power of two from 8 to 256", group));
  }
  return group;
}

void read_block_shape(const Setting& setting, WeightFormat& format) {
  const std::vector<Setting> sides = setting.items();
  if (sides.size() != 2) setting.reject("must be two sizes, such as [128, 128]");
  format.shared_rows = read_size(sides[0]);
  format.group = read_size(sides[1]);
}

}  // namespace nybble
