// The bench that turns texts into vectors, and shows how near each is to the first.

import { h } from "../dom.js";
import { plural, sum } from "../format.js";
import { area, field, items, tick } from "../forms.js";
import { copyable } from "../widgets.js";
import { bench } from "./bench.js";
import { scores } from "./scores.js";

const EXAMPLE =
  "A cat sits on the mat.\nA kitten rests on a rug.\nThe dog wants a walk.\nInterest rates rose.";

const dot = (a, b) => sum([...a.keys()], (at) => a[at] * b[at]);
const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b)) || 0;

export const embeddingBench = (model) =>
  bench({
    fields: [
      field("Texts", area("texts", EXAMPLE, { rows: 7, required: true }), "One on each line."),
      tick("truncate", "Truncate", "Cut a text that is too long for the model."),
    ],
    verb: "Embed",
    hint: "Embed the texts to see how near each is to the first.",
    ask: ({ texts, truncate }) => ["v1/embeddings", { model: model(), input: items(texts), truncate }],
    show({ data }, { texts }) {
      const vectors = data.map((each) => each.embedding);
      const summary = h("summary", `The first vector, of ${plural(vectors[0].length, "dimension")}`);
      return [
        scores(
          "Cosine similarity to the first",
          items(texts).map((text, at) => [text, cosine(vectors[0], vectors[at])]),
        ),
        h("details", summary, copyable(`[${vectors[0].join(", ")}]`, "the vector")),
      ];
    },
  });
