// One machine on the pool's page: its hardware, memory, models and speed, or why it is not lending.

import { remove } from "../api.js";
import { confirm } from "../dialogs.js";
import { h } from "../dom.js";
import { bytes, count, dotted, plural, sentence, short, sum } from "../format.js";
import { tail } from "../kinds.js";
import { progress, range } from "../layers.js";
import { badge, bar, button, machine, muted, notice, tint } from "../widgets.js";

const AWAY = "It has no link to the server. It comes back by itself once `gpupool worker` runs there.";

/** What it offers the pool's models. For one that names its own: its cards' memory, or else its RAM. */
export function memoryOf({ lent_bytes: lent, hardware }) {
  return lent ?? (hardware ? sum(hardware.cards, ([, size]) => size) || hardware.ram_bytes : 0);
}

export function workerCard(worker, models, refresh) {
  const { name, status, hardware } = worker;
  const away = status === "offline";
  const parts =
    hardware && (hardware.cards.map(([card]) => card).join(", ") || plural(hardware.cores, "core"));
  const reason = away ? AWAY : worker.reason && `Not lending: ${worker.reason}.`;
  const consequence =
    "It leaves the pool now, and needs a new invite to come back. Its answers move elsewhere.";
  const revoke = () =>
    confirm(`Remove ${name}?`, consequence, "Remove", () =>
      remove(`api/v1/workers/${worker.id}`).then(refresh),
    );
  return h(
    "article.card.worker",
    { key: worker.id, class: away && "away", "aria-label": name, style: tint(name) },
    h(
      "header",
      h("h4", machine(name)),
      worker.guest && badge("guest"),
      badge(status === "online" ? "lending" : status),
    ),
    !away && h("p.muted", dotted(parts, hardware?.system, worker.city ?? worker.country)),
    reason && notice(reason, away ? null : "warn"),
    !away && [memory(worker, models), holdings(worker, models)],
    h(
      "footer",
      muted(away ? worker.id : load(worker, models)),
      button(`Remove ${name}`, revoke, { symbol: "trash", compact: true }),
    ),
  );
}

/** A ring's tasks count on its head alone, so a stage with none may well be at work. */
function load({ id, running_tasks: running, seats }, models) {
  const stages = models.flatMap((model) => model.rings).flatMap((ring) => ring.members.slice(1));
  const otherwise = stages.some((stage) => stage.worker_id === id) ? "A stage of a split model" : "Idle";
  return dotted(
    running ? `${plural(running, "task")} running` : otherwise,
    seats && `at most ${count(seats)} at once`,
  );
}

function memory(worker, models) {
  const total = memoryOf(worker);
  if (worker.lent_bytes === null) return total > 0 && h("div.spread", muted("Memory"), bytes(total));
  const own = models.flatMap((model) => model.parts).filter((part) => part.worker_id === worker.id);
  const used = sum(
    own.filter((part) => ["ready", "loading"].includes(part.state)),
    (part) => part.bytes,
  );
  const figure = h("div.spread", muted("Memory"), `${used ? bytes(used) : 0} of ${bytes(total)}`);
  return h("div.gauge", figure, bar(used / total, "Memory in use"));
}

function holdings(worker, models) {
  const line = (model, state, note) => {
    const name = models.find((each) => each.model === model)?.alias ?? tail(model);
    return h("li", h("div.spread", h("bdi", { title: model }, name), state), note);
  };
  const loaded = (engine) => {
    const note = dotted(
      engine.layers && range(engine.layers),
      `${engine.device}, ${engine.kernels} kernels`,
      engine.spilled_bytes && `${bytes(engine.spilled_bytes)} spilled to RAM`,
    );
    const speed = engine.tokens_per_second;
    return line(
      engine.model,
      speed ? h("b", `${short(speed)} tokens/s`) : muted("loaded"),
      h("small.muted", note),
    );
  };
  const fetching = ([model, download]) =>
    line(model, muted(progress(download)), bar(download.done_bytes / download.total_bytes, "Download"));
  const rest = (names, state) =>
    names.filter((name) => !Object.hasOwn(worker.downloads, name)).map((name) => line(name, muted(state)));
  const failed = ({ model, problem }) =>
    line(model, badge("failed"), problem && h("small.lack", sentence(problem)));
  const items = [
    ...worker.engines.map(loaded),
    ...Object.entries(worker.downloads).map(fetching),
    ...rest(worker.loading_models, "loading"),
    ...rest(worker.idle_models, "not loaded"),
    ...worker.failed_models.map(failed),
  ];
  return h("ul.holdings", items.length ? items : h("li.muted", "Holds no model"));
}
