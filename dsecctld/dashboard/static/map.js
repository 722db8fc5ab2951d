// An array as a map: a cell for each task, in order of index. It is one canvas at any size.

import { get } from "./data.js";
import { h, show } from "./dom.js";
import { badge, STATES } from "./format.js";

const WANTED_HEIGHT = 260;
const LARGEST_CELL = 26;
const SMALLEST_FRAMED = 4;
const FADED = 0.13;
// A cell holds the place of its state in STATES. This one is for a task that is in neither list.
const UNKNOWN = 255;
const RUNNING = STATES.indexOf("RUNNING");

// Reads `0-9,15,20-40:5`.
function* indicesIn(text) {
  for (const part of text ? text.split(",") : []) {
    const [first, last = first, step = 1] = part.split(/[-:]/).map(Number);
    for (let index = first; index <= last; index += step) yield index;
  }
}

export function taskMap(jobId, indexText, choose) {
  const indices = Uint32Array.from(indicesIn(indexText));
  const places = new Int32Array(indices.at(-1) + 1).fill(-1);
  indices.forEach((index, place) => (places[index] = place));
  const ends = new Uint8Array(indices.length).fill(UNKNOWN);
  const canvas = h("canvas", { tabindex: 0, role: "img", "aria-label": "The tasks' states. The arrow keys choose a task." });
  const [marker, tip] = [h("div.marker", { hidden: "" }), h("div.tip", { hidden: "" })];
  const element = h("div.map", canvas, marker, tip);
  let [cells, after, columns, pitch, chosen, picked] = [ends, 0, 1, 1, -1, null];

  function lay(target, byState) {
    for (const [state, text] of Object.entries(byState)) {
      const code = STATES.indexOf(state);
      for (const index of indicesIn(text)) target[places[index]] = code;
    }
  }

  async function update() {
    let reply;
    do {
      reply = await get(`jobs/${jobId}/map`, { after });
      lay(ends, reply.ended);
      after = reply.after;
    } while (reply.more);
    cells = ends.map((code) => (code === UNKNOWN ? RUNNING : code));
    lay(cells, reply.unfinished);
    draw();
  }

  function palette() {
    const style = getComputedStyle(element);
    return new Uint32Array(Uint8Array.from(STATES.flatMap((state) => [
      ...style.getPropertyValue(`--${state}`).match(/\w\w/g).map((pair) => parseInt(pair, 16)),
      picked && picked !== state ? 255 * FADED : 255,
    ])).buffer);
  }

  function draw() {
    // In the screen's own pixels, so that every cell is sharp and of one size.
    const scale = devicePixelRatio;
    const width = Math.max(element.clientWidth, 100) * scale;
    const within = (height) => Math.round(Math.sqrt((width * height * scale) / cells.length));
    // It grows taller if that lets its cells be told apart.
    const fitting = Math.max(within(WANTED_HEIGHT), Math.min(within(2 * WANTED_HEIGHT), SMALLEST_FRAMED));
    const cell = Math.max(1, Math.min(fitting, Math.round(LARGEST_CELL * scale)));
    [columns, pitch] = [Math.min(Math.floor(width / cell), cells.length), cell / scale];
    const rows = Math.ceil(cells.length / columns);

    const [image, colours] = [new ImageData(columns, rows), palette()];
    const pixels = new Uint32Array(image.data.buffer);
    cells.forEach((code, place) => (pixels[place] = colours[code]));
    const small = new OffscreenCanvas(columns, rows);
    small.getContext("2d").putImageData(image, 0, 0);

    Object.assign(canvas, { width: columns * cell, height: rows * cell });
    canvas.style.width = `${columns * pitch}px`;
    const context = canvas.getContext("2d");
    context.imageSmoothingEnabled = false;
    context.drawImage(small, 0, 0, canvas.width, canvas.height);
    const gap = cell < SMALLEST_FRAMED ? 0 : Math.ceil(cell / 12);
    for (let line = 1; gap && line <= Math.max(columns, rows); line++) {
      context.clearRect(line * cell - gap, 0, gap, canvas.height);
      context.clearRect(0, line * cell - gap, canvas.width, gap);
    }
    marker.hidden = chosen < 0;
    const side = `${pitch - gap / scale}px`;
    Object.assign(marker.style, corner(chosen), { width: side, height: side });
  }

  const corner = (place) => ({ left: `${(place % columns) * pitch}px`, top: `${Math.floor(place / columns) * pitch}px` });

  function placeAt({ offsetX, offsetY }) {
    const place = Math.floor(offsetY / pitch) * columns + Math.min(Math.floor(offsetX / pitch), columns - 1);
    return place < cells.length ? place : -1;
  }

  canvas.addEventListener("pointermove", (event) => {
    const place = placeAt(event);
    tip.hidden = place < 0;
    if (place < 0) return;
    show(tip, h("b", `${jobId}_${indices[place]}`), badge(STATES[cells[place]]));
    Object.assign(tip.style, corner(place));
    tip.classList.toggle("leftward", event.offsetX > element.clientWidth / 2);
  });
  canvas.addEventListener("pointerleave", () => (tip.hidden = true));
  canvas.addEventListener("click", (event) => placeAt(event) >= 0 && choose(indices[placeAt(event)]));
  canvas.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
    if (!step || event.altKey) return;
    event.preventDefault();
    const index = indices[chosen < 0 ? 0 : chosen + step];
    if (index !== undefined) choose(index);
  });

  return {
    element,
    update,
    // Marks one task, and fades all that are not in `state`.
    mark(index, state) {
      const isNew = chosen !== (places[index] ?? -1) || picked !== state;
      [chosen, picked] = [places[index] ?? -1, state];
      if (isNew && cells !== ends) draw();
    },
    // The indices of the tasks in `state`, or of all.
    find(state) {
      const code = STATES.indexOf(state);
      return state ? indices.filter((_, place) => cells[place] === code) : indices;
    },
  };
}
