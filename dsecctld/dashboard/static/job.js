// A job: its terms, the map of its tasks, a page of them with their results, and the chosen one.

import { get } from "./data.js";
import { chooser, facts, h, show, table } from "./dom.js";
import { badge, bar, count, counted, duration, lasted, plain, present, reasonList, size, when, words } from "./format.js";
import { taskMap } from "./map.js";
import { taskPanel } from "./task.js";

const ROWS = 12;

function heading(job) {
  const { row } = job;
  return [
    h("h1", h("span.dim", `Job ${row.id}`), h("bdi", plain(row.name))),
    facts([
      ["User", words(row.user)],
      ["Project", words(row.project)],
      ["Kind", job.kind],
      ["QoS", row.qos],
      ["Partition", job.partitions.join(", ")],
      ["Each task", [counted(job.cpu_millis / 1000, "CPU"), size(job.memory_bytes), job.time_limit_s && duration(job.time_limit_s)].filter(Boolean).join(", ")],
      ["At once", job.throttle ? count(job.throttle) : null],
      ["Submitted", when(row.submitted_at)],
      [row.ended_at ? "Took" : "So far", lasted(row.submitted_at, row.ended_at)],
      ["Labels", job.labels.length ? words(job.labels.join(", ")) : null],
      ["Comment", job.comment && words(job.comment)],
    ]),
  ];
}

export function jobPage({ refresh }, jobId) {
  const [head, summary, list, lower] = [h("section.title"), h("div.summary"), h("section.card"), h("div.lower")];
  const mapCard = h("section.card.padded", summary);
  const element = h("div.page", head, lower);
  let [map, panel, wanted, listed, picked, skipped] = [null, null, null, null, null, 0];

  function pick(state) {
    [picked, skipped] = [state === picked ? null : state, 0];
    map.mark(panel?.index, picked);
    refresh();
  }

  function showSummary({ row, full_quota: quota }) {
    const choices = present(row.states).map((state) => [state, [badge(state), h("b", count(row.states[state]))]]);
    show(summary, chooser("state", choices, picked, pick), bar(row.states),
      h("div.reasons", reasonList(row.reasons), quota && h("span.dim", `The quota is ${quota}.`)));
  }

  async function showList(found) {
    // The list turns to a task when that is chosen, and is then free again.
    const place = panel.index === listed ? -1 : found.indexOf(panel.index);
    listed = panel.index;
    if (place >= 0) skipped = place - (place % ROWS);
    if (skipped >= found.length) skipped = 0;
    const indices = [...found.subarray(skipped, skipped + ROWS)];
    const tasks = indices.length ? await get(`jobs/${jobId}/tasks`, { indices }) : [];
    const turns = [skipped > 0 && [-ROWS, "Previous"], skipped + ROWS < found.length && [ROWS, "Next"]].filter(Boolean);
    show(list,
      h("div.head", h("h2", "Results"),
        h("span.dim", `${count(skipped + 1)}–${count(skipped + tasks.length)} of ${count(found.length)} ${picked ?? "tasks"}`),
        turns.length > 0 && chooser("page", turns, null, (step) => {
          skipped = Math.max(skipped + Number(step), 0);
          refresh();
        })),
      table(["Task", "State", ">Took", "Result"], tasks.map((task) => {
        const href = `#/jobs/${jobId}/${task.index}`;
        const cells = [h("a", { href }, task.id), badge(task.state), lasted(task.started_at, task.ended_at), h("code", words(task.result ?? ""))];
        return { href, current: task.index === panel.index, cells };
      })));
  }

  async function update() {
    const job = await get(`jobs/${jobId}`);
    show(head, heading(job));
    if (job.is_array && !map) {
      map = taskMap(jobId, job.indices, (index) => location.replace(`#/jobs/${jobId}/${index}`));
      mapCard.append(map.element);
      lower.before(mapCard);
      lower.append(list);
    }
    if (!job.row.states[picked]) picked = null;
    const index = wanted ?? parseInt(job.indices, 10);
    if (map) {
      map.mark(index, picked);
      await map.update();
      showSummary(job);
    }
    const old = panel;
    if (old?.index !== index) panel = taskPanel(jobId, index, job.kind === "interactive", refresh);
    try {
      await Promise.all([panel.update(), map && showList(map.find(picked))]);
    } finally {
      // The old one stays until the new one is filled, so that the page does not jump.
      if (!old) lower.append(panel.element);
      else if (old !== panel) old.element.replaceWith(panel.element);
    }
  }

  return {
    title: `Job ${jobId}`,
    element,
    update,
    choose(index) {
      wanted = index;
      map?.mark(index, picked);
    },
  };
}
