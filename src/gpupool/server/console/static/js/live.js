// A part of a page that keeps itself up to date while it can be seen.

import { h, patch } from "./dom.js";
import { notice } from "./widgets.js";

/**
 * Shows `render(await load())` until `signal` aborts. If loading fails, the last view stays.
 * The element has `refresh()`, to load at once, and `redraw()`, to render what it has again.
 */
export function live(signal, load, render, seconds = 2) {
  const element = h("div.stack", { "aria-busy": "true" });
  let data, problem, timer;
  let latest = 0;

  function redraw() {
    patch(element, problem && notice(problem, "bad"), data !== undefined && render(data));
  }

  async function refresh() {
    clearTimeout(timer);
    const turn = ++latest;
    const [loaded] = await Promise.allSettled([load()]);
    if (turn !== latest || signal.aborted) return;
    timer = setTimeout(() => document.hidden || signal.aborted || refresh(), seconds * 1000);
    data = loaded.value ?? data;
    problem = loaded.reason?.message;
    element.removeAttribute("aria-busy");
    redraw();
  }

  document.addEventListener("visibilitychange", () => document.hidden || refresh(), { signal });
  refresh();
  return Object.assign(element, { refresh, redraw });
}
