// One task: how it stands or ended, its result, what it was denied, its attempts and its output.

import { get, Refusal } from "./data.js";
import { chooser, facts, h, show, table } from "./dom.js";
import { badge, count, counted, duration, lasted, plain, PLATFORM_FAILURES, REASONS, size, when, words } from "./format.js";

const KEPT_CHARACTERS = 200_000;
const CHUNKS_AT_A_TIME = 16;
// Colours, cursor movements and window titles.
const ESCAPES = /\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)/g;
let stream = "stdout";

// As a terminal would leave it: a progress bar is its last state.
function readable(text) {
  const lines = text.replace(ESCAPES, "").split("\n");
  return plain(lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n"));
}

// Follows one stream of one attempt, and keeps its end.
function follower(path, name, attempt) {
  const decoder = new TextDecoder();
  const state = { name, attempt, text: "", cut: false, ended: false, read };
  let offset = 0;

  async function read() {
    for (let turn = 0; turn < CHUNKS_AT_A_TIME && !state.ended; turn++) {
      const chunk = await get(`${path}/output`, { stream: name, attempt, offset });
      const data = Uint8Array.from(atob(chunk.data), (character) => character.charCodeAt(0));
      if (chunk.offset > offset) state.text += `\n[${size(chunk.offset - offset)} were not kept]\n`;
      state.text += decoder.decode(data, { stream: !chunk.end });
      state.cut ||= state.text.length > KEPT_CHARACTERS;
      state.text = state.text.slice(-KEPT_CHARACTERS);
      offset = chunk.offset + data.length;
      state.ended = chunk.end;
      if (!data.length) return;
    }
  }
  return state;
}

function denials({ connections, files, targets }) {
  if (!connections && !files) return null;
  const counts = [connections && counted(connections, "connection"), files && counted(files, "file")];
  return h("div.part.denials", h("h3", "Denied ", h("span.dim", counts.filter(Boolean).join(", "))),
    Object.entries(targets).map(([target, times]) => h("span.chip", h("code", words(target)), `× ${count(times)}`)));
}

export function taskPanel(jobId, index, isInteractive, refresh) {
  const path = `jobs/${jobId}/tasks/${index}`;
  const [details, controls, output] = [h("div"), h("div.head.bare"), h("pre.output", { tabindex: 0 })];
  const element = h("section.card.task", details, !isInteractive && h("div.part", controls, output));
  let [following, chosenAttempt, shown] = [null, null, null];

  function showDetails({ task, attempts, full_quota: quota }, attempt) {
    const note = PLATFORM_FAILURES.includes(task.state) ? "the platform's failure, not the task's" : quota || REASONS[task.reason];
    show(details,
      h("div.head", h("h2", `Task ${task.id}`), badge(task.state), h("span.dim", plain([task.reason, note].filter(Boolean).join(": ")))),
      h("div.part", facts([
        ["Name", isInteractive && task.name && words(task.name)],
        ["Node", task.node],
        ["Exit code", task.exit_code],
        ["Started", when(task.started_at)],
        [task.ended_at ? "Took" : "So far", lasted(task.started_at, task.ended_at)],
        ["CPU time", task.cpu_seconds === null ? null : duration(task.cpu_seconds)],
        ["Peak memory", task.max_memory_bytes ? size(task.max_memory_bytes) : null],
        ["Collected", task.collected_files ? counted(task.collected_files, "file") : null],
      ])),
      task.result !== null && h("div.part", h("h3", "Result"), h("pre.result", plain(task.result))),
      attempt && denials(attempt.denials),
      attempts.length > 1 && table(["Attempt", "State", "Node", ">Took", "Reason"], attempts.slice(-10).map((each) => ({
        current: each === attempt,
        cells: [each.number, badge(each.state), each.node, lasted(each.started_at, each.ended_at), words(each.reason)],
      }))));
  }

  async function showOutput(attempts, attempt) {
    if (following?.name !== stream || following.attempt !== attempt?.number) following = follower(path, stream, attempt?.number);
    let note = attempt ? "" : "The task has not started.";
    try {
      if (attempt) await following.read();
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      note = error.message;
    }
    note ||= following.cut ? "Only the end is shown. dlog prints all that was kept." : "";
    const choose = (set) => (value) => {
      set(value);
      refresh();
    };
    show(controls, h("h3", "Output"), h("span.dim", note),
      attempts.length > 1 && chooser("attempt", attempts.slice(-10).map(({ number }) => [number, `#${number}`]), attempt.number, choose((value) => (chosenAttempt = Number(value)))),
      chooser("stream", [["stdout", "stdout"], ["stderr", "stderr"]], stream, choose((value) => (stream = value))));
    if (shown === following.text) return;
    const wasAtEnd = output.scrollTop + output.clientHeight >= output.scrollHeight - 4;
    shown = following.text;
    output.textContent = readable(shown);
    if (wasAtEnd) requestAnimationFrame(() => (output.scrollTop = output.scrollHeight));
  }

  async function update() {
    const detail = await get(path);
    const attempt = detail.attempts.find(({ number }) => number === chosenAttempt) ?? detail.attempts.at(-1);
    showDetails(detail, attempt);
    if (!isInteractive) await showOutput(detail.attempts, attempt);
  }

  return { index, element, update };
}
