// The keys' page: each key's limits and use, making one, and revoking one.

import { apiUrl, get, post, remove } from "../api.js";
import { confirm, dialog, footer } from "../dialogs.js";
import { h } from "../dom.js";
import { count, dotted, short } from "../format.js";
import { field, form, input, items, number, submit, tick } from "../forms.js";
import { live } from "../live.js";
import {
  badge,
  bar,
  button,
  copyable,
  empty,
  header,
  muted,
  notice,
  primary,
  table,
  when,
} from "../widgets.js";

const NO_LIMIT = { placeholder: "No limit" };
const DAY = 86_400;

/** A function from a key's id to what it is called. */
export async function keyNames() {
  const names = new Map((await get("api/v1/keys")).map((key) => [key.id, key.name]));
  return (id) => names.get(id) || id;
}

export function keysPage(signal) {
  const createButton = () => primary("Create a key", () => createKey().then(view.refresh));
  const revoke = (key) =>
    confirm(
      `Revoke ${key.name || key.id}?`,
      "It stops working now. Answers that have begun finish.",
      "Revoke",
      () => remove(`api/v1/keys/${key.id}`).then(view.refresh),
    );
  const columns = {
    Key: (key) => h("div", h("b", h("bdi", key.name || "Unnamed")), h("small.muted", key.id)),
    Status: (key) => h("div.row", badge(key.status), key.allow_guests && badge("guests")),
    Limits: limits,
    Tokens: tokens,
    Expires: (key) => (key.expires_at ? when(key.expires_at) : muted("Never")),
    "": (key) => key.status === "active" && button("Revoke", () => revoke(key)),
  };
  const next =
    "Give each person or app a key of its own, with its own limits, and keep the admin key to yourself.";
  const inUseFirst = (a, b) => (b.status === "active") - (a.status === "active");
  const view = live(
    signal,
    () => get("api/v1/keys"),
    (keys) =>
      keys.length
        ? table(keys.toReversed().sort(inUseFirst), columns)
        : empty("keys", "No keys yet", next, createButton()),
    5,
  );
  return [header("Keys", ["Who may call ", h("code", apiUrl()), "."], createButton()), view];
}

function limits(key) {
  const rate = key.requests_per_minute && `${count(key.requests_per_minute)} a minute`;
  const slots = key.max_concurrent && `${count(key.max_concurrent)} at once`;
  return dotted(rate, slots, key.models && `only ${key.models.join(", ")}`) || muted("None");
}

function tokens({ tokens_used: used, token_budget: budget }) {
  if (budget === null) return short(used);
  return h(
    "div.gauge",
    `${short(used)} of ${short(budget)}`,
    bar(budget ? used / budget : 1, "Budget spent"),
  );
}

function createKey() {
  return dialog("Create a key", ({ show, close }) => {
    async function create({ days, models, ...given }) {
      const names = models && items(models, ",");
      const expiry = days && Date.now() / 1000 + days * DAY;
      const { key } = await post("api/v1/keys", { ...given, models: names, expires_at: expiry });
      show(
        notice("Copy the key now. The server keeps only its digest, so it cannot be shown again.", "warn"),
        copyable(key, "the key"),
        h("p", "Any OpenAI client can use it:"),
        copyable(`OPENAI_BASE_URL=${apiUrl()}\nOPENAI_API_KEY=${key}`, "the settings"),
        footer(button("Done", close)),
      );
    }
    return form(
      create,
      field("Name", input("name", { placeholder: "Who or what will use it", maxlength: 200 })),
      h(
        "div.fields",
        field("Requests a minute", number("requests_per_minute", NO_LIMIT)),
        field("Requests at once", number("max_concurrent", NO_LIMIT)),
        field("Tokens in all", number("token_budget", NO_LIMIT)),
        field("Days until it expires", number("days", { placeholder: "Never" })),
      ),
      field("Models", input("models", { placeholder: "All" }), "Ids or aliases, with commas between."),
      tick("allow_guests", "Allow guests", "Strangers' machines may serve it, and so see its prompts."),
      footer(submit("Create")),
    );
  });
}
