#include "tools/verify/bench.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "backends/registry/registry.h"

namespace nybble {
namespace {

// Attention reads a prompt in two chunks, and then decodes across the border of a page.
constexpr std::array kAttentionSteps = {100, 154, 1, 1, 1, 1};
static_assert(std::accumulate(kAttentionSteps.begin(), kAttentionSteps.end(), 0) == kBenchContext);

// `count` rows of `values`, from row `first` on and round again.
std::vector<float> cycled(const std::vector<float>& values, size_t columns, int first, int count) {
  std::vector<float> rows;
  for (int row = first; row < first + count; ++row) {
    const float* from = &values[row % (values.size() / columns) * columns];
    rows.insert(rows.end(), from, from + columns);
  }
  return rows;
}

int values_a_token(const Recording& recording) {
  int widest = recording.routers.empty() ? 0 : std::max(kMaxExperts, 64 * kMaxChoices);
  for (const auto& [slot, rows] : recording.linears) {
    const LinearProblem& problem = slot.grouped.problem();
    widest = std::max(
        widest, slot.grouped.pairs_a_token() * round_up(std::max(problem.inputs, problem.outputs), kRowAlignment));
  }
  for (const auto& [slot, rows] : recording.attentions) widest = std::max(widest, slot.layer.problem.input_columns());
  return widest;
}

}  // namespace

float noise(uint64_t key, uint64_t index) { return static_cast<float>(random_bits(key, index) >> 40) * 0x1p-22F - 2; }

Bench::Bench(const Platform& platform, const BackendOptions& options, const Recording& recording)
    : backend_(create_backend(platform, options)),
      input_(backend_->allocate(Element::kF32, options.limits.rows, values_a_token(recording))),
      output_(backend_->allocate(Element::kF32, options.limits.rows, input_.columns)) {}

Matrix Bench::shaped(const Matrix& room, bool wide, int columns) const {
  return {room.data, wide ? Element::kF32 : backend_->activation_type(), columns, round_up(columns, kRowAlignment)};
}

// To the grouped GEMM's own experts, where it has enough.
std::unique_ptr<Router> Bench::route(const GroupedLinear& grouped, Range tokens) const {
  if (!grouped.routing) return nullptr;
  const RoutingRule& rule = *grouped.routing;
  const Scoring scoring = rule.scoring == Scoring::kEveryExpert ? rule.scoring : Scoring::kSoftmax;
  std::unique_ptr<Router> router = backend_->load_router(
      {{.experts = rule.experts, .top_k = rule.top_k, .scoring = scoring, .shared = rule.shared}});
  std::vector<float> logits;
  for (int token = tokens.begin; token < tokens.end; ++token) {
    for (int expert = 0; expert < rule.members(); ++expert) {
      logits.push_back(noise(token % kRecordedLinearRows, expert) -
                       (grouped.members[expert].parts.empty() ? 8.0F : 0.0F));
    }
  }
  const Matrix scores = shaped(output_, true, rule.members());
  backend_->upload(logits, scores);
  router->route(scores, tokens.size());
  return router;
}

std::vector<float> Bench::run(Linear& kernel, const GroupedLinear& grouped, const std::vector<float>& rows,
                              Range tokens) const {
  const LinearProblem& problem = grouped.problem();
  const std::unique_ptr<Router> router = route(grouped, tokens);
  const bool writes_all =
      problem.epilogue != Epilogue::kAccumulate && std::ssize(grouped.present()) >= grouped.pairs_a_token();
  const Matrix input = shaped(input_, grouped.norm.has_value(), problem.inputs);
  const Matrix output = shaped(output_, true, problem.output_columns());
  std::vector<float> results(size_t{1} * tokens.size() * grouped.pairs_a_token() * output.columns,
                             writes_all ? NAN : 0);
  const int inputs_a_token = grouped.pairs_a_token() / grouped.pairs_an_input();
  backend_->upload(cycled(rows, problem.inputs, tokens.begin * inputs_a_token, tokens.size() * inputs_a_token), input);
  backend_->upload(results, output);
  kernel.apply(input, output, tokens.size());
  backend_->download(output, results);
  return results;
}

std::vector<float> Bench::run(Attention& kernel, const AttentionLayer& layer, const std::vector<float>& rows) const {
  const Matrix qkv = shaped(input_, false, layer.problem.input_columns());
  const Matrix output = shaped(output_, false, layer.problem.output_columns());
  std::vector<float> results(size_t{kBenchContext} * output.columns, NAN);
  kernel.allocate_cache(ceil_div(kBenchContext, kPageTokens));
  int position = 0;
  for (const int count : kAttentionSteps) {
    Step step{.tokens = std::vector<int32_t>(count), .sequences = {{.rows = count, .first_position = position}}};
    // Layers that attend both ways do so within each chunk, and those with three positions get three.
    if (layer.problem.both_ways && count > 1) step.sequences.front().open_keys = position + count;
    for (int i = position; !layer.rope.axes.empty() && count > 1 && i < position + count; ++i)
      step.rope_positions.insert(step.rope_positions.end(), {position, i / 16, i % 16});
    const int pages = ceil_div(position + count, kPageTokens);
    for (int i = 0; i < (layer.kv_kind + 1) * pages; ++i) step.pages.push_back(i % pages);
    const std::span<float> own =
        std::span(results).subspan(size_t{1} * position * output.columns, size_t{1} * count * output.columns);
    backend_->upload(cycled(rows, qkv.columns, position, count), qkv);
    backend_->upload(own, output);
    backend_->start_step(step, [&] { kernel.apply(qkv, output); });
    backend_->finish_step();
    backend_->download(output, own);
    position += count;
  }
  return results;
}

std::vector<float> Bench::mix(const Routing& routing, int tokens, int columns) const {
  const auto upload_noise = [&](const Matrix& matrix, int rows, bool narrow) {
    std::vector<float> values(size_t{1} * rows * matrix.columns);
    for (size_t i = 0; i < values.size(); ++i) values[i] = narrow ? round_to_bf16(noise(1, i)) : noise(2, i);
    backend_->upload(values, matrix);
  };
  const std::unique_ptr<Router> router = backend_->load_router(routing);
  const Matrix logits = shaped(output_, true, routing.members());
  upload_noise(logits, tokens, false);
  router->route(logits, tokens);
  const Matrix pairs = shaped(input_, false, columns);
  const Matrix sums = shaped(output_, true, columns);
  std::vector<float> results(size_t{1} * tokens * columns);
  upload_noise(pairs, tokens * routing.places(), true);
  backend_->upload(results, sums);
  router->combine(pairs, sums, tokens);
  backend_->download(sums, results);
  return results;
}

}  // namespace nybble
