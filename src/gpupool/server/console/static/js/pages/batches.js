// The list of every key's batches, and the dialog that uploads one.

import { download, get, post } from "../api.js";
import { confirm, dialog, footer } from "../dialogs.js";
import { h } from "../dom.js";
import { count, dotted, duration, plural } from "../format.js";
import { field, form, input, multipart, submit } from "../forms.js";
import { live } from "../live.js";
import { Pager } from "../pager.js";
import { badge, bar, button, copyable, empty, notice, primary, when } from "../widgets.js";
import { keyNames } from "./keys.js";

const CHAT = "/v1/chat/completions";
const EXAMPLE = {
  custom_id: "1",
  method: "POST",
  url: CHAT,
  body: { model: "MODEL", messages: [{ role: "user", content: "Hello" }] },
};
const ERRORS_SHOWN = 3;

/** The page's main button, and then its content. */
export function batchList(signal) {
  const pager = new Pager();
  const uploadButton = () => primary("Upload a batch", () => upload().then(view.refresh));
  const load = () => Promise.all([get("api/v1/console/batches", { before: pager.before }), keyNames()]);

  function render([{ data, next }, keyName]) {
    if (!data.length && !pager.before) {
      const how =
        "A batch is a file of requests, run as room allows. Upload one, or use `gpupool batch submit`.";
      return empty("jobs", "No batches yet", how, uploadButton());
    }
    return [
      data.map((row) => card(row.batch, keyName(row.key_id), view.refresh)),
      pager.buttons(next, view.refresh),
    ];
  }

  const view = live(signal, load, render, 3);
  return [uploadButton(), view];
}

function card(batch, keyName, refresh) {
  const path = `api/v1/console/batches/${batch.id}`;
  const { total, completed, failed } = batch.request_counts;
  const { cancelled, estimated_seconds_left: left, waiting_reason: reason } = batch.gpupool;
  const running = batch.status === "in_progress";
  const cancel = () =>
    confirm(
      "Cancel this batch?",
      "Its results so far are kept, and Retry runs the rest.",
      "Cancel the batch",
      () => post(`${path}/cancel`).then(refresh),
    );
  const save = () => download(`${path}/results`, `${batch.id}.jsonl`);
  const tally = dotted(
    `${count(completed)} of ${count(total)} done`,
    failed && `${count(failed)} failed`,
    cancelled && `${count(cancelled)} cancelled`,
    running && left && `about ${duration(left)} left`,
  );
  const title = h(
    "div.row",
    h("h2", h("bdi", batch.model ?? batch.endpoint)),
    badge(batch.status.replace("_", " ")),
  );
  return h(
    "article.card.model",
    { key: batch.id },
    h(
      "header",
      h(
        "div",
        title,
        h("p.muted", `${dotted(batch.id.slice(0, 18), batch.endpoint, keyName)} · `, when(batch.created_at)),
      ),
      h(
        "div.row",
        completed + failed > 0 && button("Results", save, { symbol: "download", key: "results" }),
        !running &&
          failed + cancelled > 0 &&
          button("Retry", () => post(`${path}/retry`).then(refresh), { key: "retry" }),
        running && button("Cancel", cancel, { key: "cancel" }),
      ),
    ),
    batch.errors
      ? badLines(batch.errors.data)
      : h("div.gauge", tally, bar((completed + failed) / total, "Lines ended")),
    reason && notice(reason, "warn"),
  );
}

function badLines(errors) {
  const rest = errors.length - ERRORS_SHOWN;
  return [
    errors.slice(0, ERRORS_SHOWN).map(({ message }) => notice(message, "warn")),
    h(
      "p.muted",
      `${rest > 0 ? `And ${plural(rest, "more bad line")}. ` : ""}Nothing ran. Correct it, and upload again.`,
    ),
  ];
}

/** The first `url` in the file. The server checks every line against it. */
async function endpointOf(file) {
  const start = await file.slice(0, 2 ** 20).text();
  return start.replaceAll("\\/", "/").match(/"url"\s*:\s*"(\/v1\/[\w/]+)"/)?.[1] ?? CHAT;
}

function upload() {
  return dialog("Upload a batch", ({ close }) => {
    async function send({ file }) {
      const stored = await post("v1/files", multipart({ purpose: "batch", file }));
      await post("v1/batches", { input_file_id: stored.id, endpoint: await endpointOf(file) });
      close();
    }
    return form(
      send,
      field(
        "File",
        input("file", { type: "file", required: true }),
        "OpenAI's format: one request on each line, like this.",
      ),
      copyable(JSON.stringify(EXAMPLE), "the example"),
      footer(submit("Upload")),
    );
  });
}
