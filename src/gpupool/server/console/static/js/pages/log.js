// The log of admin actions.

import { get } from "../api.js";
import { h } from "../dom.js";
import { date } from "../format.js";
import { live } from "../live.js";
import { Pager } from "../pager.js";
import { empty, header, muted, table } from "../widgets.js";
import { keyNames } from "./keys.js";

const PAGE = 50;
const ACTIONS = new Map([
  ["console.sign_in", "Signed in to the console"],
  ["invite.create", "Invite made"],
  ["invite.revoke", "Invite withdrawn"],
  ["key.create", "Key made"],
  ["key.revoke", "Key revoked"],
  ["model.add", "Model added"],
  ["model.remove", "Model removed"],
  ["model.unload", "Model unloaded"],
  ["worker.join", "Machine joined"],
  ["worker.leave", "Machine left"],
  ["worker.revoke", "Machine removed"],
]);

export function logPage(signal) {
  const pager = new Pager();
  const load = () =>
    Promise.all([
      get("api/v1/audit", { limit: PAGE + 1, before: pager.before }),
      get("api/v1/workers"),
      keyNames(),
    ]);

  function render([entries, workers, keyName]) {
    if (!entries.length) {
      return empty(
        "log",
        "Nothing has happened yet",
        "Invite a machine, add a model or make a key: each is noted here.",
      );
    }
    function subject({ subject: id }) {
      const name = workers.find((worker) => worker.id === id)?.name ?? keyName(id);
      return h("span", h("bdi", name), name !== id && muted(` ${id}`));
    }
    const columns = {
      Action: (entry) => h("b", ACTIONS.get(entry.action) ?? entry.action),
      Subject: subject,
      When: (entry) =>
        h("time", date(entry.at).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" })),
    };
    const next = entries.length > PAGE && entries[PAGE - 1].id;
    return [table(entries.slice(0, PAGE), columns), pager.buttons(next, view.refresh)];
  }

  const view = live(signal, load, render, 5);
  return [header("Log", "Sign-ins, and every change to keys, invites, machines and models."), view];
}
