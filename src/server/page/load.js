// The line that shows the whole server's throughput and cache use, from /metrics. main.js starts it.

import {request} from "./api.js";
import {$} from "./dom.js";

const PERIOD_MS = 1000;

// Each sample's value by its name, which the labels follow.
async function readMetrics() {
  const lines = (await (await request("metrics")).text()).split("\n").filter(line => line.startsWith("vllm:"));
  const sample = line => [line.slice("vllm:".length, line.indexOf("{")), Number(line.slice(line.lastIndexOf(" ")))];
  return {...Object.fromEntries(lines.map(sample)), time: performance.now()};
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
