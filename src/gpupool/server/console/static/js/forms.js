// Labelled fields, and forms that show why they failed.

import { h } from "./dom.js";
import { notice } from "./widgets.js";

let hints = 0;

export function field(label, control, hint) {
  const note = hint && h("small.muted", { id: `hint-${++hints}` }, hint);
  if (note) control.setAttribute("aria-describedby", note.id);
  control.setAttribute("aria-label", label);
  return h("label.field", h("span", label), control, note);
}

export const input = (name, attributes) =>
  h("input", { name, autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...attributes });

export const number = (name, attributes) => input(name, { type: "number", min: 1, ...attributes });
export const area = (name, text, attributes) => h("textarea", { name, rows: 4, ...attributes }, text);

/** `options` maps each value to its label. */
export function select(name, options, attributes) {
  const option = ([value, label]) => h("option", { value }, label);
  return h("select", { name, ...attributes }, Object.entries(options).map(option));
}

export function tick(name, label, hint) {
  return h("label.tick", input(name, { type: "checkbox" }), h("span", label, h("small.muted", hint)));
}

export const submit = (label, attributes) => h("button.button.primary", attributes, label);

/** The parts of `text`, trimmed, and without the blank ones. */
export const items = (text = "", separator = "\n") =>
  text
    .split(separator)
    .map((part) => part.trim())
    .filter(Boolean);

export function multipart(parts) {
  const body = new FormData();
  for (const pair of Object.entries(parts)) body.set(...pair);
  return body;
}

/** A form's values, by name and typed. A field that is blank is absent. */
export function values(element) {
  const read = {
    checkbox: (control) => control.checked,
    number: (control) => control.valueAsNumber,
    file: (control) => control.files[0],
  };
  const given = [...element.elements].filter((control) => control.name && control.value.trim());
  return Object.fromEntries(given.map((each) => [each.name, read[each.type]?.(each) ?? each.value.trim()]));
}

/** Runs `action(values, submitter)`, one at a time. Its error goes above the last child: the buttons. */
export function form(action, ...children) {
  const element = h("form.stack", { onsubmit }, children);
  async function onsubmit(event) {
    event.preventDefault();
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    element.querySelector(":scope > [role=alert]")?.remove();
    try {
      await action(values(element), event.submitter);
    } catch (error) {
      const alert = notice(error.message, "bad");
      element.lastChild.before(alert);
      alert.scrollIntoView({ block: "nearest" });
    } finally {
      element.ariaBusy = null;
    }
  }
  return element;
}
