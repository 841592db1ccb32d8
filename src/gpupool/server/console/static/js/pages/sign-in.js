// The sign-in page.

import { signIn } from "../api.js";
import { h } from "../dom.js";
import { field, form, input, submit } from "../forms.js";
import { notice, words } from "../widgets.js";

const HINT = "`gpupool up` and `gpupool server` print it as they start.";

export function signInPage(problem, then) {
  const key = input("key", { type: "password", autocomplete: "current-password", required: true });
  document.title = "Sign in · gpupool";
  return h(
    "main.door",
    h("img", { src: "static/icon.svg", alt: "" }),
    h("h1", "Sign in to gpupool"),
    h("p.muted", "Your machines, as one endpoint."),
    h(
      "div.card",
      form(
        (given) => signIn(given.key ?? " ").then(then),
        field("Admin key", key, words(HINT)),
        problem && notice(problem, "bad"),
        submit("Sign in"),
      ),
    ),
  );
}
