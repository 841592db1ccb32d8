// The dialog that invites a machine, and waits for it to join.

import { get, post } from "../api.js";
import { dialog, footer } from "../dialogs.js";
import { h, patch } from "../dom.js";
import { date } from "../format.js";
import { field, form, select, submit, tick } from "../forms.js";
import { live } from "../live.js";
import { button, choice, copyable, machine, notice } from "../widgets.js";

const SYSTEMS = { linux: "Linux", macos: "macOS", windows: "Windows" };
const LIFETIMES = { 3600: "An hour", 86400: "A day", 604800: "A week", 2592000: "30 days" };
const SEES =
  "A machine sees the prompts that it answers. Invite as members only people whom you would show them.";

export function invite() {
  return dialog("Invite a machine", ({ show, close, signal }) => {
    const lifetime = Object.assign(select("lifetime", LIFETIMES), { value: 604800 });
    async function create({ guest, lifetime }) {
      const made = await post("api/v1/invites", { guest, expires_in_seconds: Number(lifetime) });
      show(instructions(made), arrival(made, signal), footer(button("Done", close)));
    }
    return form(
      create,
      h("p", SEES),
      tick("guest", "It is a guest", "A stranger's machine. It serves only keys that allow guests."),
      field("The invite lasts", lifetime),
      footer(submit("Create the invite", { autofocus: true })),
    );
  });
}

function instructions(made) {
  const command = h("div");
  const use = (system) => patch(command, copyable(made.commands[system], "the command"));
  const until = date(made.expires_at).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  use("linux");
  return [
    h("p", `Run this on the machine; on Windows, in PowerShell. It works once, until ${until}.`),
    choice("Its system", SYSTEMS, "linux", use),
    command,
    made.warning && notice(made.warning, "warn"),
  ];
}

function arrival(made, signal) {
  function render(workers) {
    const worker = workers.find((each) => each.id === made.worker_id);
    if (!worker) return h("p.waiting", "Waiting for the machine. You can close this: the invite stays good.");
    return h("p.notice.good", machine(worker.name), " has joined the pool.");
  }
  return h(
    "div",
    { role: "status" },
    live(signal, () => get("api/v1/workers"), render, 1),
  );
}
