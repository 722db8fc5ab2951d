// The first page: totals, charts, the queue, and the jobs that have ended.

import { chart } from "./charts.js";
import { get } from "./data.js";
import { chooser, h, show, table } from "./dom.js";
import { ago, badge, bar, count, counted, lasted, percent, present, rate, reasonList, UNFINISHED, words } from "./format.js";

const SPANS = [[300, "5 min"], [3600, "1 h"], [21600, "6 h"]];
let spanS = 300;

function jobRow(job, ...rest) {
  const href = `#/jobs/${job.id}`;
  const ended = job.task_count - UNFINISHED.reduce((sum, state) => sum + (job.states[state] ?? 0), 0);
  const [only] = present(job.states);
  const tasks = job.task_count === 1 ? badge(only) : h("div.progress", bar(job.states),
    h("span.dim", job.ended_at ? count(job.task_count) : `${count(ended)} / ${count(job.task_count)}`));
  return { href, cells: [h("a", { href }, job.id), words(job.name), words(job.user), words(job.project), tasks, ...rest] };
}

function outcome({ states, task_count: tasks }) {
  return tasks > 1 && h("span.dim", present(states).map((state) => `${count(states[state])} ${state.toLowerCase().replaceAll("_", " ")}`).join(", "));
}

function total(label, value, note) {
  return h("div.total", h("span.dim", label), h("b", value), h("span.dim", note));
}

export function overview({ refresh, search }) {
  const [totals, spans, queue, history] = [h("section.card.totals"), h("div"), h("section.card"), h("section.card")];
  const charts = [
    chart({
      title: "Tasks ended a second", format: rate, stacked: true,
      series: [
        { key: "completed", label: "completed", state: "COMPLETED" },
        { key: "failed", label: "failed", state: "FAILED" },
        { key: "lost", label: "platform's failure", state: "NODE_FAIL" },
      ],
    }),
    chart({ title: "Tasks on nodes", format: rate, series: [{ key: "placed", label: "placed", state: "RUNNING" }] }),
    chart({
      title: "Use of the nodes", format: percent, least: 1,
      series: [{ key: "cpu", label: "CPUs reserved", state: "RUNNING" }, { key: "memory", label: "memory", state: "PAUSED" }],
    }),
  ];
  // Where each page of the history that was turned starts.
  let [pages, searched] = [[], ""];

  function turn(before) {
    if (before === "newer") pages.pop();
    else pages.push(before);
    refresh();
  }

  async function update() {
    const text = search();
    if (text !== searched) [pages, searched] = [[], text];
    const [live, ended, points] = await Promise.all([
      get("queue", { text }), get("ended", { text, before: pages.at(-1) ?? 0 }), get("charts", { span_s: spanS }),
    ]);
    const tasksIn = (...states) => count(states.reduce((sum, state) => sum + (live.states[state] ?? 0), 0));
    show(totals,
      total("Running", tasksIn("RUNNING", "CONFIGURING"), "tasks"),
      total("Pending", tasksIn("PENDING"), "tasks"),
      total("Paused", tasksIn("PAUSED"), "tasks"),
      total("Unfinished", count(live.job_count), "jobs"),
      total("Nodes", count(live.nodes_usable), `of ${count(live.node_count)} take tasks`));
    show(spans, chooser("span", SPANS, spanS, (value) => {
      spanS = Number(value);
      refresh();
    }));
    for (const each of charts) each.update(points, spanS);

    const titles = ["Job", "Name", "User", "Project", "Tasks"];
    show(queue,
      h("div.head", h("h2", "Queue"), h("span.dim", live.matching > live.jobs.length
        ? `the first ${live.jobs.length} of ${counted(live.matching, "job")}; search to find others`
        : counted(live.matching, "job"))),
      live.jobs.length
        ? table([...titles, "Why tasks wait", "QoS", ">Submitted"],
          live.jobs.map((job) => jobRow(job, reasonList(job.reasons), job.qos, ago(job.submitted_at))))
        : h("p.empty", text ? "No unfinished job matches." : ["Nothing is queued. Try ", h("code", "dsub --array 1-100 --wrap 'sleep 1'")]));
    const turns = [pages.length && ["newer", "Newer"], ended.before && [ended.before, "Older"]].filter(Boolean);
    show(history,
      h("div.head", h("h2", "Ended"), turns.length > 0 && chooser("page", turns, null, turn)),
      ended.jobs.length
        ? table([...titles, "Outcome", ">Took", ">Ended"],
          ended.jobs.map((job) => jobRow(job, outcome(job), lasted(job.submitted_at, job.ended_at), ago(job.ended_at))))
        : h("p.empty", ended.before ? "None among the latest jobs. There may be older ones." : text ? "No ended job matches." : "No job has ended."));
    return live.problem;
  }

  const element = h("div.page", totals,
    h("div.head.bare", h("h2", "The whole cluster"), spans),
    h("div.charts", charts.map((each) => each.element)), queue, history);
  return { title: "Jobs", element, update };
}
