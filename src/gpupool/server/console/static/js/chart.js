// A column chart. Pointing at a column, or the arrow keys, shows its figures.

import { h } from "./dom.js";
import { date, duration } from "./format.js";

/** The least of 1, 2, 4, 6 and 8 times a power of ten that is not below `value`. Its half is round too. */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 8, 10].find((step) => step * power >= value) * power;
}

function step(event) {
  const columns = [...event.currentTarget.querySelectorAll(".column[tabindex]")];
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const at = columns.indexOf(event.target);
  if (move) columns.at(at < 0 ? -1 : (at + move) % columns.length)?.focus();
}

/** `heights(point)` gives a column's value, and perhaps a paler one behind it. `spell` writes a value. */
export function chart({ title, legend, points, seconds, heights, spell, describe, idle }) {
  const highest = Math.max(...points.flatMap(heights));
  const top = highest && ceiling(highest);

  function column(point) {
    const [front, back = 0] = heights(point);
    if (!front) return h("div.column", { key: point.at });
    const time = date(point.at).toLocaleTimeString();
    const style = { "--front": front / top, "--back": back / top };
    const tip = h("span.tip", h("strong", describe(point)), time);
    return h("div.column", { key: point.at, style, tabindex: -1 }, tip);
  }

  const label = top ? `${title}, at most ${spell(highest)}. The arrow keys read each column` : title;
  return h(
    "figure.card.chart",
    h("figcaption", h("h3", title), h("small.muted", legend)),
    h(
      "div.scale",
      { "aria-hidden": "true" },
      top > 0 && [top, top / 2].map((each) => h("span", spell(each))),
    ),
    h(
      "div.columns",
      { role: "group", "aria-label": label, tabindex: top ? 0 : null, onkeydown: step },
      top ? points.map(column) : h("p.muted", idle),
    ),
    h("div.span", h("span", `${duration(seconds)} ago`), h("span", "now")),
  );
}
