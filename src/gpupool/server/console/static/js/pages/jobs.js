// The page of every key's jobs and batches, and its list of jobs.

import { get } from "../api.js";
import { h } from "../dom.js";
import { duration } from "../format.js";
import { LABELS } from "../kinds.js";
import { live } from "../live.js";
import { Pager } from "../pager.js";
import { badge, button, choice, empty, header, muted, primary, table, tabs, when } from "../widgets.js";
import { batchList } from "./batches.js";
import { showJob, submitJob } from "./job.js";
import { keyNames } from "./keys.js";

const STATUSES = {
  "": "All",
  queued: "Queued",
  running: "Running",
  completed: "Completed",
  failed: "Failed",
};

export function jobsPage(signal, part) {
  const chosen = part === "batches" ? part : "jobs";
  const [action, ...content] = (chosen === "batches" ? batchList : jobList)(signal);
  return [
    header("Jobs and batches", "Work that waits for a machine, and is never lost. From every key.", action),
    tabs("jobs", { jobs: "Jobs", batches: "Batches" }, chosen),
    ...content,
  ];
}

/** The page's main button, and then its content. */
function jobList(signal) {
  const pager = new Pager();
  let status = "";
  const submitButton = () => primary("Submit a job", () => submitJob().then(view.refresh));
  const load = () =>
    Promise.all([get("api/v1/console/jobs", { status: status || null, before: pager.before }), keyNames()]);

  function filter(value) {
    status = value;
    pager.reset();
    view.refresh();
  }

  function render([{ data, next }, keyName]) {
    if (!data.length && !status && !pager.before) {
      const how =
        "A job is stored until a machine has room for it. Submit one here, or with `gpupool job submit`.";
      return empty("jobs", "No jobs yet", how, submitButton());
    }
    const columns = {
      Job: (job) => h("div", h("b", LABELS[job.type]), h("small.muted", job.id.slice(0, 16))),
      Status: (job) => badge(job.status),
      Model: (job) => h("bdi", job.model),
      Key: (job) => h("bdi", keyName(job.key_id)),
      Submitted: (job) => when(job.created_at),
      "Took#": (job) =>
        job.started_at && job.completed_at ? duration(job.completed_at - job.started_at) : muted("–"),
      "": (job) => button("Open", () => showJob(job.id).then(view.refresh)),
    };
    return [
      choice("Status", STATUSES, status, filter),
      data.length ? table(data, columns) : empty("jobs", "No such jobs", "Choose All to see the others."),
      pager.buttons(next, view.refresh),
    ];
  }

  const view = live(signal, load, render, 3);
  return [submitButton(), view];
}
