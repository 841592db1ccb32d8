// Starts the console: spends a sign-in link if the address has one, and shows the sign-in page or the shell.

import { signedIn, signIn } from "./api.js";
import { signInPage } from "./pages/sign-in.js";
import { startShell } from "./shell.js";

const app = document.getElementById("app");
const linkInAddress = () => location.hash.match(/^#link=(.+)/)?.[1];

async function start() {
  const link = linkInAddress();
  let problem = null;
  if (link) {
    history.replaceState(null, "", "#/pool");
    await signIn(link).catch((error) => (problem = error.message));
  }
  if (signedIn()) return startShell(app);
  app.replaceChildren(signInPage(problem, () => startShell(app)));
  app.querySelector("input").focus();
}

// A link that is pasted into an open tab changes only the fragment.
addEventListener("hashchange", (event) => {
  if (!linkInAddress()) return;
  event.stopImmediatePropagation();
  location.reload();
});
start();
