// The bench for chat, with or without pictures.

import { request } from "../api.js";
import { h, patch } from "../dom.js";
import { area, field, number, values } from "../forms.js";
import { routeOf } from "../route.js";
import { button, toast } from "../widgets.js";
import { Answer } from "./answer.js";
import { readPicture } from "./picture.js";
import { chunks } from "./stream.js";

const IDEAS = ["Why is the sky blue?", "Write a haiku about rain.", "Explain a hash table to a child."];
const MOVES = { "X-Gpupool-Moves": "true" };
const NEAR_END = 80; // pixels from the end within which the log follows a growing answer

export function chatBench(model, sees) {
  let history = [];
  let picture = null; // for the next message
  let running = null;

  const log = h("div.log", { role: "log", "aria-label": "Conversation", tabindex: 0 });
  const attached = h("div.attached");
  const sender = h("div");
  const box = area("message", "", {
    rows: 1,
    placeholder: "Ask anything",
    "aria-label": "Message",
    onkeydown,
    onpaste,
  });
  const files = h("input", {
    type: "file",
    accept: "image/*",
    hidden: true,
    onchange: () => attach(files.files[0]),
  });
  const settings = h(
    "form.fields",
    { onsubmit: (event) => event.preventDefault() },
    field("System prompt", area("system", "", { rows: 1, placeholder: "None" })),
    field("Temperature", number("temperature", { min: 0, max: 2, step: "any", placeholder: "The model's" })),
    field("Most tokens", number("max_tokens", { placeholder: "No limit" })),
  );

  function onkeydown(event) {
    // An input method confirms a word with Enter. Safari shows that only by the key's code.
    if (event.isComposing || event.keyCode === 229) return;
    if (event.key === "Escape") running?.abort();
    if (event.key !== "Enter" || event.shiftKey) return;
    event.preventDefault();
    send(box.value);
  }

  function onpaste({ clipboardData }) {
    if (sees && clipboardData.files.length) attach(clipboardData.files[0]);
  }

  async function attach(file) {
    setPicture(await readPicture(file).catch((error) => toast(error.message, "bad")));
    files.value = "";
  }

  function setPicture(chosen) {
    picture = chosen;
    const drop = button("Remove the picture", () => setPicture(null), { symbol: "close", compact: true });
    patch(attached, picture && [picture.view("The attached picture"), drop]);
    box.focus();
  }

  function setRunning(controller) {
    running = controller;
    log.ariaBusy = String(Boolean(running));
    const [label, symbol, action] = running
      ? ["Stop", "stop", () => running.abort()]
      : ["Send", "send", () => send(box.value)];
    patch(sender, button(label, action, { symbol, compact: true, class: "compact primary" }));
  }

  function restart() {
    running?.abort();
    history = [];
    const ideas = sees
      ? [button("Choose a picture", () => files.click(), { symbol: "picture" })]
      : IDEAS.map((idea) => button(idea, () => send(idea)));
    const about = "Each answer shows its machines. If one leaves halfway, you see where another took over.";
    log.replaceChildren(
      h(
        "div.opening",
        h("h2", sees ? "Ask about a picture" : "Ask the pool"),
        h("p.muted", about),
        h("div.row", ideas),
      ),
    );
  }

  function grow(change) {
    const follows = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END;
    change();
    if (follows) log.scrollTop = log.scrollHeight;
  }

  async function send(text) {
    if (running || !(text.trim() || picture)) return;
    const sent = picture;
    const parts = sent && [
      { type: "image_url", image_url: { url: sent.url } },
      { type: "text", text },
    ];
    const [question, answer, chat] = [{ role: "user", content: parts ?? text }, new Answer(), history];
    const bubble = h("article.answer", answer.view());
    log.querySelector(".opening")?.remove();
    log.append(h("article.question", sent?.view("Your picture"), text), bubble);
    log.scrollTop = log.scrollHeight;
    box.value = "";
    setPicture(null);
    setRunning(new AbortController());

    let frame = null;
    const draw = () => ((frame = null), grow(() => patch(bubble, answer.view())));
    await ask(answer, [...chat, question], running.signal, () => (frame ??= requestAnimationFrame(draw)));
    draw();
    if (answer.text) chat.push(question, { role: "assistant", content: answer.text });
    else if (answer.problem && !box.value && !picture) {
      box.value = text; // to be sent again
      setPicture(sent);
    }
    setRunning(null);
  }

  async function ask(answer, turns, signal, changed) {
    const { system, ...sampling } = values(settings);
    const messages = system ? [{ role: "system", content: system }, ...turns] : turns;
    const body = {
      model: model(),
      messages,
      ...sampling,
      stream: true,
      stream_options: { include_usage: true },
    };
    try {
      const reply = await request("v1/chat/completions", { method: "POST", headers: MOVES, body, signal });
      answer.route = routeOf(reply);
      for await (const chunk of chunks(reply)) {
        answer.take(chunk);
        changed();
      }
    } catch (error) {
      answer.ending = signal.aborted ? "stopped" : "failed";
      answer.problem = signal.aborted ? null : error.message;
    }
  }

  new ResizeObserver(() => (log.scrollTop = log.scrollHeight)).observe(log); // also on coming back
  restart();
  setRunning(null);
  const attachButton =
    sees && button("Attach a picture", () => files.click(), { symbol: "picture", compact: true });
  return h(
    "div.card.chat",
    log,
    attached,
    h("div.composer", attachButton, box, sees && files, sender),
    h(
      "div.extras",
      h("details", h("summary", "Settings"), settings),
      button("New chat", restart, { look: "quiet" }),
    ),
  );
}
