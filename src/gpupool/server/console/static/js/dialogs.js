// Modal dialogs. The browser keeps the focus inside one, closes it on Escape, and gives the focus back.

import { h } from "./dom.js";
import { form } from "./forms.js";
import { button, words } from "./widgets.js";

/** `build({ show, close, signal })` gives the content, and `show` replaces it. Resolves on closing. */
export function dialog(title, build) {
  const lifetime = new AbortController();
  const body = h("div.stack");
  const close = () => element.close();
  const head = h("header", h("h2", title), button("Close", close, { symbol: "close", compact: true }));
  const element = h("dialog", { "aria-label": title }, head, body);

  function show(...content) {
    body.replaceChildren(h("div.stack", content));
    (body.querySelector("[autofocus]") ?? body.querySelector("input, select, button"))?.focus();
  }

  document.body.append(element);
  element.showModal();
  show(build({ show, close, signal: lifetime.signal }));
  addEventListener("hashchange", close, { signal: lifetime.signal });
  return new Promise((resolve) => {
    element.onclose = () => {
      lifetime.abort();
      element.remove();
      resolve();
    };
  });
}

export const footer = (...buttons) => h("div.row.end", buttons);

/** Asks before `action`, which cannot be undone. */
export function confirm(title, consequence, verb, action) {
  return dialog(title, ({ close }) =>
    form(
      () => action().then(close),
      h("p", words(consequence)),
      footer(button("Keep it", close), h("button.button.danger", verb)),
    ),
  );
}
