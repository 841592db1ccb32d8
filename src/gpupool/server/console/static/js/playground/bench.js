// What the benches with one question and one result share: a form, the result beside it, and who made it.

import { post } from "../api.js";
import { h } from "../dom.js";
import { dotted, duration, plural } from "../format.js";
import { form, submit } from "../forms.js";
import { route } from "../route.js";
import { button, muted } from "../widgets.js";

// On a phone the result is below the form, and may be off the screen.
const reveal = (element) => element.scrollIntoView({ block: "nearest" });

/** `ask(values)` gives a path and a body. `show(reply, values)` gives the result's elements. */
export function bench({ fields, verb, hint, ask, show }) {
  const output = h("div.card.stack.output", { "aria-live": "polite" }, h("p.muted.hint", hint));
  let running = null;
  const start = submit(verb);
  const stop = button("Stop", () => running.abort(), { symbol: "stop", hidden: true });

  async function run(given) {
    const [path, body] = ask(given);
    const [before, began] = [[...output.childNodes], performance.now()];
    output.replaceChildren(h("p.waiting.hint", "Working. A model that is not loaded yet takes longer"));
    reveal(output);
    running = new AbortController();
    stop.hidden = false;
    try {
      const result = await post(path, body, running.signal);
      const moves = result.gpupool.recoveries;
      const figures = dotted(
        duration((performance.now() - began) / 1000),
        moves && `moved ${plural(moves, "time")}`,
      );
      const names = result.gpupool.route;
      output.replaceChildren(h("div.stack", show(result, given)), h("footer", route(names), muted(figures)));
      await Promise.allSettled([output.querySelector("img")?.decode()]); // until then it has no height
      reveal(output);
    } catch (error) {
      output.replaceChildren(...before);
      if (!running.signal.aborted) throw error;
    } finally {
      if (document.activeElement === stop) start.focus();
      stop.hidden = true;
    }
  }

  return h("div.bench", h("div.card", form(run, fields, h("div.row", start, stop))), output);
}
