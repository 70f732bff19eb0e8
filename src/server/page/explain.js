// The Explain view: the JSON of /explain as tables.

import {$, element} from "./dom.js";

function formatBytes(bytes) {
  const units = ["B", "kB", "MB", "GB", "TB", "PB"];
  for (; bytes >= 999.5; bytes /= 1000) units.shift();
  return `${Number(bytes.toPrecision(3))}\xa0${units[0]}`;
}

function kernelOf({kernel, emulated, refused}) {
  const parts = [element("code", kernel), emulated ? " (emulated)" : ""];
  const reasons = refused.map(({kernel, reason}) => element("li", [element("code", kernel), `: ${reason}`]));
  if (reasons.length === 0) return parts;
  return [...parts, element("details", [element("summary", `${reasons.length} refused`), element("ul", reasons)])];
}

function showGroups(table, groups) {
  const columns = [
    ["Scheme", group => group.scheme],
    ["Kernel", kernelOf],
    ["Arithmetic", group => group.arithmetic],
    ["Count", group => group.count.toLocaleString("en"), "number"],
    ["Total size", group => formatBytes(group.bytes), "number"],
  ];
  const headings = columns.map(([heading, , className]) => element("th", heading, className));
  const rows = groups.map(group => element("tr", [
    Object.assign(element("th", element("code", group.name)), {scope: "row"}),
    ...columns.map(([heading, contentOf, className]) => {
      const cell = element("td", element("div", contentOf(group)), className);
      cell.dataset.heading = heading;
      return cell;
    }),
  ]));
  table.replaceChildren(element("thead", element("tr", [element("th", "Name"), ...headings])), element("tbody", rows));
}

export function showPlan({architecture, platform, layers, attention, memory}) {
  const total = formatBytes(memory.weights + memory.activations + memory.encoders + memory.adapters + memory.kv);
  const facts = {
    "Weights": formatBytes(memory.weights),
    "Activations": formatBytes(memory.activations),
    ...memory.encoders > 0 ? {"Encoders": formatBytes(memory.encoders)} : {},
    ...memory.adapters > 0 ? {"Adapters": formatBytes(memory.adapters)} : {},
    "KV cache": formatBytes(memory.kv),
    "Total": memory.available ? `${total} of ${formatBytes(memory.available)}` : total,
    "Longest context": `${memory.context.toLocaleString("en")} tokens`,
  };
  $("#plan").textContent = `${architecture} on ${platform}`;
  $("#memory").replaceChildren(...Object.entries(facts).map(
    ([name, value]) => element("div", [element("dt", name, "faint"), element("dd", value)])));
  showGroups($("#layers"), layers);
  showGroups($("#attention"), attention);
}
