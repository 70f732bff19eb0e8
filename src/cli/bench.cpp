#include <algorithm>
#include <cmath>
#include <map>

#include "backends/registry/registry.h"
#include "base/error.h"
#include "base/json_value.h"
#include "base/stopwatch.h"
#include "cli/commands.h"
#include "engine/engine.h"
#include "text/template/chat_prompt.h"

namespace nybble::cli {
namespace {

// The time and the work from the start of a round to the end of a step.
struct Moment {
  double seconds = 0;
  Work work;
};

// Of a request's first and last token.
struct Timeline {
  Moment first;
  Moment last;
};

Work work_between(const Work& start, const Work& end) {
  return {end.bytes - start.bytes, end.products - start.products};
}

std::vector<int32_t> encode_message(const std::filesystem::path& folder, const std::string& text) {
  const Tokenizer tokenizer = Tokenizer::load(folder);
  const std::optional<ChatTemplate> chat = ChatTemplate::load(folder);
  if (!chat) return tokenizer.encode(text, true);
  const Json message = {{"role", "user"}, {"content", text}};
  return make_chat_prompt(*chat, tokenizer, {{"messages", Json::array({message})}}).tokens;
}

// Without a `prompt`, each request gets a random one.
std::vector<Timeline> run_round(Engine& engine, const BenchOptions& options, const std::vector<int32_t>& prompt,
                                const std::vector<std::shared_ptr<const Adapter>>& adapters, uint64_t round) {
  for (int i = 0; i < options.concurrency; ++i) {
    Request request{
        prompt,
        {.temperature = prompt.empty() ? 1.0F : 0.0F, .seed = random_bits(round, i), .max_tokens = options.output_len}};
    for (int position = 0; prompt.empty() && position < options.input_len; ++position) {
      request.prompt.push_back(
          static_cast<int32_t>(random_bits(*request.sampling.seed, position) % engine.vocabulary()));
    }
    if (!adapters.empty()) request.adapter = adapters[i % adapters.size()];
    engine.add(std::move(request));
  }
  std::map<uint64_t, Timeline> by_request;
  const Work before = engine.work();
  for (const Stopwatch clock; engine.busy();) {
    const std::vector<Output> outputs = engine.step();
    const Moment now = {clock.seconds(), work_between(before, engine.work())};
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

// Memory is timed on a buffer as large as what a step reads, since a cache may hold that.
void add_ceilings(const Platform& platform, int threads, const Moment& prefill, const Moment& decode, double steps,
                  Json& report) {
  constexpr double kMaxBytes = 1 << 30;
  const double step_bytes = steps > 0 ? decode.work.bytes / steps : prefill.work.bytes;
  const Work ceilings =
      measure_ceilings(platform, threads, static_cast<size_t>(std::min(step_bytes, kMaxBytes))).value();
  const double decode_seconds = steps > 0 ? decode.seconds : std::nan("");
  report["read_gb_per_s"] = ceilings.bytes / 1e9;
  report["int8_gmac_per_s"] = ceilings.products / 1e9;
  report["prefill_share_of_int8"] = prefill.work.products / prefill.seconds / ceilings.products;
  report["decode_share_of_read"] = decode.work.bytes / decode_seconds / ceilings.bytes;
  report["decode_share_of_int8"] = decode.work.products / decode_seconds / ceilings.products;
}

void add_acceptance(const DraftStats& before, const DraftStats& after, Json& report) {
  const auto accepted = static_cast<double>(after.accepted() - before.accepted());
  report["draft_tokens"] = after.drafted - before.drafted;
  report["acceptance_rate"] = accepted / static_cast<double>(after.drafted - before.drafted);
  report["acceptance_length"] = 1 + accepted / static_cast<double>(after.checks - before.checks);
}

}  // namespace

void bench(const ModelOptions& model, const BenchOptions& options) {
  EngineOptions engine_options = model.resolved();
  engine_options.max_num_seqs = options.concurrency;
  engine_options.longest_sequence = (options.prompt ? 1 : options.input_len) + options.output_len;  // at the least
  const Platform platform = model.platform();
  const auto check_prompt = [&](const std::filesystem::path& text) {
    if (options.prompt) encode_message(text, *options.prompt);
  };
  const std::filesystem::path folder =
      model.fetch_to_run(options.prompt ? Fetch::kText : Fetch::kConfig, platform, engine_options, check_prompt);
  const std::vector<int32_t> prompt = options.prompt ? encode_message(folder, *options.prompt) : std::vector<int32_t>{};
  if (options.prompt && prompt.empty()) fail("--prompt holds no tokens");
  const int input_len = options.prompt ? static_cast<int>(prompt.size()) : options.input_len;
  engine_options.longest_sequence = input_len + options.output_len;
  const Stopwatch load_clock;
  auto engine = std::make_unique<Engine>(make_plan(folder, platform, engine_options));
  const double load_seconds = load_clock.seconds();

  std::vector<std::shared_ptr<const Adapter>> adapters(std::min(options.adapters, options.concurrency));
  for (size_t i = 0; i < adapters.size(); ++i)
    adapters[i] = std::make_shared<const Adapter>(random_adapter(engine->model().adapter_limits, i));

  // A long warm-up would only repeat its steps.
  constexpr int kWarmUpTokens = 8192;
  BenchOptions warm_up = options;
  warm_up.output_len = std::min(options.output_len, std::max(16, kWarmUpTokens / options.concurrency));
  run_round(*engine, warm_up, prompt, adapters, 0);
  const DraftStats warm_drafts = engine->stats().drafts;
  const std::vector<Timeline> timelines = run_round(*engine, options, prompt, adapters, 1);
  const DraftStats drafts = engine->stats().drafts;
  engine.reset();  // so that timing the memory does not add to the peak

  const double streams = options.concurrency;
  const double later_tokens = options.output_len > 1 ? options.output_len - 1 : std::nan("");
  const auto [earliest, latest] =
      std::ranges::minmax(timelines, {}, [](const Timeline& timeline) { return timeline.first.seconds; });
  const Moment end =
      std::ranges::max(timelines, {}, [](const Timeline& timeline) { return timeline.last.seconds; }).last;
  const Moment decode = {end.seconds - earliest.first.seconds, work_between(earliest.first.work, end.work)};
  double to_first = 0;
  double after_first = 0;
  for (const Timeline& timeline : timelines) {
    to_first += timeline.first.seconds / streams;
    after_first += (timeline.last.seconds - timeline.first.seconds) / streams;
  }
  // NaN prints as null.
  Json report = {{"prefill_tokens_per_s", streams * input_len / latest.first.seconds},
                 {"decode_tokens_per_s", streams * later_tokens / decode.seconds},
                 {"output_tokens_per_s", streams * options.output_len / end.seconds},
                 {"ttft_ms", 1e3 * to_first},
                 {"tpot_ms", 1e3 * after_first / later_tokens},
                 {"load_s", load_seconds}};
  if (drafts.most > 0) add_acceptance(warm_drafts, drafts, report);
  // Only the CPU's fast kernels count their work.
  if (end.work.bytes > 0) add_ceilings(platform, engine_options.threads, latest.first, decode, later_tokens, report);
  if (options.json) return print(report.dump() + "\n");
  for (const auto& [name, value] : report.items()) {
    print(fmt::format("{:<22}{:>12}\n", name,
                      std::isnan(value.get<double>()) ? "-" : fmt::format("{:.2f}", value.get<double>())));
  }
}

}  // namespace nybble::cli
