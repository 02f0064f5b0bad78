// A plot of one value over the last two minutes.

import { element, svgElement } from "./dom.js";

export const WINDOW_S = 120;
const HEIGHT = 100;
export const GAP_S = 4; // The page polls once a second, so nothing is known about a longer silence.

export class Plot {
  #shapes = svgElement("g");
  #reading = element("span", { class: "reading" });
  #top = element("span");
  #unit;

  constructor(title, unit = "") {
    this.#unit = unit;
    const view = { viewBox: `${-WINDOW_S} 0 ${WINDOW_S} ${HEIGHT}`, preserveAspectRatio: "none" };
    const chart = element(
      "div",
      { class: "chart", "aria-hidden": "true" },
      svgElement("svg", view, this.#shapes),
      element("div", { class: "axis vertical" }, this.#top, element("span", {}, "0")),
      element("div", { class: "axis" }, element("span", {}, "2 min ago"), element("span", {}, "now")),
    );
    const caption = element("figcaption", {}, title, this.#reading);
    this.node = element("figure", { class: "card", "aria-label": title }, caption, chart);
  }

  /** Each point is [seconds, value], oldest first. The last is taken for the present. NaN is drawn as 0, with no reading. */
  draw(points) {
    const [now, latest] = points.at(-1) ?? [];
    const top = roundedUp(Math.max(1, ...points.map(([, value]) => value || 0)));
    const shapes = runsOf(points).flatMap((run) => {
      const corners = run.map(([time, value]) => [time - now, HEIGHT * (1 - (value || 0) / top)]);
      const floor = [[corners.at(-1)[0], HEIGHT], [corners[0][0], HEIGHT]];
      return [
        svgElement("polygon", { class: "area", points: [...corners, ...floor].join(" ") }),
        svgElement("polyline", { class: "line", points: corners.join(" ") }),
      ];
    });
    this.#shapes.replaceChildren(...shapes);
    this.#top.textContent = this.#format(top);
    this.#reading.textContent = Number.isFinite(latest) ? this.#format(latest) : "–";
  }

  #format(value) {
    return value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 }) + this.#unit;
  }
}

/** Splits the points at each gap. */
function runsOf(points) {
  const runs = [];
  for (const [index, point] of points.entries()) {
    if (!index || point[0] - points[index - 1][0] > GAP_S) runs.push([]);
    runs.at(-1).push(point);
  }
  return runs;
}

/** Rounds up to 1, 2 or 5 times a power of ten. */
function roundedUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 5, 10].map((step) => step * power).find((bound) => bound >= value);
}
