// The bench that writes down a recording.

import { h } from "../dom.js";
import { capital, dotted, duration } from "../format.js";
import { field, input, multipart, tick } from "../forms.js";
import { copyable, muted } from "../widgets.js";
import { bench } from "./bench.js";

const clock = (seconds) => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;

export const speechBench = (model) =>
  bench({
    fields: [
      field("Recording", input("file", { type: "file", required: true }), "Sound or video, in any format."),
      field("Language", input("language", { placeholder: "As heard" })),
      tick("translate", "Translate into English"),
    ],
    verb: "Transcribe",
    hint: "Choose a recording, and its words appear here.",
    ask: ({ translate, ...given }) => [
      `v1/audio/${translate ? "translations" : "transcriptions"}`,
      multipart({ ...given, model: model(), response_format: "verbose_json" }),
    ],
    show({ text, language, duration: seconds, segments }) {
      if (!text.trim()) return h("p.muted", "Nobody speaks in this recording.");
      const line = (segment) => h("li", muted(`${clock(segment.start)} `), segment.text);
      return [
        h("p.muted", dotted(language && capital(language), `${duration(seconds)} of sound`)),
        copyable(text.trim(), "the text"),
        h("details", h("summary", "With times"), h("ul.plain", segments.map(line))),
      ];
    },
  });
