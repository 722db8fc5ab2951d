// The nodes, and what their sandboxes go without.

import { get } from "./data.js";
import { h, show, table } from "./dom.js";
import { count, counted, plain, size, words } from "./format.js";

// The state of a task whose colour each borrows.
const COLOURS = { off: "PENDING", idle: "COMPLETED", mixed: "RUNNING", allocated: "RUNNING", draining: "TIMEOUT", drained: "TIMEOUT", down: "FAILED" };

function meter(used, offered, format) {
  const part = (state, amount) => amount > 0 && h("i", { "data-state": state, style: { flexGrow: amount } });
  return h("div.progress.meter", h("div.bar", part("RUNNING", used), part("PENDING", offered - used)),
    h("span.dim", `${format(used)} / ${format(offered)}`));
}

function row(node) {
  const gres = Object.entries(node.gres).map(([name, all]) => `${name} ${node.used_gres[name] ?? 0}/${all}`);
  return {
    cells: [
      h("b", words(node.name)),
      [h("span.state", { "data-state": COLOURS[node.state] }, node.state), h("div.dim", words(node.reason || node.pressure))],
      [count(node.task_count), node.paused_count > 0 && h("div.dim", `${count(node.paused_count)} paused`)],
      meter(node.used_cpu_millis / 1000, node.cpu_millis / 1000, count),
      meter(Math.min(node.used_memory_bytes + node.shared_used_memory_bytes, node.memory_bytes), node.memory_bytes, size),
      node.load.toFixed(2),
      size(node.cached_bytes),
      words(node.partitions.join(", ")),
      h("div.chips", [...node.backends, ...gres, ...node.features].map((name) => h("span.chip", plain(name)))),
    ],
  };
}

export function nodesPage() {
  const element = h("div.page");

  async function update() {
    const nodes = await get("nodes");
    const lacks = Map.groupBy(nodes.flatMap((node) => node.lacks.map((lack) => [lack, node.name])), ([lack]) => lack);
    show(element,
      h("section.card", h("div.head", h("h2", "Nodes"), h("span.dim", counted(nodes.length, "node"))),
        nodes.length
          ? table(["Node", "State", ">Tasks", "CPUs reserved", "Memory", ">Load", ">Layer cache", "Partitions", "Has"], nodes.map(row))
          : h("p.empty", "No node has joined.")),
      lacks.size > 0 && h("section.card", h("div.head", h("h2", "What nodes lack"), h("span.dim", "dsec doctor says how to get it")),
        [...lacks].map(([lack, pairs]) => h("p.part", h("b", words(pairs.map(([, name]) => name).join(", "))), plain(lack)))));
  }

  return { title: "Nodes", element, update };
}
