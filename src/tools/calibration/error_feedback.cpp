#include "tools/calibration/error_feedback.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/error.h"
#include "formats/quantizer_loops.h"
#include "formats/scale_search.h"
#include "tools/calibration/blas.h"

#if defined(__x86_64__) && !defined(__clang__)
#define NYBBLE_FOR_EACH_SIMD __attribute__((flatten, target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define NYBBLE_FOR_EACH_SIMD
#endif

namespace nybble {
namespace {

constexpr int kRows = ErrorFeedback::kRows;

// Rows do not affect each other, so each is a lane of the vectors.
using Lanes = std::array<float, kRows>;

struct LaneScales {
  Lanes step{};
  Lanes zero{};
  Lanes block{};

  GroupScale at(int row) const { return {step[row], zero[row], block[row]}; }
  void set(int row, const GroupScale& scale) {
    step[row] = scale.step;
    zero[row] = scale.zero;
    block[row] = scale.block;
  }
};

// Consecutive places that are rounded under one scale.
struct PlaceBlock {
  int size;
  const float* shares;
  size_t stride;
  const float* costs;
  const Lanes* weights;
  Lanes* carried;  // what they take up from later blocks
  Lanes* targets;  // what each is rounded from
  Lanes* errors;
};

// `round(target, row)` is the weight that is written.
template <typename Round>
Lanes sweep(const PlaceBlock& block, Round round) {
  Lanes cost{};
  for (int place = block.size; place-- > 0;) {
    Lanes target = block.carried[place];
    for (int later = place + 1; later < block.size; ++later) {
      const float share = block.shares[place * block.stride + later];
      for (int row = 0; row < kRows; ++row) target[row] += share * block.errors[later][row];
    }
    const float unit_cost = block.costs[place];
#pragma omp simd simdlen(16)
    for (int row = 0; row < kRows; ++row) {
      const float wanted = block.weights[place][row] + target[row];
      const float written = round(wanted, row);
      block.targets[place][row] = wanted;
      block.errors[place][row] = block.weights[place][row] - written;
      cost[row] += unit_cost * (wanted - written) * (wanted - written);
    }
  }
  return cost;
}

// As encode_group() rounds.
Lanes sweep_under(const PlaceBlock& block, Element element, const LaneScales& scales) {
  Lanes inverse{};
  for (int row = 0; row < kRows; ++row) inverse[row] = 1 / scales.step[row];
  if (is_integer(element)) {
    const float top = scale_search::top_code_of(element);
    return sweep(block, [&](float value, int row) {
      const float zero = scales.zero[row];
      return (scale_search::nearest_code(value * inverse[row], zero, top) - zero) * scales.step[row];
    });
  }
  const Minifloat codec = minifloat(element);
  return sweep(block, [&](float value, int row) { return codec.round(value * inverse[row]) * scales.step[row]; });
}

int candidates_of(const WeightFormat& format) {
  if (format.scale == Element::kE8M0) return 3;
  if (format.scale == Element::kE4M3) return 12;
  return format.zero_points ? 28 : 4;
}

// Scales around the one that just holds the group's largest value.
GroupScale candidate(const WeightFormat& format, float outer_scale, float low, float high, int index) {
  const float largest = larger_magnitude(std::abs(high), low);
  const Minifloat codec = minifloat(format.element);
  if (format.scale == Element::kE8M0) {
    const float step = decode_e8m0(std::max(1, mx_scale_byte(largest, codec, ScaleRule::kRceil) - index));
    return {step, 0, step};
  }
  if (format.scale == Element::kE4M3) {
    const Minifloat scales = minifloat(format.scale);
    const auto nearest = static_cast<int>(scales.encode(largest / (codec.max * outer_scale)));
    const float block = scales.decode(std::clamp(nearest + index - 4, 1, 0x7E));
    return {block * outer_scale, 0, block};
  }
  const auto middle = static_cast<float>(middle_code(format.element));
  if (!format.zero_points) {
    const float step = scale_search::storable(format.scale, (1.02F - 0.01F * index) * largest / (middle - 1));
    return {step, middle, step};
  }
  // Each step comes with the two zero points that best centre the range.
  const int narrowing = index / 2;
  const float top = scale_search::top_code_of(format.element);
  const float step = scale_search::storable(format.scale, (1.04F - 0.025F * narrowing) * (high - low) / top);
  return {step, scale_search::nearest_code((top - (high + low) / step) / 2 + (index % 2 - 0.5F), 0, top), step};
}

// Every candidate is judged by the error that remains after feedback.
NYBBLE_FOR_EACH_SIMD void search_scales(const PlaceBlock& block, const WeightFormat& format, float outer_scale,
                                        LaneScales& best) {
  sweep(block, [](float value, int) { return value; });
  Lanes low{};
  Lanes high{};
  for (int place = 0; place < block.size; ++place) {
    for (int row = 0; row < kRows; ++row) {
      low[row] = std::min(low[row], block.targets[place][row]);
      high[row] = std::max(high[row], block.targets[place][row]);
    }
  }
  Lanes least{};
  LaneScales scales;
  for (int index = 0; index < candidates_of(format); ++index) {
    for (int row = 0; row < kRows; ++row) scales.set(row, candidate(format, outer_scale, low[row], high[row], index));
    const Lanes cost = sweep_under(block, format.element, scales);
    for (int row = 0; row < kRows; ++row) {
      if (index > 0 && !(cost[row] < least[row])) continue;
      least[row] = cost[row];
      best.set(row, scales.at(row));
    }
  }
}

NYBBLE_FOR_EACH_SIMD Lanes round_block(const PlaceBlock& block, Element element, const LaneScales& scales) {
  return sweep_under(block, element, scales);
}

std::vector<int> order_of(const Moments& moments, const WeightFormat& format) {
  std::vector<float> largest(format.groups(moments.size()));
  for (int i = 0; i < moments.size(); ++i) {
    float& own = largest[format.group_of(i)];
    own = std::max(own, moments.at(i, i));
  }
  std::vector<int> order(moments.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int i) {
    return std::tuple(largest[format.group_of(i)], format.group_of(i), moments.at(i, i), i);
  });
  return order;
}

}  // namespace

ErrorFeedback::ErrorFeedback(const Moments& moments, const WeightFormat& format, const Workers& workers)
    : format_(format), size_(moments.size()), order_(order_of(moments, format)), shares_(size_), costs_(size_) {
  // Damping has made it positive definite, but a rotation in fp32 may have undone that.
  for (float excess = 1e-4F, factor = 1;; factor = 1 + excess, excess *= 10) {
    workers.pool.run(size_, [&](int row, int) {
      for (int column = row; column < size_; ++column)
        shares_.at(row, column) = moments.at(order_[row], order_[column]);
      shares_.at(row, row) *= factor;
    });
    if (workers.algebra.cholesky(shares_.data(), size_)) break;
    if (excess > 10) fail("a layer's inputs are too large or too small to calibrate by");
  }
  workers.pool.run(size_, [&](int row, int) {
    const float diagonal = shares_.at(row, row);
    costs_[row] = diagonal * diagonal;
    for (float& share : shares_.row(row).subspan(row)) share /= diagonal;
  });
}

double ErrorFeedback::round(std::span<const float> weights, float outer_scale, WeightPanel& panel) const {
  const int rows = weights.size() / size_;
  const int width = format_.group == 0 ? 32 : format_.group;
  panel.reshape(format_, rows, size_);
  std::vector<Lanes> originals(width);
  std::vector<Lanes> carried(width);
  std::vector<Lanes> targets(width);
  std::vector<Lanes> errors(size_ + 1);
  std::vector<float> line(width);
  std::vector<uint8_t> codes(width);
  LaneScales scales;
  for (int row = 0; row < kRows && format_.group == 0; ++row)
    scales.set(row,
               choose_scale(format_, outer_scale, weights.subspan(panel.index(std::min(row, rows - 1), 0), size_)));

  double total = 0;
  for (int end = size_; end > 0; end -= width) {
    const int first = std::max(0, end - width);
    const float* shares = shares_.row(first).data();
    const PlaceBlock block{end - first,      shares + first, size_t{1} * size_, &costs_[first],
                           originals.data(), carried.data(), targets.data(),    &errors[first]};
    for (int row = 0; row < rows; ++row) {
      for (int i = 0; i < block.size; ++i) originals[i][row] = weights[panel.index(row, order_[first + i])];
    }
    std::ranges::fill(carried, Lanes{});
    blas::add_product(block.size, kRows, size_ - end, {shares + end, size_}, {errors[end].data(), kRows},
                      carried.front().data(), kRows);
    if (format_.group != 0) search_scales(block, format_, outer_scale, scales);
    const Lanes cost = round_block(block, format_.element, scales);
    for (int row = 0; row < rows; ++row) {
      total += cost[row];
      const size_t group = panel.group_index(row, format_.group_of(order_[first]));
      panel.scales[group] = scales.block[row];
      if (format_.zero_points) panel.zeros[group] = static_cast<uint8_t>(scales.zero[row]);
      for (int i = 0; i < block.size; ++i) line[i] = targets[i][row];
      encode_group(format_.element, scales.at(row), std::span(line).first(block.size), codes.data());
      for (int i = 0; i < block.size; ++i) panel.codes[panel.index(row, order_[first + i])] = codes[i];
    }
  }
  return total;
}

}  // namespace nybble
