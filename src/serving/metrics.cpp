#include "serving/metrics.h"

#include <algorithm>
#include <cmath>

#include "base/json_value.h"
#include "serving/request_error.h"

namespace nybble {
namespace {

// Prometheus knows three escapes, and wants UTF-8.
std::string label_value(const std::string& text) {
  std::string escaped;
  for (const char byte :
       Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace)).get<std::string>()) {
    if (byte == '\\' || byte == '"' || byte == '\n') escaped += '\\';
    escaped += byte == '\n' ? 'n' : byte;
  }
  return escaped;
}

}  // namespace

Histogram::Histogram(double lowest, double highest) {
  for (long power = std::lround(std::log10(lowest)); power < std::lround(std::log10(highest)); ++power) {
    for (const double digit : {1, 2, 5}) bounds_.push_back(digit * std::pow(10, power));
  }
  bounds_.push_back(highest);
  counts_.resize(bounds_.size() + 1);
}

void Histogram::observe(double value) {
  ++counts_[std::ranges::lower_bound(bounds_, value) - bounds_.begin()];
  sum_ += value;
}

std::string Histogram::text(std::string_view name, std::string_view labels) const {
  std::string lines;
  uint64_t count = 0;
  for (size_t i = 0; i < counts_.size(); ++i) {
    count += counts_[i];
    lines += fmt::format("vllm:{}_bucket{{{},le=\"{}\"}} {}\n", name, labels,
                         i < bounds_.size() ? fmt::format("{:.7g}", bounds_[i]) : "+Inf", count);
  }
  return lines + fmt::format("vllm:{0}_sum{{{1}}} {2}\nvllm:{0}_count{{{1}}} {3}\n", name, labels, sum_, count);
}

std::string Metrics::text(const std::string& model, const SchedulerStats& stats, int kv_pages, bool prefix_caching,
                          uint64_t request_bytes) const {
  const std::string labels = fmt::format(R"(engine="0",model_name="{}")", label_value(model));
  std::string lines;
  const auto declare = [&](std::string_view name, const char* type, const char* help) {
    lines += fmt::format("# HELP vllm:{0} {1}\n# TYPE vllm:{0} {2}\n", name, help, type);
  };
  const auto number = [&](std::string_view name, const char* help, auto value, std::string_view more_labels = "") {
    declare(name, name.ends_with("_total") ? "counter" : "gauge", help);
    lines += fmt::format("vllm:{}{{{}{}}} {}\n", name, labels, more_labels, value);
  };
  const auto histogram = [&](std::string_view name, const char* help, const Histogram& values) {
    declare(name, "histogram", help);
    lines += values.text(name, labels);
  };

  number("num_requests_running", "Requests in the running batch.", stats.running);
  number("num_requests_waiting", "Requests in the queue.", stats.waiting);
  for (const char* name : {"kv_cache_usage_perc", "gpu_cache_usage_perc"})
    number(name, "The share of KV pages that requests hold.", stats.kv_usage);
  for (const std::string prefix : {"", "gpu_"}) {
    number(prefix + "prefix_cache_queries_total", "Prompt tokens looked up in the prefix cache.", stats.prefix_queries);
    number(prefix + "prefix_cache_hits_total", "Prompt tokens found in the prefix cache.", stats.prefix_hits);
  }
  number("gpu_prefix_cache_hit_rate", "Hits over queries.",
         static_cast<double>(stats.prefix_hits) / std::max<double>(1, stats.prefix_queries));
  number("cache_config_info", "The size of the KV cache.", 1,
         fmt::format(R"(,block_size="{}",num_gpu_blocks="{}",enable_prefix_caching="{}")", kPageTokens, kv_pages,
                     prefix_caching ? "True" : "False"));
  number("request_memory_bytes", "What requests hold of --max-request-memory.", request_bytes);
  number("num_preemptions_total", "Times that a request gave up its KV pages.", stats.preemptions);
  number("encoder_inputs_total", "Pictures, tiles and stretches of sound that an encoder ran on.", stats.encoded);
  number("prompt_tokens_total", "Prompt tokens, cached ones included.", prompt_tokens);
  number("generation_tokens_total", "Tokens generated.", generation_tokens);
  number("corrupted_requests_total", "Requests whose logits were not finite.", corrupted_requests);
  declare("request_success_total", "counter", "Requests that have ended.");
  for (const auto& [reason, count] : finished)
    lines += fmt::format("vllm:request_success_total{{{},finished_reason=\"{}\"}} {}\n", labels, reason, count);
  if (const DraftStats& drafts = stats.drafts; drafts.most > 0) {
    number("spec_decode_num_drafts_total", "Times that a request's drafts were checked.", drafts.checks);
    number("spec_decode_num_draft_tokens_total", "Draft tokens checked.", drafts.drafted);
    number("spec_decode_num_accepted_tokens_total", "Draft tokens accepted.", drafts.accepted());
    constexpr std::string_view kByPlace = "spec_decode_num_accepted_tokens_per_pos_total";
    declare(kByPlace, "counter", "Draft tokens accepted, by their place in the draft.");
    for (int place = 0; place < drafts.most; ++place)
      lines += fmt::format("vllm:{}{{{},position=\"{}\"}} {}\n", kByPlace, labels, place, drafts.accepted_at[place]);
  }

  histogram("time_to_first_token_seconds", "From arrival to the first token.", first_token_seconds);
  for (const char* name : {"inter_token_latency_seconds", "time_per_output_token_seconds"})
    histogram(name, "From one token to the next.", between_tokens_seconds);
  histogram("request_time_per_output_token_seconds", "A request's mean time from one token to the next.",
            seconds_a_token);
  histogram("e2e_request_latency_seconds", "From arrival to the last token.", whole_seconds);
  histogram("request_queue_time_seconds", "From arrival to the first step.", queue_seconds);
  histogram("request_prefill_time_seconds", "From the first step to the first token.", prefill_seconds);
  histogram("request_decode_time_seconds", "From the first token to the last.", decode_seconds);
  histogram("request_prompt_tokens", "Tokens in a prompt.", prompt_lengths);
  for (const char* name : {"request_generation_tokens", "request_max_num_generation_tokens"})
    histogram(name, "Tokens in a reply.", reply_lengths);
  return lines;
}

}  // namespace nybble
