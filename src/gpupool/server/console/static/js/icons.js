// The console's icons: strokes on a square of 24.

import { h } from "./dom.js";

const circle = (x, y, r) => `M${x - r} ${y}a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;
const box = (x, y, w, t) =>
  `M${x + 2} ${y}h${w - 4}q2 0 2 2v${t - 4}q0 2-2 2h${4 - w}q-2 0-2-2v${4 - t}q0-2 2-2z`;

const PATHS = {
  pool: `${box(3, 4, 18, 7)}${box(3, 13, 18, 7)}M7 7.5h.01M7 16.5h.01`,
  models: "M12 3l9 5-9 5-9-5zM3 12.5l9 5 9-5M3 16.5l9 5 9-5",
  playground: "M6 4h12q3 0 3 3v7q0 3-3 3h-6l-5 4v-4h-1q-3 0-3-3v-7q0-3 3-3zM8 9h8M8 12.5h5",
  jobs: "M3 6l2 2 3-4M3 15l2 2 3-4M12 6.5h9M12 15.5h9M12 20h5",
  keys: `${circle(8, 15.5, 4.5)}M11.2 12.3L20 3.5M16.5 7l3 3`,
  invites: `${circle(9, 8, 4)}M2 21q0-6 7-6t7 6M19 7v6M16 10h6`,
  usage: "M5 20v-7M12 20V4M19 20V9",
  log: `${circle(12, 12, 9)}M12 7v5l3.5 2`,
  theme: `${circle(12, 12, 9)}M12 3v18M12 8l5-2.5M12 13l8-4M12 18l8.5-4.5`,
  leave: "M10 4H6q-2 0-2 2v12q0 2 2 2h4M16 8l4 4-4 4M20 12H9",
  plus: "M12 5v14M5 12h14",
  close: "M6 6l12 12M18 6L6 18",
  check: "M5 12.5l4.5 4.5L19 7",
  copy: `${box(8, 8, 13, 13)}M16 4.5Q15.5 3 14 3H5Q3 3 3 5v9q0 1.5 1.5 2`,
  download: "M12 4v11M7 11l5 5 5-5M5 20h14",
  send: "M12 19V5M6 11l6-6 6 6",
  stop: box(7, 7, 10, 10),
  picture: `${box(3, 4, 18, 16)}${circle(8.5, 9.5, 1.5)}M4 18l6-5 3 2.5 4-4.5 4 4`,
  arrow: "M5 12h14M14 7l5 5-5 5",
  moved: "M4 8h15M15 4l4 4-4 4M20 16H5M9 12l-4 4 4 4",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
};

export const icon = (name) =>
  h("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": "true" }, h("path", { d: PATHS[name] }));
