// The dialog that adds a model, and shows first, if asked, where it would go.

import { post } from "../api.js";
import { dialog, footer } from "../dialogs.js";
import { h } from "../dom.js";
import { bytes, count, dotted, duration, plural, sentence, short } from "../format.js";
import { field, form, input, number, select, submit, tick } from "../forms.js";
import { hasContext, KINDS, LABELS, nameOf } from "../kinds.js";
import { layerMap } from "../layers.js";
import { button, facts, machine, notice, toast, words } from "../widgets.js";

const WEIGHTS = { "": "As published", int8: "int8: half the memory", int4: "int4: about a quarter" };

export function passedOver(workers) {
  const line = ({ worker, reason }) =>
    h("li", machine(worker), " ", h("span.muted", words(sentence(reason))));
  const summary = h("summary", `${plural(workers.length, "machine")} passed over`);
  return workers.length > 0 && h("details", { key: "passed" }, summary, h("ul.plain", workers.map(line)));
}

/** `model` fills in the id. */
export function addModel(model) {
  return dialog("Add a model", ({ close }) => {
    const outcome = h("div.stack", { "aria-live": "polite" });
    const check = h("button.button", "Check the fit");
    const id = input("model", { required: true, value: model, list: "examples", placeholder: "owner/name" });

    async function send(asked, submitter) {
      const adding = submitter !== check;
      outcome.replaceChildren();
      const plan = await post(adding ? "api/v1/models" : "api/v1/models/plan", asked);
      if (adding && plan.fits) {
        close();
        return toast(`Added ${nameOf(plan)}. Its machines are fetching ${bytes(plan.download_bytes)}.`);
      }
      outcome.replaceChildren(forecast(plan, adding, adopt));
      outcome.scrollIntoView({ block: "nearest" });
    }

    function adopt({ quantization, context }) {
      if (quantization) element.elements.quantization.value = quantization;
      if (context) element.elements.context.value = context;
      element.requestSubmit(check);
    }

    const element = form(
      send,
      field("Model", id, "A Hugging Face id, or a folder on the server."),
      h(
        "datalist",
        { id: "examples" },
        Object.values(KINDS).map((each) => h("option", { value: each.example }, each.label)),
      ),
      h(
        "div.fields",
        field("Alias", input("alias", { placeholder: "A shorter name", maxlength: 128 })),
        field("Weights", select("quantization", WEIGHTS)),
      ),
      tick(
        "keep_loaded",
        "Keep it loaded",
        "Otherwise it loads at its first request, and may make room for others.",
      ),
      h(
        "details",
        h("summary", "More options"),
        h(
          "div.fields",
          field("Context", number("context", { placeholder: "Up to 32,768 tokens" })),
          field("Type", select("type", { "": "As its files show", ...LABELS })),
          field("Revision", input("revision", { placeholder: "A branch, tag or commit" })),
          field("Draft model", input("draft", { placeholder: "Smaller, same tokenizer" })),
        ),
      ),
      outcome,
      footer(submit("Add"), check),
    );
    return element;
  });
}

function forecast(plan, added, adopt) {
  const wait =
    plan.prompt_seconds && `${duration(plan.prompt_seconds)} for ${count(plan.prompt_tokens)} tokens`;
  const lead = added ? "Added, and it will be placed once there is room." : "It does not fit now.";
  const offer = (each) =>
    button(`Try ${dotted(each.quantization, each.context && `${count(each.context)} tokens`)}`, () =>
      adopt(each),
    );
  return h(
    "div.stack.forecast",
    plan.fits ? notice("It fits.", "good") : notice(`${lead} ${plan.problem ?? ""}`, "warn"),
    facts({
      Download: bytes(plan.download_bytes),
      Memory: bytes(plan.memory_bytes),
      Context: hasContext(plan.type) && `${count(plan.context)} tokens`,
      Speed: plan.tokens_per_second && `about ${short(plan.tokens_per_second)} tokens/s`,
      "A long prompt": wait,
    }),
    layerMap(plan),
    plan.alternatives.length > 0 && h("div.row", plan.alternatives.map(offer)),
    passedOver(plan.passed_over),
  );
}
