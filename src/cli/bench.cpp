#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "backends/registry/registry.h"
#include "base/error.h"
#include "base/stopwatch.h"
#include "cli/commands.h"
#include "engine/engine.h"

namespace nybble::cli {
namespace {

// Seconds from the start until a request's first and last token.
struct Timeline {
  double first = 0;
  double last = 0;
};

std::vector<Timeline> run_round(Engine& engine, const BenchOptions& options, uint64_t round) {
  for (int i = 0; i < options.concurrency; ++i) {
    Request request{.sampling = {.seed = random_bits(round, i), .max_tokens = options.output_len}};
    for (int position = 0; position < options.input_len; ++position) {
      request.prompt.push_back(
          static_cast<int32_t>(random_bits(*request.sampling.seed, position) % engine.vocabulary()));
    }
    engine.add(std::move(request));
  }
  std::map<uint64_t, Timeline> by_request;
  for (const Stopwatch clock; engine.busy();) {
    const std::vector<Output> outputs = engine.step();
    const double now = clock.seconds();
    for (const Output& output : outputs) {
      if (output.finish == Finish::kError) throw Error(output.error);
      by_request.try_emplace(output.request, Timeline{now}).first->second.last = now;
    }
  }
  std::vector<Timeline> timelines;
  timelines.reserve(by_request.size());
  for (const auto& [request, timeline] : by_request) timelines.push_back(timeline);
  return timelines;
}

}  // namespace

void bench(const ModelOptions& model, const BenchOptions& options) {
  EngineOptions engine_options = model.resolved();
  engine_options.max_num_seqs = options.concurrency;
  engine_options.longest_sequence = options.input_len + options.output_len;
  const std::filesystem::path folder = model.fetch(Fetch::kConfig);
  const Stopwatch load_clock;
  Engine engine(make_plan(folder, detect_platform(model.device), engine_options));
  const double load_seconds = load_clock.seconds();

  run_round(engine, options, 0);
  const std::vector<Timeline> timelines = run_round(engine, options, 1);

  const double streams = options.concurrency;
  const double later_tokens = options.output_len > 1 ? options.output_len - 1 : std::nan("");
  const auto [earliest, latest] = std::ranges::minmax(timelines, {}, &Timeline::first);
  const double end = std::ranges::max(timelines, {}, &Timeline::last).last;
  double to_first = 0;
  double after_first = 0;
  for (const Timeline& timeline : timelines) {
    to_first += timeline.first / streams;
    after_first += (timeline.last - timeline.first) / streams;
  }
  // NaN prints as null.
  const Json report = {{"prefill_tokens_per_s", streams * options.input_len / latest.first},
                       {"decode_tokens_per_s", streams * later_tokens / (end - earliest.first)},
                       {"output_tokens_per_s", streams * options.output_len / end},
                       {"ttft_ms", 1e3 * to_first},
                       {"tpot_ms", 1e3 * after_first / later_tokens},
                       {"load_s", load_seconds}};
  if (options.json) return print(report.dump() + "\n");
  for (const auto& [name, value] : report.items()) {
    print(fmt::format("{:<22}{:>12}\n", name,
                      std::isnan(value.get<double>()) ? "-" : fmt::format("{:.2f}", value.get<double>())));
  }
}

}  // namespace nybble::cli
