// The line that shows the whole server's throughput and cache use, from /metrics. main.js starts it.

import {request} from "./api.js";
import {$} from "./dom.js";

const PERIOD_MS = 1000;

// Each metric's value by its name, which the labels follow. Over replicas, counts add up and shares are averaged.
async function readMetrics() {
  const lines = (await (await request("metrics")).text()).split("\n").filter(line => line.startsWith("vllm:"));
  const replicas = lines.filter(line => line.startsWith("vllm:num_requests_running{")).length;
  if (!replicas) return null;
  const metrics = {time: performance.now()};
  for (const line of lines) {
    const name = line.slice("vllm:".length, line.indexOf("{"));
    const value = Number(line.slice(line.lastIndexOf(" ")));
    metrics[name] = (metrics[name] ?? 0) + (/_(perc|rate)$/.test(name) ? value / replicas : value);
  }
  return metrics;
}

function describe(now, before) {
  const percent = share => `${Number((100 * share).toFixed(1))}%`;
  const tokens = before ? Math.max(0, now.generation_tokens_total - before.generation_tokens_total) : 0;
  return [
    `Server: ${before ? Math.round(1000 * tokens / (now.time - before.time)) : 0}\xa0tokens/s`,
    `${now.num_requests_running}\xa0running, ${now.num_requests_waiting}\xa0waiting`,
    `KV\xa0cache ${percent(now.kv_cache_usage_perc)}\xa0used`,
    `prefix\xa0hits ${percent(now.gpu_prefix_cache_hit_rate)}`,
  ].join(" · ");
}

export async function watchLoad() {
  for (let before = null; ; await new Promise(resume => setTimeout(resume, PERIOD_MS))) {
    // A tab that nobody looks at asks for nothing.
    const now = document.hidden ? null : await readMetrics().catch(() => null);
    $("#load").textContent = now ? describe(now, before) : "";
    before = now;
  }
}
