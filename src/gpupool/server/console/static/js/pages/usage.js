// The usage page: requests and tokens by key, user, model or lender, and the same as CSV.

import { download, get, withQuery } from "../api.js";
import { h } from "../dom.js";
import { count, short, sum } from "../format.js";
import { live } from "../live.js";
import { bar, button, choice, empty, header, machine, muted, stat, table } from "../widgets.js";

const GROUPS = { key: "Key", user: "User", model: "Model", lender: "Lender" };
const PERIODS = { day: "24 hours", week: "7 days", month: "30 days", all: "All time" };
const DAYS = { day: 1, week: 7, month: 30 };
const SHOWN = 200;
const NAMES = {
  key: (row) => h("bdi", row.key_name || row.key_id),
  user: (row) => (row.user ? h("bdi", row.user) : muted("No user named")),
  model: (row) => h("bdi", row.model),
  lender: (row) => machine(row.worker_name || row.worker_id),
};

let group = "key";
let period = "month";

function query() {
  const since = DAYS[period] && new Date(Date.now() - DAYS[period] * 86_400_000).toISOString();
  return { group_by: group, since };
}

export function usagePage(signal) {
  const load = () => Promise.all([group, get("api/v1/usage", query())]);
  const view = live(signal, load, render, 10);
  const save = () =>
    download(withQuery("api/v1/usage", { ...query(), format: "csv" }), `usage-by-${group}.csv`);
  return [
    header(
      "Usage",
      "Who asked, and whose machine answered.",
      button("Export CSV", save, { symbol: "download" }),
    ),
    h(
      "div.spread.wrap",
      choice("Group by", GROUPS, group, (value) => ((group = value), view.refresh())),
      choice("Period", PERIODS, period, (value) => ((period = value), view.refresh())),
    ),
    view,
  ];
}

function render([by, rows]) {
  if (!rows.length) {
    const next = "Requests are counted here as they end. Make one, or choose a longer period.";
    return empty(
      "usage",
      "Nothing used in this period",
      next,
      h("a.button", { href: "#/playground" }, "Open the playground"),
    );
  }
  const total = (name) => sum(rows, (row) => row[name]);
  const tokens = total("total_tokens");
  const columns = {
    [GROUPS[by]]: (row) => h("b", NAMES[by](row)),
    "Requests#": (row) => count(row.requests),
    "Prompt tokens#": (row) => count(row.prompt_tokens),
    "Answer tokens#": (row) => count(row.completion_tokens),
    "Share of tokens": (row) => bar(row.total_tokens / tokens, "Share of tokens"),
  };
  const largest = rows.toSorted((a, b) => b.total_tokens - a.total_tokens).slice(0, SHOWN);
  return [
    h(
      "div.stats",
      stat("Requests", short(total("requests"))),
      stat("Prompt tokens", short(total("prompt_tokens"))),
      stat("Answer tokens", short(total("completion_tokens"))),
      stat("All tokens", short(tokens)),
    ),
    table(largest, columns, (row) => row.key_id ?? row.worker_id ?? row.model ?? row.user),
    rows.length > SHOWN &&
      h("p.muted", `These are the ${SHOWN} largest of ${count(rows.length)}. The CSV has all.`),
  ];
}
