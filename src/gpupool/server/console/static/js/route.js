// The machines that an answer passes, in layer order.

import { h } from "./dom.js";
import { icon } from "./icons.js";
import { machine } from "./widgets.js";

export const parseRoute = (text) => (text ? text.split(",").map(decodeURIComponent) : []);
export const routeOf = (reply) => parseRoute(reply.headers.get("X-Gpupool-Route"));
export const route = (names) =>
  h(
    "span.route",
    names.map((name, at) => [at > 0 && icon("arrow"), machine(name)]),
  );
