// Numbers, sizes and times in words.

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const rough = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const relative = new Intl.RelativeTimeFormat("en");
const UNITS = Object.entries({ year: 31_536_000, day: 86_400, hour: 3600, minute: 60 });

export const count = (value) => whole.format(value);
export const short = (value) => rough.format(value < 10 ? Number(value.toPrecision(2)) : value);
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
export const capital = (text) => text[0].toUpperCase() + text.slice(1);
export const sentence = (text) => capital(text) + (/[.!?]$/.test(text) ? "" : ".");

/** The parts that are given, with dots between. */
export const dotted = (...parts) => parts.filter(Boolean).join(" · ");

/** In the commands' units: a GB is 2^30 bytes. */
export function bytes(value) {
  const [unit, power] = Object.entries({ TB: 40, GB: 30, MB: 20 }).find(([, p]) => value >= 2 ** p) ?? [
    "kB",
    10,
  ];
  const amount = value / 2 ** power;
  return `${amount < 100 ? Number(amount.toFixed(1)) : count(amount)} ${unit}`;
}

export function duration(seconds) {
  if (seconds < 1) return `${count(seconds * 1000)} ms`;
  if (seconds < 90) return `${short(seconds)} s`;
  if (seconds < 600) return `${short(seconds / 60)} min`;
  return seconds < 5400 ? `${count(seconds / 60)} min` : `${short(seconds / 3600)} h`;
}

/** `moment` is RFC 3339, or Unix seconds. */
export const date = (moment) => new Date(typeof moment === "number" ? moment * 1000 : moment);

export function fromNow(moment) {
  const seconds = (date(moment) - Date.now()) / 1000;
  const [unit, length] = UNITS.find(([, each]) => Math.abs(seconds) >= each) ?? [];
  return unit ? relative.format(Math.round(seconds / length), unit) : "just now";
}
