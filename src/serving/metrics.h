#pragma once

// The server's Prometheus counters and histograms. Generation and the Dispatcher update them, and /metrics prints them.

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "engine/scheduler.h"

namespace nybble {

class Histogram {
 public:
  // Bounds of 1, 2 and 5 times the powers of ten between these.
  Histogram(double lowest, double highest);

  void observe(double value);
  // The lines of its buckets, sum and count.
  std::string text(std::string_view name, std::string_view labels) const;

 private:
  std::vector<double> bounds_;
  std::vector<uint64_t> counts_;
  double sum_ = 0;
};

// Under vLLM's names, old and new. As there, each choice counts as a request.
struct Metrics {
  std::string text(const std::string& model, const SchedulerStats& stats, int kv_pages, bool prefix_caching,
                   uint64_t request_bytes) const;

  uint64_t prompt_tokens = 0;
  uint64_t generation_tokens = 0;
  uint64_t corrupted_requests = 0;
  std::map<std::string, uint64_t> finished = {
      {"stop", 0}, {"length", 0}, {"repetition", 0}, {"abort", 0}, {"error", 0}};

  Histogram first_token_seconds{1e-3, 1e3};
  Histogram between_tokens_seconds{1e-3, 1e2};
  Histogram seconds_a_token{1e-3, 1e2};
  Histogram whole_seconds{1e-2, 1e4};
  Histogram queue_seconds{1e-3, 1e3};
  Histogram prefill_seconds{1e-3, 1e3};
  Histogram decode_seconds{1e-2, 1e4};
  Histogram prompt_lengths{1, 1e6};
  Histogram reply_lengths{1, 1e6};
};

}  // namespace nybble
