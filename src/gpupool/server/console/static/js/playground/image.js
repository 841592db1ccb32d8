// The bench that draws pictures.

import { h } from "../dom.js";
import { area, field, input, number } from "../forms.js";
import { icon } from "../icons.js";
import { muted } from "../widgets.js";
import { bench } from "./bench.js";

const OWN = { placeholder: "The model's" };

export const imageBench = (model) =>
  bench({
    fields: [
      field("Prompt", area("prompt", "A lighthouse at dawn, in watercolour", { required: true })),
      field("Leave out", input("negative_prompt", { placeholder: "Nothing" })),
      h(
        "div.fields",
        field("Size", input("size", { placeholder: "Such as 1024x768" })),
        field("Steps", number("steps", OWN)),
        field("Seed", number("seed", { min: 0, placeholder: "Random" })),
      ),
    ],
    verb: "Draw",
    hint: "Describe a picture, and it appears here.",
    ask: (given) => ["v1/images/generations", { ...given, model: model() }],
    show({ data: [{ b64_json: png, seed }] }, { prompt }) {
      const href = `data:image/png;base64,${png}`;
      const save = h("a.button", { href, download: `gpupool-${seed}.png` }, icon("download"), "Save");
      return [h("img.drawn", { src: href, alt: prompt }), h("div.spread", muted(`Seed ${seed}`), save)];
    },
  });
