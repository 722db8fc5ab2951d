// Charts over time, as SVG. Pointing at one reads off its values at that moment.

import { now } from "./data.js";
import { h, show, svg } from "./dom.js";

const HEIGHT = 132;
const [LEFT, TOP, BOTTOM] = [38, 8, 20];

// A round number that is no lower, and whose half is round too.
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 8, 10].map((step) => step * unit).find((top) => top >= value);
}

// `series` is a list of {key, label, state}, where the state gives the colour.
export function chart({ title, series, format, stacked = false, least = 2 }) {
  const [legend, plot] = [h("div.legend"), h("div.plot")];
  let [points, spanS, pointerX] = [[], 1, null];

  function draw() {
    const width = plot.clientWidth;
    const end = now();
    const x = (at) => Math.max(LEFT, LEFT + ((at - end + spanS) / spanS) * (width - LEFT));
    const tops = points.map((point) => {
      let sum = 0;
      return series.map(({ key }) => (stacked ? (sum += point[key]) : point[key]));
    });
    const highest = ceiling(Math.max(least, ...tops.flat()));
    const y = (value) => TOP + (1 - value / highest) * (HEIGHT - TOP - BOTTOM);
    const pointed = pointerX === null ? null : points.find((p) => x(p.since) <= pointerX && pointerX <= x(p.at));
    const read = pointed ?? points.at(-1);

    function shape({ key, state }, place) {
      if (!points.length || (place && stacked && !points.some((point) => point[key]))) return null;
      const edge = (level) => [
        `${x(points[0].since)},${y(tops[0][level] ?? 0)}`,
        ...points.map((point, at) => `${x(point.at)},${y(tops[at][level] ?? 0)}`),
      ];
      const area = [...edge(place), ...edge(stacked ? place - 1 : -1).reverse()];
      return svg("g", { "data-state": state },
        svg("polygon", { points: area.join(" "), class: stacked ? "solid" : null }),
        !stacked && svg("polyline", { points: edge(place).join(" ") }));
    }

    const clock = (at, long) => new Date(at * 1000).toLocaleTimeString([], { timeStyle: long ? "medium" : "short", hourCycle: "h23" });
    const tickS = spanS <= 300 ? 60 : spanS <= 3600 ? 900 : 7200;
    const ticks = Array.from({ length: spanS / tickS }, (_, back) => (Math.floor(end / tickS) - back) * tickS);
    show(plot, svg("svg", { width, height: HEIGHT, role: "img", "aria-label": title },
      [0, highest / 2, highest].map((value) => svg("g", {},
        svg("line", { x1: LEFT, x2: width, y1: y(value), y2: y(value) }),
        svg("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, format(value)))),
      series.map(shape),
      pointed
        ? [svg("line", { class: "cursor", x1: x(pointed.at), x2: x(pointed.at), y1: TOP, y2: y(0) }),
          svg("text", { x: Math.min(x(pointed.at), width - 26), y: HEIGHT - 3, "text-anchor": "middle" }, clock(pointed.at, true))]
        : ticks.filter((at) => x(at) < width - 16).map((at) =>
          svg("text", { x: x(at), y: HEIGHT - 3, "text-anchor": "middle" }, clock(at)))));
    show(legend, series.map(({ key, label, state }) =>
      h("span.state", { "data-state": state }, label, h("b", read ? format(read[key]) : "–"))));
  }

  plot.addEventListener("pointermove", (event) => {
    pointerX = event.clientX - plot.getBoundingClientRect().left;
    draw();
  });
  plot.addEventListener("pointerleave", () => {
    pointerX = null;
    draw();
  });
  return {
    element: h("section.card.chart", h("h3", title), legend, plot),
    update(...given) {
      [points, spanS] = given;
      draw();
    },
  };
}
