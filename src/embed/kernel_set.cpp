#include "embed/kernel_set.h"

#include "backends/registry/registry.h"
#include "base/error.h"
#include "base/log.h"

namespace nybble::embed {

Matrix rows_from(Matrix matrix, int first) {
  matrix.data = static_cast<char*>(matrix.data) + size_t{1} * first * matrix.stride * bit_width(matrix.type) / 8;
  return matrix;
}

KernelSet::KernelSet(const options::ModelOptions& options, int max_tokens)
    : options_(options.resolved()), platform_(detect_platform(options.device)), max_tokens_(max_tokens) {
  constexpr int kMaxTokens = 1 << 16;
  if (max_tokens < 1 || max_tokens > kMaxTokens) fail("max_tokens must be from 1 to {}", kMaxTokens);
  backend_ = create_backend(platform_, {options_.threads, options_.arithmetic, {.rows = max_tokens}});
}

std::unique_lock<std::mutex> KernelSet::enter(std::optional<void*> stream) {
  std::unique_lock lock(mutex_);
  backend_->use_stream(stream);
  return lock;
}

void KernelSet::in_pieces(int rows, void* stream, FunctionRef<void(Range)> run) {
  const auto lock = enter(stream);
  for (int first = 0; first < rows;) {
    const int count = std::min(max_tokens_, rows - first);
    run({first, first + count});
    first += count;
  }
}

void KernelSet::quantize(const Matrix& weights, const PackedMatrix& packed, void* stream) {
  const auto lock = enter(stream);
  backend_->quantize(weights, packed);
}

void KernelSet::round(const ActivationRounding& rounding, const Matrix& from, const Matrix& to, int rows,
                      void* stream) {
  in_pieces(rows, stream, [&](Range piece) {
    backend_->round(rounding, rows_from(from, piece.begin), rows_from(to, piece.begin), piece.size());
  });
}

std::unique_ptr<Linear> KernelSet::load(const GroupedLinear& grouped, bool may_approximate, const std::string& kernel,
                                        Selection& chosen) {
  KernelOverrides overrides = options_.kernels;
  (grouped.routing ? overrides.moe : overrides.linear) = kernel;
  Arithmetic arithmetic = options_.arithmetic;
  arithmetic.may_approximate = may_approximate;
  chosen = (grouped.routing ? select_experts : select_linear)(kernel_table(), platform_, grouped.problem(), arithmetic,
                                                              resolve_overrides(kernel_table(), overrides));
  if (chosen.emulated() && !chosen.forced)
    warning("a layer runs on the slow emulation ({})", describe_refusals(chosen));
  std::unique_ptr<Linear> linear = chosen.load(*backend_, grouped);
  linear->tiles =
      options_.tiles.choices(TileKey::of(platform_.name, chosen.kernel, grouped, arithmetic.batch_invariant));
  return linear;
}

Matrix KernelSet::pair_matrix(int use, int top_k, int columns) {
  Matrix& matrix = pair_matrices_[{use, top_k, columns}];
  if (matrix.data == nullptr) matrix = backend_->allocate(activation_type(), max_tokens_ * top_k, columns);
  return matrix;
}

}  // namespace nybble::embed
