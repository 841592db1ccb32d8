// The bench that orders documents by how well they answer a query.

import { area, field, input, items, tick } from "../forms.js";
import { bench } from "./bench.js";
import { scores } from "./scores.js";

const QUERY = "How do I keep a graphics card cool?";
const EXAMPLE = [
  "Sourdough needs a warm place to rise.",
  "To keep a graphics card cool, clean its fans and give the case more airflow.",
  "A graphics card draws the most power under load.",
].join("\n");

export const rerankBench = (model) =>
  bench({
    fields: [
      field("Query", input("query", { value: QUERY, required: true })),
      field("Documents", area("documents", EXAMPLE, { rows: 6, required: true }), "One on each line."),
      tick("truncate", "Truncate", "Cut a document that is too long for the model."),
    ],
    verb: "Rank",
    hint: "Rank the documents to see the best answer first.",
    ask: ({ documents, ...rest }) => ["v1/rerank", { ...rest, model: model(), documents: items(documents) }],
    show: ({ results }) =>
      scores(
        "Relevance",
        results.map((each) => [each.document.text, each.relevance_score]),
      ),
  });
