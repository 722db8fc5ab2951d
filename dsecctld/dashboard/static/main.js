// Shows the page that the address names, and keeps it up to date while it can be seen.

import { forgetKey, get, Refusal, takeKey } from "./data.js";
import { show } from "./dom.js";
import { plain } from "./format.js";
import { jobPage } from "./job.js";
import { nodesPage } from "./nodes.js";
import { overview } from "./overview.js";

const INTERVAL_MS = 1000;
// A busy controller is asked less often: the pause is at least so many times the last update.
const PATIENCE = 5;
const ID = /^(\d{1,15})(?:_(\d{1,7}))?$/;

const [main, search, status, problem, viewer] = ["main", "#search", "#status", "#problem", "#viewer"]
  .map((selector) => document.querySelector(selector));
let [page, pageName, isDue, wake] = [null, null, false, () => {}];

function refresh() {
  isDue = true;
  wake();
}

function route() {
  const [, jobId, index] = location.hash.match(/^#\/jobs\/(\d{1,15})(?:\/(\d{1,7}))?$/) ?? [];
  const name = jobId ?? (location.hash === "#/nodes" ? "nodes" : "jobs");
  if (name !== pageName) {
    const context = { refresh, search: () => (ID.test(search.value.trim()) ? "" : search.value.trim()) };
    [page, pageName] = [jobId ? jobPage(context, jobId) : name === "nodes" ? nodesPage() : overview(context), name];
    main.replaceChildren(page.element);
    document.title = `${page.title} · DSec`;
    scrollTo(0, 0);
    for (const link of document.querySelectorAll("nav a")) {
      link.ariaCurrent = (link.hash === "#/nodes") === (name === "nodes") ? "page" : null;
    }
  }
  page.choose?.(index === undefined ? null : Number(index));
  refresh();
}

function report(state, message) {
  status.dataset.state = { Live: "COMPLETED", Reconnecting: "TIMEOUT" }[state] ?? "CANCELLED";
  show(status, state);
  show(problem, plain(message ?? ""));
  problem.hidden = !message;
  main.classList.toggle("stale", state === "Reconnecting");
  main.hidden = state === "Logged out";
}

async function update() {
  try {
    if (!viewer.textContent) show(viewer, (await get("viewer")).user);
    report("Live", await page.update());
  } catch (error) {
    if (error instanceof Refusal) {
      if (error.status === 401) show(viewer);
      report(error.status === 401 ? "Logged out" : "Live", error.message);
    } else {
      console.warn(error);
      report("Reconnecting", "The controller does not answer. What is shown may be out of date.");
    }
  }
}

takeKey();
addEventListener("hashchange", route);
addEventListener("resize", refresh);
document.addEventListener("visibilitychange", refresh);
document.querySelector("#log-out").addEventListener("click", () => {
  forgetKey();
  refresh();
});
search.addEventListener("input", () => {
  if (!ID.test(search.value.trim()) && search.value) location.hash = "#/";
  refresh();
});
search.addEventListener("keydown", ({ key }) => {
  const [, jobId, index] = search.value.trim().match(ID) ?? [];
  if (key !== "Enter" || !jobId) return;
  search.value = "";
  location.hash = `#/jobs/${jobId}${index ? `/${index}` : ""}`;
});
main.addEventListener("click", ({ target }) => {
  const href = target.closest("tr[data-href]")?.dataset.href;
  if (href && !target.closest("a") && getSelection().isCollapsed) location.hash = href;
});
route();

async function keepUpToDate() {
  while (true) {
    const started = performance.now();
    isDue = false;
    if (!document.hidden) await update();
    // For the browser's own tools, and for the benchmark.
    performance.clearMeasures();
    performance.measure("update", { start: started });
    if (isDue) continue;
    await new Promise((resolve) => {
      wake = resolve;
      setTimeout(resolve, Math.min(Math.max(INTERVAL_MS, PATIENCE * (performance.now() - started)), 15_000));
    });
  }
}

keepUpToDate();
