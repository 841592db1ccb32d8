// The picture of which machine holds which of a model's layers.

import { h } from "./dom.js";
import { bytes, dotted } from "./format.js";
import { machine, tint } from "./widgets.js";

const SHOWN = 8; // rows, before the rest fold away
const MOST_CELLS = 96; // more would be thinner than the gaps between them
const STATES = { idle: "on disk", loading: "loading", failed: "failed" };

export function progress({ done_bytes: done, total_bytes: total }) {
  return total ? `${Math.min(Math.floor((done * 100) / total), 100)}% of ${bytes(total)}` : "starting";
}

// Half-open, as in a worker's `layers` setting.
export const range = ({ start, end }) => `layers ${start}:${end}`;

/** `model` is a model or a plan. Its `layers` is 0 where the server has not read its files. */
export function layerMap(model) {
  const gaps = model.gaps ?? [];
  const total = model.layers || Math.max(0, ...model.parts.map((part) => part.layers?.end ?? 0));

  function track(layers, look, download) {
    const [start, end] = layers ? [layers.start / total, layers.end / total] : [0, 1];
    const done = download?.done_bytes / download?.total_bytes || 0;
    const cells = total && total <= MOST_CELLS ? { "--cells": total } : {};
    const held = h("div.held", { class: look, style: { "--start": start, "--end": end, "--done": done } });
    return h("div.track", { class: cells["--cells"] && "celled", style: cells }, held);
  }

  function row(part) {
    const state = part.download ? `downloading, ${progress(part.download)}` : STATES[part.state];
    const held = part.layers ? range(part.layers) : "whole model";
    const note = dotted(held, part.bytes && bytes(part.bytes), part.stand_in && "stand-in", state);
    return h(
      "li",
      { key: `${part.worker_id} ${part.layers?.start}`, style: tint(part.worker) },
      machine(part.worker),
      track(part.layers, part.stand_in && !part.download ? "idle" : part.state, part.download),
      h("small.muted", note),
    );
  }

  const gap = (layers) =>
    h(
      "li",
      { key: `gap ${layers.start}` },
      h("b.lack", "Nobody"),
      track(layers, "gap"),
      h("small.lack", range(layers)),
    );

  const rows = [
    ...model.parts.map((part) => [part.layers?.start ?? total, row(part)]),
    ...gaps.map((layers) => [layers.start, gap(layers)]),
  ];
  const sorted = rows.sort(([a], [b]) => a - b).map(([, element]) => element);
  if (!sorted.length) return null;
  const list = (items) => h("ul.layers", { "aria-label": "Which machine holds which layers" }, items);
  const rest = sorted.slice(SHOWN);
  return [
    list(sorted.slice(0, SHOWN)),
    rest.length > 0 && h("details", h("summary", `${rest.length} more`), list(rest)),
  ];
}
