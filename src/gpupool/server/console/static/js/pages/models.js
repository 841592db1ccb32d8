// The models' page: each model's state, and where its layers are.

import { get, post, remove, withQuery } from "../api.js";
import { confirm } from "../dialogs.js";
import { h } from "../dom.js";
import { bytes, count, dotted } from "../format.js";
import { hasContext, KINDS, nameOf } from "../kinds.js";
import { layerMap } from "../layers.js";
import { live } from "../live.js";
import { route } from "../route.js";
import { badge, button, empty, header, muted, notice, primary, toast } from "../widgets.js";
import { addModel, passedOver } from "./add-model.js";

const GUESTS = "It runs only with guests' machines, so it needs a key that allows guests.";

export function modelsPage(signal) {
  const addButton = () => primary("Add a model", () => addModel().then(view.refresh));
  const next =
    "Add one by its Hugging Face id. If no single machine can hold it, the pool splits it over several.";
  const view = live(
    signal,
    () => get("api/v1/console/models"),
    (models) =>
      models.length
        ? models.map((model) => card(model, view.refresh))
        : empty("models", "No models yet", next, addButton()),
    1,
  );
  return [header("Models", "What the pool serves, and which machine holds which layers.", addButton()), view];
}

function card(model, refresh) {
  const about = dotted(
    model.alias && model.model,
    KINDS[model.type].label,
    model.quantization,
    model.layers && `${model.layers} layers`,
    hasContext(model.type) && model.context && `${count(model.context)} tokens of context`,
    model.download_bytes && `${bytes(model.download_bytes)} of files`,
    model.keep_loaded && "kept loaded",
    model.draft && `drafts with ${model.draft}`,
    !model.added_at && "chosen on its machines",
  );
  const title = h("div.row", h("h2", h("bdi", nameOf(model))), badge(model.state));
  return h(
    "article.card.model",
    { key: `${model.model} ${!model.added_at}`, "aria-label": nameOf(model) },
    h("header", h("div", title, h("p.muted", about)), actions(model, refresh)),
    model.problem && notice(model.problem, model.state === "unavailable" ? "warn" : null),
    model.needs_guests && notice(GUESTS, "warn"),
    layerMap(model),
    model.rings.map(ring),
    passedOver(model.passed_over),
  );
}

function ring({ closed, members }) {
  const relayed = members.filter((member) => member.relayed).length;
  return h(
    "p.row",
    muted(closed ? "Each token travels" : "Joining"),
    route([...members, members[0]].map((member) => member.worker)),
    relayed > 0 && muted(`${relayed} of ${members.length} hops through the server`),
  );
}

function actions(model, refresh) {
  const name = nameOf(model);
  const href = `#/playground/${model.type}/${encodeURIComponent(name)}`;
  async function unload() {
    await post("api/v1/models/unload", { model: model.model });
    toast(`Unloading ${name}, once its requests have ended.`);
  }
  const erase = () =>
    confirm(
      `Remove ${name}?`,
      "Its machines let it go, and its running requests end in an error.",
      "Remove",
      () => remove(withQuery("api/v1/models", { model: model.model })).then(refresh),
    );
  return h(
    "div.row",
    model.state !== "unavailable" && !model.needs_guests && h("a.button", { href }, "Try it"),
    model.added_at && [
      model.state === "ready" && button("Unload", unload, { key: "unload" }),
      button(`Remove ${name}`, erase, { symbol: "trash", compact: true }),
    ],
  );
}
