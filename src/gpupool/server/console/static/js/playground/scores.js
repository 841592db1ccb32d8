// Texts, each with a score of up to 1 drawn as a bar.

import { h } from "../dom.js";
import { bar } from "../widgets.js";

export function scores(title, pairs) {
  const line = ([text, score]) =>
    h(
      "li.gauge",
      h("div.spread", h("bdi", text), h("b", score.toFixed(2))),
      bar(Math.max(score, 0) + 0.005, title), // a bar rounds down, and its figure to the nearest
    );
  return [h("h2", title), h("ol.scores", pairs.map(line))];
}
