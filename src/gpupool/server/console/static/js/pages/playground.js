// The playground: a bench for each type of model, and the choice of model for it.

import { get } from "../api.js";
import { h, patch } from "../dom.js";
import { KINDS, LABELS, nameOf, tail } from "../kinds.js";
import { live } from "../live.js";
import { chatBench } from "../playground/chat.js";
import { embeddingBench } from "../playground/embedding.js";
import { imageBench } from "../playground/image.js";
import { rerankBench } from "../playground/rerank.js";
import { speechBench } from "../playground/speech.js";
import { empty, header, notice, primary, tabs } from "../widgets.js";
import { addModel } from "./add-model.js";

// A bench is a function of `model()`, which gives the name that is chosen.
const BENCHES = {
  llm: (model) => chatBench(model, false),
  vision: (model) => chatBench(model, true),
  image_gen: imageBench,
  whisper: speechBench,
  embedding: embeddingBench,
  rerank: rerankBench,
};
const STATES = { idle: "not loaded" };

const made = new Map(); // they outlive the page, so that an answer goes on while the user looks at the pool
let lastType = "llm";

function bench(type) {
  if (!made.has(type)) {
    const picker = h("select.picker", { "aria-label": "Model", hidden: true });
    made.set(type, {
      picker,
      element: h(
        "div.stage",
        { hidden: true },
        BENCHES[type](() => picker.value),
      ),
    });
  }
  return made.get(type);
}

export function playgroundPage(signal, asked, linked) {
  const type = (lastType = Object.hasOwn(BENCHES, asked) ? asked : lastType);
  const { picker, element } = bench(type);
  const suits = (model) =>
    !model.needs_guests && (model.type === type || (type === "llm" && model.type === "vision"));
  const merit = (model) =>
    4 * (model.state !== "unavailable") + 2 * (model.type === type) + (model.state === "ready");

  function render(models) {
    const usable = models.filter(suits).sort((a, b) => merit(b) - merit(a));
    const names = new Map(usable.toReversed().map((model) => [nameOf(model), model]));
    const chosen = [...names.keys()].find((name) => encodeURIComponent(name) === linked) ?? picker.value;
    linked = null;
    patch(picker, options(names));
    picker.hidden = !names.size;
    element.hidden &&= !names.size; // what was asked stays, even when its model has gone
    if (!names.size) return missing(type, element.hidden, view.refresh);
    const name = names.has(chosen) ? chosen : nameOf(usable[0]);
    if (picker.value !== name) picker.value = name;
    const { state, problem } = names.get(name);
    return state === "unavailable" && notice(problem ?? "No machine can run this model now.", "warn");
  }

  const view = live(signal, () => get("api/v1/console/models"), render, 3);
  picker.onchange = view.redraw;
  return [
    header("Playground", "Try a model, through the same API as any client.", picker),
    tabs("playground", LABELS, type),
    view,
    element,
  ];
}

/** A phone has room for only the start of a name, so the owner is left out unless it tells two apart. */
function options(names) {
  const alike = Map.groupBy(names.keys(), tail);
  return [...names.keys()].sort().map((name) => {
    const { state } = names.get(name);
    const label = alike.get(tail(name)).length > 1 ? name : tail(name);
    const text = state === "ready" ? label : `${label} (${STATES[state] ?? state})`;
    return h("option", { key: name, value: name }, text);
  });
}

function missing(type, unused, refresh) {
  const { noun, example } = KINDS[type];
  if (!unused)
    return notice(`The pool has no ${noun} model now. Add one, or wait for its machine to return.`, "warn");
  const add = primary("Add a model", () => addModel(example).then(refresh));
  return empty("models", `No ${noun} model yet`, `Add one to try it here, such as \`${example}\`.`, add);
}
