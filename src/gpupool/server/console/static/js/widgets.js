// The small pieces that pages are made of.

import { h } from "./dom.js";
import { date, fromNow } from "./format.js";
import { icon } from "./icons.js";

const TONES = {
  good: ["lending", "ready", "active", "completed"],
  busy: ["loading", "downloading", "running", "in progress", "finalizing"],
  warn: ["paused", "draining", "cancelling", "guest", "guests"],
  bad: ["failed", "unavailable"],
};
const HUES = [200, 290, 55, 150, 350, 255, 100, 25];
const hues = new Map(); // by machine, in the order in which they were first drawn

/** The style that gives a machine the same colour on every page. */
export function tint(name) {
  if (!hues.has(name)) hues.set(name, HUES[hues.size % HUES.length]);
  return { "--hue": hues.get(name) };
}

export const machine = (name) => h("bdi.machine", { style: tint(name) }, name);
export const muted = (...content) => h("span.muted", content);
export const when = (moment) => h("time", { title: date(moment).toLocaleString() }, fromNow(moment));

export function badge(word) {
  return h("span.badge", { class: Object.keys(TONES).find((tone) => TONES[tone].includes(word)) }, word);
}

/** A message, with what it has in backticks set as code. */
export const words = (text) => text.split(/`([^`\n]+)`/).map((part, at) => (at % 2 ? h("code", part) : part));

export const notice = (text, tone) =>
  h("p.notice", { class: tone, role: tone === "bad" ? "alert" : null }, words(text));

export function toast(text, tone) {
  const element = h("p.toast", { class: tone }, words(text));
  document.getElementById("toasts").append(element);
  setTimeout(() => element.remove(), tone ? 10_000 : 4000);
}

/** If `action` fails, a toast says why. `look` is a class, and `compact` hides the label behind the icon. */
export function button(label, action, { symbol, look, compact, ...attributes } = {}) {
  async function onclick(event) {
    try {
      await action(event);
    } catch (error) {
      toast(error.message, "bad");
    }
  }
  const named = compact && { "aria-label": label, title: label };
  const given = { type: "button", class: compact ? "compact" : look, onclick, ...named, ...attributes };
  return h("button.button", given, symbol && icon(symbol), !compact && label);
}

export const primary = (label, action) => button(label, action, { symbol: "plus", look: "primary" });

/** One of several: `options` maps each value to its label. */
export function choice(label, options, chosen, choose) {
  function press(event, value) {
    for (const each of event.currentTarget.parentNode.children) {
      each.setAttribute("aria-pressed", each === event.currentTarget);
    }
    choose(value);
  }
  const option = ([value, text]) => {
    const pressed = String(value === String(chosen));
    return h(
      "button",
      { type: "button", "aria-pressed": pressed, onclick: (event) => press(event, value) },
      text,
    );
  };
  return h("div.choice", { role: "group", "aria-label": label }, Object.entries(options).map(option));
}

/** Links to a page's parts: `options` maps each to its label. */
export function tabs(page, options, chosen) {
  const link = ([name, label]) =>
    h("a", { href: `#/${page}/${name}`, "aria-current": name === chosen ? "page" : null }, label);
  return h("nav.tabs", { "aria-label": "Kinds" }, Object.entries(options).map(link));
}

export function header(title, about, ...actions) {
  const heading = h("div", h("h1", { tabindex: -1 }, title), h("p.muted", about));
  return h("header.page-head", heading, h("div.row", actions));
}

/** What a page shows when it has nothing, and what to do next. */
export function empty(symbol, title, next, ...actions) {
  return h("div.empty", icon(symbol), h("h2", title), h("p.muted", words(next)), h("div.row", actions));
}

export function bar(share, label) {
  const percent = Math.floor(Math.min(share || 0, 1) * 100);
  const attributes = { role: "progressbar", "aria-label": label, "aria-valuenow": percent };
  return h("div.bar", { ...attributes, style: { "--share": `${percent}%` } });
}

export const stat = (label, value, note) =>
  h("div.stat", h("span.muted", label), h("strong", value), h("small.muted", note));

/** `pairs` maps a label to its value. Those with none are left out. */
export function facts(pairs) {
  const given = Object.entries(pairs).filter(([, value]) => value);
  return h(
    "dl.facts",
    given.map(([label, value]) => h("div", { key: label }, h("dt", label), h("dd", value))),
  );
}

/** `columns` maps a heading to a function of a row. One that ends in # holds numbers; "", buttons. */
export function table(rows, columns, key = (row) => row.id) {
  const parts = Object.entries(columns).map(([heading, cell]) => ({
    label: heading.replace(/#$/, ""),
    look: heading.endsWith("#") ? "number" : heading ? null : "actions",
    cell,
  }));
  const head = ({ label, look }) => h("th", { class: look }, label || h("span.unseen", "Actions"));
  const line = (row) =>
    h(
      "tr",
      { key: key(row) },
      parts.map(({ label, look, cell }) => h("td", { class: look, "data-label": label }, cell(row))),
    );
  return h("div.card.flush", h("table", h("thead", h("tr", parts.map(head))), h("tbody", rows.map(line))));
}

/** Text to take away. It is selected to be copied, since plain HTTP has no `navigator.clipboard`. */
export function copyable(text, label) {
  function copy({ currentTarget }) {
    getSelection().selectAllChildren(currentTarget.previousSibling);
    if (!document.execCommand("copy")) return; // it stays selected, to be copied by hand
    getSelection().removeAllRanges();
    currentTarget.replaceChildren(icon("check"));
    setTimeout(() => currentTarget.replaceChildren(icon("copy")), 1500);
  }
  return h("div.copyable", h("pre", text), button(`Copy ${label}`, copy, { symbol: "copy", compact: true }));
}
