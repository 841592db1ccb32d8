// The frame around every page: navigation by the address's fragment, the theme, and signing out.

import { signOut } from "./api.js";
import { h } from "./dom.js";
import { icon } from "./icons.js";
import { invitesPage } from "./pages/invites.js";
import { jobsPage } from "./pages/jobs.js";
import { keysPage } from "./pages/keys.js";
import { logPage } from "./pages/log.js";
import { modelsPage } from "./pages/models.js";
import { playgroundPage } from "./pages/playground.js";
import { poolPage } from "./pages/pool.js";
import { usagePage } from "./pages/usage.js";
import { button } from "./widgets.js";

// A page is a function of a signal, which aborts when the user leaves, and of the rest of its address.
const PAGES = new Map([
  ["pool", ["Pool", poolPage]],
  ["models", ["Models", modelsPage]],
  ["playground", ["Playground", playgroundPage]],
  ["jobs", ["Jobs", jobsPage]],
  ["keys", ["Keys", keysPage]],
  ["invites", ["Invites", invitesPage]],
  ["usage", ["Usage", usagePage]],
  ["log", ["Log", logPage]],
]);

/** Choosing the system's own theme goes back to following the system. */
function switchTheme() {
  const { dataset } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const wanted = (dataset.theme || system) === "dark" ? "light" : "dark";
  dataset.theme = wanted === system ? "" : wanted;
  localStorage.setItem("gpupool.theme", dataset.theme);
}

export function startShell(app) {
  const main = h("main.stack");
  const links = [...PAGES].map(([name, [label]]) => h("a", { href: `#/${name}` }, icon(name), label));
  const toHeading = () => main.querySelector("h1").focus({ preventScroll: true });
  let visit;

  function go() {
    const [, asked, ...rest] = location.hash.split("/");
    const name = PAGES.has(asked) ? asked : "pool";
    const [label, page] = PAGES.get(name);
    visit?.abort();
    visit = new AbortController();
    main.replaceChildren(...page(visit.signal, ...rest));
    for (const link of links) link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
    document.title = `${label} · gpupool`;
  }

  app.replaceChildren(
    button("Skip to the page", toHeading, { look: "skip" }),
    h(
      "header.side",
      h("a.brand", { href: "#/pool" }, h("img", { src: "static/icon.svg", alt: "" }), "gpupool"),
      h("nav.pages", { "aria-label": "Pages" }, links),
      h(
        "div.tools",
        button("Switch theme", switchTheme, { symbol: "theme", compact: true }),
        button("Sign out", signOut, { symbol: "leave", compact: true }),
      ),
    ),
    main,
  );
  addEventListener("hashchange", () => {
    const onTab = document.activeElement.closest(".tabs");
    go();
    scrollTo(0, 0);
    if (onTab) main.querySelector(".tabs [aria-current]")?.focus();
    else toHeading();
  });
  go();
}
