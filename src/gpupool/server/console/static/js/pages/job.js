// The dialogs that submit a job, and that follow one to its result.

import { get, post } from "../api.js";
import { dialog, footer } from "../dialogs.js";
import { h } from "../dom.js";
import { count, duration } from "../format.js";
import { area, field, form, number, select, submit } from "../forms.js";
import { LABELS } from "../kinds.js";
import { live } from "../live.js";
import { badge, button, copyable, facts, notice, when } from "../widgets.js";

const LONGEST = 20_000; // characters of a result that are shown
const EXAMPLES = {
  llm: { messages: [{ role: "user", content: "Why is the sky blue?" }], max_tokens: 128 },
  vision: { image_base64: "", question: "What is in this picture?" },
  image_gen: { prompt: "A lighthouse at dawn" },
  whisper: { audio_base64: "" },
  embedding: { texts: ["A cat sits on the mat."] },
  rerank: { query: "A pet", documents: ["A cat sits on the mat.", "Interest rates rose."] },
};

const pretty = (value) => JSON.stringify(value, null, 2);

export const showJob = (id) => dialog("Job", ({ signal }) => follow(id, signal));

export function submitJob() {
  return dialog("Job", ({ show, signal }) => {
    const params = area("params", pretty(EXAMPLES.llm), {
      rows: 10,
      required: true,
      class: "code",
      spellcheck: "false",
    });
    const type = select("type", LABELS, { onchange: () => (params.value = pretty(EXAMPLES[type.value])) });
    async function send(given) {
      const job = await post("api/v1/jobs", { ...given, params: parse(given.params) });
      show(follow(job.job_id, signal));
    }
    return form(
      send,
      h(
        "div.fields",
        field("Type", type),
        field("Priority", number("priority", { min: null, placeholder: "0" })),
      ),
      field("Parameters", params, 'JSON. Add "model" if the pool has several of this type.'),
      footer(submit("Submit")),
    );
  });
}

function parse(text) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`The parameters are not JSON: ${error.message}`);
  }
}

function follow(id, signal) {
  const path = `api/v1/console/jobs/${id}`;
  let known;
  const isOpen = (job) => ["queued", "running"].includes(job.status);
  const load = async () => (known = known && !isOpen(known) ? known : await get(path));
  const render = (job) => [
    facts({
      Status: badge(job.status),
      Model: job.model,
      Submitted: when(job.created_at),
      Region: job.region,
      Attempts: job.attempts > 1 && count(job.attempts),
      "Place in line": job.queue_position && count(job.queue_position),
      "Likely wait": job.estimated_wait_seconds && duration(job.estimated_wait_seconds),
      Id: job.job_id,
    }),
    job.waiting_reason && notice(job.waiting_reason, "warn"),
    job.status === "failed" && notice(job.error.message, "bad"),
    job.result && result(job.result),
    isOpen(job) && footer(button("Cancel the job", () => post(`${path}/cancel`).then(view.refresh))),
  ];
  const view = live(signal, load, render, 1);
  return view;
}

function result(outcome) {
  if (outcome.image_base64) {
    return h("img.drawn", { src: `data:image/png;base64,${outcome.image_base64}`, alt: "The job's picture" });
  }
  const text = outcome.response ?? outcome.text ?? pretty(outcome);
  const cut =
    text.length > LONGEST && h("p.muted", `The first ${count(LONGEST)} of ${count(text.length)} characters.`);
  return [copyable(text.slice(0, LONGEST), "the result"), cut];
}
