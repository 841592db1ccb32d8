// The pool's page: its figures, its charts, and its machines by region.

import { get } from "../api.js";
import { chart } from "../chart.js";
import { h } from "../dom.js";
import { bytes, count, dotted, duration, plural, short, sum } from "../format.js";
import { input } from "../forms.js";
import { live } from "../live.js";
import { button, choice, empty, header, muted, primary, stat } from "../widgets.js";
import { addModel } from "./add-model.js";
import { invite } from "./invite.js";
import { memoryOf, workerCard } from "./worker-card.js";

const SPANS = { 120: "2 min", 600: "10 min", 3600: "1 hour" };
const MANY = 12; // machines, from which a filter is offered

let seconds = 600;

const tasks = (lanes) => lanes.live + lanes.job + lanes.batch;
const isLending = (worker) => worker.status === "online";

export function poolPage(signal) {
  let wanted = "";
  const load = () =>
    Promise.all([
      get("api/v1/workers"),
      get("api/v1/queue"),
      get("api/v1/console/models"),
      get("api/v1/console/traffic", { seconds }),
    ]);
  const inviteButton = () => primary("Invite a machine", () => invite().then(view.refresh));

  function filter({ target }) {
    wanted = target.value.trim().toLowerCase();
    view.redraw();
  }

  function render([workers, queue, models, traffic]) {
    if (!workers.length) {
      const next =
        "An invite is one line to run on a machine, this one or a friend's. It shows up here at once.";
      return empty("pool", "No machines yet", next, inviteButton());
    }
    const matches = (worker) =>
      `${worker.name} ${worker.region} ${worker.status}`.toLowerCase().includes(wanted);
    const shown = workers.filter(matches).sort((a, b) => a.name.localeCompare(b.name));
    const regions = [...Map.groupBy(shown, (worker) => worker.region.toLowerCase())].sort(([a], [b]) =>
      a.localeCompare(b),
    );
    const search = {
      type: "search",
      placeholder: "Name, region or status",
      "aria-label": "Filter",
      oninput: filter,
    };
    return [
      !models.length && firstModel(view.refresh),
      figures(workers, queue, traffic),
      h(
        "div.section-head",
        { key: "traffic" },
        h("h2", "Traffic"),
        choice("Time shown", SPANS, seconds, (value) => ((seconds = Number(value)), view.refresh())),
      ),
      charts(traffic),
      h(
        "div.section-head",
        h("h2", "Machines"),
        (wanted || workers.length >= MANY) && input("filter", search),
      ),
      !regions.length && h("p.muted", "No machine matches. Clear the filter to see them all."),
      h(
        "div.regions",
        regions.map(([name, members]) => region(name, members, queue, models, view.refresh)),
      ),
    ];
  }

  const view = live(signal, load, render);
  return [header("Pool", "The machines that answer, as they are now.", inviteButton()), view];
}

function firstModel(refresh) {
  const text = h(
    "p",
    h("strong", "Next, add a model. "),
    muted("The pool places it on the machines that fit it."),
  );
  return h(
    "div.card.spread",
    text,
    button("Add a model", () => addModel().then(refresh), { symbol: "plus" }),
  );
}

function figures(workers, queue, { whole }) {
  const lending = workers.filter(isLending);
  const regions = new Set(lending.map((worker) => worker.region.toLowerCase())).size;
  const waiting = sum(queue, (each) => tasks(each.waiting));
  const moved = whole.recoveries && `${count(whole.recoveries)} moved`;
  return h(
    "div.stats",
    stat(
      "Lending",
      `${count(lending.length)} of ${count(workers.length)}`,
      `in ${plural(regions, "region")}`,
    ),
    stat("Memory", lending.length ? bytes(sum(lending, memoryOf)) : "None", "on lending machines"),
    stat("Running", count(sum(queue, (each) => tasks(each.running))), `${count(waiting)} waiting`),
    stat("Requests", short(whole.requests), dotted(`in ${SPANS[seconds]}`, moved)),
  );
}

function charts({ points, step_seconds: step, whole }) {
  const common = { points, seconds: step * points.length };
  const waits = (point) => `median ${duration(point.median_seconds)}, 95% in ${duration(point.p95_seconds)}`;
  return h(
    "div.charts",
    chart({
      ...common,
      title: "Tokens per second",
      legend: whole.tokens > 0 && `${plural(whole.tokens, "token")} in all`,
      heights: (point) => [point.tokens_per_second],
      spell: short,
      describe: (point) => `${short(point.tokens_per_second)} tokens/s`,
      idle: ["Quiet. Ask something in the ", h("a", { href: "#/playground" }, "playground"), "."],
    }),
    chart({
      ...common,
      title: "Wait for the first token",
      legend: whole.median_seconds !== null && waits(whole),
      heights: (point) => [point.median_seconds, point.p95_seconds],
      spell: duration,
      describe: waits,
      idle: "No answer has begun in this time.",
    }),
  );
}

function region(name, workers, queue, models, refresh) {
  const waiting = queue.find((each) => each.region === name)?.waiting;
  const note = dotted(
    `${count(workers.filter(isLending).length)} of ${count(workers.length)} lending`,
    waiting && tasks(waiting) && `${count(tasks(waiting))} waiting`,
  );
  return h(
    "section.region",
    { key: name, style: { "--machines": Math.min(workers.length, 4) } },
    h("h3", h("bdi", workers[0].region || "No region yet"), muted(note)),
    h(
      "div.workers",
      workers.map((worker) => workerCard(worker, models, refresh)),
    ),
  );
}
