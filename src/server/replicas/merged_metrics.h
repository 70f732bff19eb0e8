#pragma once

// Joins the replicas' Prometheus texts into the one that the front serves at /metrics.

#include <string>
#include <vector>

namespace nybble::server {

// Each metric is declared once, and has every replica's samples under that one's `engine` label, as in vLLM. A replica
// that is down has an empty text.
std::string merge_metrics(const std::vector<std::string>& texts);

}  // namespace nybble::server
