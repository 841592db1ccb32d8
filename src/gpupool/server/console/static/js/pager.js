// Steps through a list that the server gives a page at a time, newest first.

import { h } from "./dom.js";
import { button } from "./widgets.js";

export class Pager {
  #trail = [];

  /** Where the present page begins: undefined for the newest. */
  get before() {
    return this.#trail.at(-1);
  }

  reset() {
    this.#trail = [];
  }

  /** `next` is where the following page begins, if there is one. */
  buttons(next, refresh) {
    if (!next && !this.#trail.length) return null;
    const newer = () => (this.#trail.pop(), refresh());
    const older = () => (next === this.before || this.#trail.push(next), refresh());
    return h(
      "div.row.end",
      button("Newer", newer, { disabled: !this.#trail.length }),
      button("Older", older, { disabled: !next }),
    );
  }
}
