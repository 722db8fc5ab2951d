// Numbers, times, states and reasons, in words and as small elements.

import { now } from "./data.js";
import { h } from "./dom.js";

// In the order of a progress bar. style.css has a colour for each.
export const STATES = [
  "COMPLETED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY", "BOOT_FAIL", "NODE_FAIL", "PREEMPTED",
  "CANCELLED", "RUNNING", "CONFIGURING", "PAUSED", "PENDING",
];
export const UNFINISHED = STATES.slice(-4);
export const PLATFORM_FAILURES = ["BOOT_FAIL", "NODE_FAIL", "PREEMPTED"];

export const REASONS = {
  Resources: "next in line, waits for room on a node",
  Priority: "other tasks are ahead",
  NodePressure: "the nodes are short of memory or CPU time",
  JobArrayTaskLimit: "the array runs as many as it may",
  Importing: "its stack is being built",
  JobHeldUser: "held until dctl release",
  JobHeldAdmin: "held by an admin or a manager",
  Dependency: "waits for other jobs",
  DependencyNeverSatisfied: "a job that it needs ended otherwise",
  BeginTime: "its begin time is yet to come",
  AssocGrpCpuLimit: "its project's quota of CPUs is full",
  AssocGrpMemLimit: "its project's quota of memory is full",
  AssocGrpJobsLimit: "its project's quota of sandboxes is full",
  ReqNodeNotAvail: "the nodes that could run it are down or drained",
  PartitionConfig: "its partition has gone",
  PartitionTimeLimit: "its partition no longer allows its time limit",
  Idle: "paused until the next call",
  PausedByUser: "paused until it is resumed or called",
  Preempted: "paused for a more urgent job",
  Waking: "waits for its CPUs",
};

const NUMBERS = new Intl.NumberFormat("en-US", { maximumFractionDigits: 2 });
export const count = (number) => NUMBERS.format(number);
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const rate = (number) => count(Number(number.toFixed(number < 10 ? 1 : 0)));
export const percent = (share) => `${Math.round(share * 100)}%`;
export const seconds = (moment) => (typeof moment === "string" ? Date.parse(moment) / 1000 : moment);
export const when = (moment) => moment && new Date(seconds(moment) * 1000).toLocaleString();
export const lasted = (start, end) => start && duration(seconds(end ?? now()) - seconds(start));

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  return `${count(Number((bytes / 1024 ** power).toFixed(1)))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(s) {
  if (s < 1) return `${Math.max(Math.round(s * 1000), 0)} ms`;
  if (s < 60) return `${s < 10 ? count(Number(s.toFixed(1))) : Math.floor(s)} s`;
  const [large, small, names] = s < 3600 ? [60, 1, ["min", "s"]] : s < 86400 ? [3600, 60, ["h", "min"]] : [86400, 3600, ["d", "h"]];
  const rest = Math.floor((s % large) / small);
  return `${Math.floor(s / large)} ${names[0]}${rest ? ` ${rest} ${names[1]}` : ""}`;
}

export function ago(moment) {
  const s = now() - seconds(moment);
  return h("span", { title: when(moment) }, s < 10 ? "just now" : `${duration(s).split(" ", 2).join(" ")} ago`);
}

// Controls and bidirectional overrides are spelt out, so that no name can pass for another.
export function plain(text) {
  const active = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]/g;
  return text.replace(active, (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

export const words = (text) => h("bdi.words", { title: plain(text) }, plain(text));
export const badge = (state) => h("span.state", { "data-state": state }, state);
export const present = (states) => STATES.filter((state) => states[state]);

export function bar(states) {
  const title = present(states).map((state) => `${count(states[state])} ${state}`).join(", ");
  return h("div.bar", { title, role: "img", "aria-label": title }, present(states).map((state) =>
    h("i", { "data-state": state, style: { flexGrow: states[state] } })));
}

export function reasonList(reasons) {
  return Object.entries(reasons).sort((a, b) => b[1] - a[1]).map(([reason, tasks]) =>
    h("div.reason", h("b", reason), tasks > 1 && ` × ${count(tasks)}`, h("span.dim", REASONS[reason])));
}
