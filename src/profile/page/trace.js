// The trace as lanes of slices. A slice is `{ lane, index }`, and times are nanoseconds since the trace began.

/** In the order of `Details::texts`. */
const FIELDS = [
  "name", "kernel", "shapes", "output", "dtype", "clock", "line", "span", "fields", "job", "priority", "module",
  "source", "members", "error",
];
const WORK = new Set(["operation", "upload", "send", "receive", "read"]);

const { summary, comparison, lanes, details, texts } = JSON.parse(byId("data").textContent);

for (const detail of details) {
  FIELDS.forEach((field, index) => (detail[field] = texts[detail.texts[index]]));
  detail.title = detail.backward ? `${detail.name} backward` : detail.name;
}
for (const lane of lanes) {
  for (let index = 1; index < lane.starts.length; index++) lane.starts[index] += lane.starts[index - 1];
  lane.queueTimes = lane.queue.map(([time]) => time);
  lane.queueDepths = lane.queue.map(([, depth]) => depth);
}

const startOf = ({ lane, index }) => lane.starts[index];
const durationOf = ({ lane, index }) => lane.durations[index];
const endOf = (slice) => startOf(slice) + durationOf(slice);
const detailOf = ({ lane, index }) => details[lane.details[index]];
const extentOf = (slice) => ({ from: startOf(slice), to: endOf(slice) });
const isWork = (detail) => WORK.has(detail.kind);

/** Whether a slice is in the span with this path, or in one inside it. */
const isInSpan = (detail, path) => detail.span === path || detail.span.startsWith(`${path} > `);

/** The first number from `low` up to `high` for which `isBefore` is false. */
function partitionPoint(low, high, isBefore) {
  while (low < high) {
    const middle = (low + high) >> 1;
    if (isBefore(middle)) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** The index of the first slice that ends at or after a time. */
function firstEnding(lane, time) {
  return partitionPoint(0, lane.starts.length, (index) => lane.starts[index] + lane.durations[index] < time);
}

/** The value of a plot at a time. */
function valueAt(times, values, time) {
  const next = partitionPoint(0, times.length, (index) => times[index] <= time);
  return values[next - 1] ?? 0;
}

const distanceTo = (slice, time) => Math.max(startOf(slice) - time, time - endOf(slice), 0);

/** The first item with the highest score, or `undefined` if there are no items. */
function best(items, score) {
  return items.reduce((leader, item) => (score(item) > score(leader) ? item : leader), items[0]);
}

function nearestSlice(lane, time) {
  const next = firstEnding(lane, time);
  const indices = [next, next - 1].filter((index) => index >= 0 && index < lane.starts.length);
  return best(indices.map((index) => ({ lane, index })), (slice) => -distanceTo(slice, time));
}

function wholeExtent() {
  let from = Infinity;
  let to = 1;
  for (const lane of lanes) {
    from = Math.min(from, lane.starts[0], lane.queueTimes[0] ?? Infinity);
    to = Math.max(to, endOf({ lane, index: lane.starts.length - 1 }));
  }
  return { from: Math.min(from, to - 1), to };
}

function deviceFacts(slice) {
  const { lane, index } = slice;
  if (lane.kind !== "device") return [];
  return [
    ["queue wait", lane.waits[index] && formatTime(lane.waits[index])],
    ["left in the queue", formatCount(valueAt(lane.queueTimes, lane.queueDepths, startOf(slice)))],
    ["live memory", formatSize(lane.memory[index])],
  ];
}

function describeSlice(slice) {
  const detail = detailOf(slice);
  const duration = durationOf(slice);
  const speed = (amount, unit) => amount && duration && `${formatRate(amount / duration)} ${unit}`;
  const facts = [
    ["lane", slice.lane.row ? `${slice.lane.name}, row ${slice.lane.row + 1}` : slice.lane.name],
    ["what", detail.kernel || detail.kind],
    ["began", formatMoment(startOf(slice), duration / 10)],
    ["took", formatTime(duration) + (detail.clock && `, by the ${detail.clock} clock`)],
    ...deviceFacts(slice),
    ["inputs", detail.shapes !== "[]" && detail.shapes],
    ["result", detail.dtype && `${detail.dtype} ${detail.output}`],
    ["arithmetic", speed(detail.flops, "GFLOP/s")],
    ["data", detail.bytes && formatSize(detail.bytes)],
    ["traffic", speed(detail.bytes, "GB/s")],
    ...["line", "span", "fields", "job", "priority", "module"].map((field) => [field, detail[field]]),
    ["from", detail.source],
    ["parts", detail.members],
    ["error", detail.error],
  ];
  return { heading: detail.title, facts };
}

function describePeriod(period) {
  const optional = (seconds) => seconds && formatSeconds(seconds);
  const moment = (seconds) => formatMoment(nanoseconds(seconds), nanoseconds(period.seconds) / 10);
  const facts = [
    ["began", moment(period.start_seconds)],
    ["duration", formatSeconds(period.seconds)],
    ["its work ended", moment(period.end_seconds)],
    ["device time", formatSeconds(period.device_seconds)],
    ["queued", optional(period.queued_seconds)],
    ["blocked", optional(period.blocked_seconds)],
    ["priority", period.priority],
    ["error", period.error],
  ];
  return { heading: period.name, facts };
}
