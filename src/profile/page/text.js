// Elements, and numbers as text. Text from the trace reaches the page only as text nodes and as drawing on a canvas.
"use strict";

const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function scaled(value, step, units, digits = 3) {
  let unit = 0;
  while (Math.abs(value) >= step && unit < units.length - 1) {
    value /= step;
    unit++;
  }
  const precision = Math.abs(value) >= 1000 ? Math.max(digits, 4) : digits;
  return `${Number(value.toPrecision(precision))} ${units[unit]}`;
}

const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
const nanoseconds = (seconds) => Math.round(seconds * 1e9);

const formatTime = (ns, digits) => (ns ? scaled(ns, 1000, ["ns", "µs", "ms", "s"], digits) : "0");
const formatSeconds = (seconds) => formatTime(seconds * 1e9);
const formatSize = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const formatCount = (count) => count.toLocaleString("en");
const formatRate = (rate) => rate.toFixed(rate < 100 ? 2 : 0);
const formatShare = (share) => `${(100 * share).toFixed(1)}%`;
const plural = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

/** A time since the trace began, with enough digits to tell it from one that is `resolution` away. */
function formatMoment(ns, resolution) {
  const digits = Math.ceil(Math.log10(Math.max(ns, 1) / Math.max(resolution, 1))) + 1;
  return formatTime(ns, clamp(digits, 3, 15));
}

/** A heading and a list of facts, each a name and a value. Those without a value are left out. */
function factElements({ heading, facts }) {
  const entry = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  const known = facts.filter(([, value]) => value);
  return [element("b", {}, heading), element("dl", {}, ...known.map(entry))];
}
