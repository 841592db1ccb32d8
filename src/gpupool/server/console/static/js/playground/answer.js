// An answer in a chat: its text, its route, where it moved to another machine, and its speed.

import { h } from "../dom.js";
import { dotted, duration, plural, short } from "../format.js";
import { icon } from "../icons.js";
import { route } from "../route.js";
import { muted, notice } from "../widgets.js";

const MOVE = "\0"; // stands in the text where the answer moved, so that a move can fall inside a code block

export class Answer {
  text = "";
  route = [];
  problem = null;
  ending = null; // how it ended, once it has
  #marked = "";
  #reasoning = "";
  #moves = [];
  #tokens = 0;
  #asked = performance.now();
  #first = null;
  #last = null;

  take({ moved, choices, usage }) {
    if (moved) {
      this.#moves.push({ from: this.route, to: moved });
      this.#marked += MOVE;
      this.route = moved;
    }
    const { delta, finish_reason: finish } = choices?.[0] ?? {};
    if (delta?.content || delta?.reasoning) {
      this.#last = performance.now();
      this.#first ??= this.#last;
      this.text += delta.content ?? "";
      this.#marked += delta.content?.replaceAll(MOVE, "") ?? "";
      this.#reasoning += delta.reasoning ?? "";
    }
    this.ending = finish ?? this.ending;
    this.#tokens = usage?.completion_tokens ?? this.#tokens;
  }

  view() {
    const moves = this.#moves.map(({ from, to }) =>
      h("span.move", icon("moved"), "Moved from", route(from), "to", route(to)),
    );
    const marked = (text) => text.split(MOVE).map((part, at) => [at > 0 && moves.shift(), part]);
    const waiting = !this.ending && !this.#first;
    return [
      this.#reasoning && h("details", h("summary", "Reasoning"), h("div.prose.muted", this.#reasoning)),
      waiting &&
        h("p.waiting", this.route.length ? "Reading the prompt" : "Waiting for a machine to load the model"),
      h("div.prose", prose(this.#marked.trimStart(), marked)),
      this.problem && notice(this.problem, "bad"),
      h("footer", route(this.route), muted(this.#figures())),
    ];
  }

  #figures() {
    const seconds = (this.#last - this.#first) / 1000;
    return dotted(
      this.#first && `first token in ${duration((this.#first - this.#asked) / 1000)}`,
      this.#tokens && plural(this.#tokens, "token"),
      this.#tokens > 1 && seconds > 0.05 && `${short((this.#tokens - 1) / seconds)} tokens/s`,
      { length: "reached the token limit", stopped: "stopped" }[this.ending],
    );
  }
}

/** Sets code and bold words apart, and nothing else: a model's links, pictures and HTML stay text. */
function prose(text, marked) {
  const span = (part, at) => {
    if (at % 2 === 0) return marked(part);
    return part[0] === "`" ? h("code", marked(part.slice(1, -1))) : h("strong", marked(part.slice(2, -2)));
  };
  const block = (part, at) =>
    at % 2 ? h("pre", marked(part)) : part.split(/(`[^`\n]+`|(?<!\w)\*\*[^*\n]+\*\*)/).map(span);
  return text.split(/\n?^```[\w+#-]*$\n?/m).map(block);
}
