// Fills the page's sections from the summary and the comparison.

const FIRST_FINDINGS = 5;
const FIRST_DEVICES = 8;
const FIRST_CHANGES = 6;

const shareOfTrace = (seconds) => (summary.seconds ? seconds / summary.seconds : 0);

function showOverview() {
  const parts = [`${plural(summary.records, "record")} over ${formatSeconds(summary.seconds)}`];
  if (summary.dropped) parts.push(`${formatCount(summary.dropped)} later ones did not fit in the buffer`);
  if (summary.overwritten) parts.push(`the flight recorder had forgotten ${formatCount(summary.overwritten)} earlier`);
  byId("overview").textContent = parts.join("; ");
  byId("reason").hidden = !summary.reason;
  byId("reason").append(element("b", {}, "Why the flight recorder saved this trace: "), summary.reason);
}

/** Fills a list with its first items, and puts a button for the rest after it. */
function showList(list, items, first, noun) {
  for (const item of items) list.append(item);
  if (items.length <= first) return;
  const button = element("button", { className: "more" });
  const expand = (isExpanded) => {
    for (const item of items.slice(first)) item.hidden = !isExpanded;
    button.textContent = isExpanded ? "Show fewer" : `Show all ${plural(items.length, noun)}`;
    button.onclick = () => expand(!isExpanded);
  };
  expand(false);
  list.after(button);
}

function findingItem(finding) {
  const { message, line, bytes, seconds } = finding;
  const words = message.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));
  const onclick = (event) => {
    if (!endsSelection(event)) reveal(findingMatches(finding), event.currentTarget);
  };
  const button = element(
    "button",
    { onclick },
    element("b", {}, bytes ? formatSize(bytes) : formatSeconds(seconds)),
    element("span", {}, ...words),
    element("span", { className: "quiet" }, bytes ? "of memory" : `${formatShare(shareOfTrace(seconds))} of time`),
    element("span", { className: "where" }, element("code", {}, line), line && " · ", "Show in the timeline"),
  );
  return element("li", {}, button);
}

function showFindings() {
  const none = element("li", { className: "none quiet" }, "Nothing stands out.");
  const items = summary.findings.length ? summary.findings.map(findingItem) : [none];
  showList(byId("findings"), items, FIRST_FINDINGS, "finding");
}

function deviceCard(device) {
  const states = [
    { name: "busy", colour: "busy", seconds: device.busy_seconds },
    { name: "waiting", colour: "waiting", seconds: device.waiting_seconds },
    { name: "starting", colour: "setup", seconds: device.start_seconds },
    { name: "compiling", colour: "setup", seconds: device.compile_seconds },
    { name: "starved", colour: "starved", seconds: device.starved_seconds },
  ].filter((state) => state.seconds > 0);
  const share = (state) => shareOfTrace(state.seconds);
  const swatch = (state) => element("i", { style: `background: var(--${state.colour}); flex: ${100 * share(state)}` });
  const key = (state) => element("span", {}, swatch(state), `${state.name} ${formatShare(share(state))}`);
  const peak = element("span", { className: "quiet" }, `peak memory ${formatSize(device.peak_bytes)}`);
  return element(
    "div",
    { className: "card" },
    element("div", { className: "heading" }, element("b", {}, device.device), peak),
    element("div", { className: "bar" }, ...states.map(swatch)),
    element("div", { className: "key" }, ...states.map(key)),
  );
}

const differenceOf = (change) => change.seconds - change.baseline_seconds;

function verdictOf(change) {
  if (change.within_noise) return "within noise";
  return differenceOf(change) > 0 ? "slower" : "faster";
}

function formatChange(change) {
  const size = Math.abs(differenceOf(change));
  const sign = differenceOf(change) < 0 ? "−" : "+";
  const share = change.baseline_seconds ? `${sign}${Math.round((100 * size) / change.baseline_seconds)}%` : "new";
  return size ? `${sign}${formatSeconds(size)} (${share})` : "0";
}

function showChanges(id, heading, rows, matchesOfName) {
  const columns = [
    textColumn(heading, "name"),
    timeColumn("Baseline", "baseline_seconds"),
    timeColumn("Now", "seconds"),
    { name: "Change", value: differenceOf, text: formatChange, style: "number" },
    numberColumn("Noise", "noise_seconds", (noise) => `±${formatSeconds(noise)}`),
    { name: "Verdict", value: verdictOf, text: verdictOf, style: "verdict" },
  ];
  const classOf = (change) => (change.within_noise ? "noise" : verdictOf(change));
  const matchesOf = (change) => matchesOfName(change.name);
  showTable(id, { rows, columns, matchesOf, classOf, firstRows: FIRST_CHANGES });
}

function showVerdict({ unit, count, baseline_count, duration }) {
  const verdict = verdictOf(duration);
  const subject = unit === "trace" ? "The trace" : `A ${unit}`;
  const headline = duration.within_noise ? "The change is within noise." : `It is ${verdict}.`;
  const means = ` All times are means for one ${unit}, of ${formatCount(count)} now and ` +
    `${formatCount(baseline_count)} in the baseline.`;
  byId("verdict").append(
    element("strong", { className: duration.within_noise ? "" : verdict }, headline),
    ` ${subject} takes ${formatSeconds(duration.seconds)} now and took ${formatSeconds(duration.baseline_seconds)} `,
    `in the baseline: ${formatChange(duration)}, with noise of ±${formatSeconds(duration.noise_seconds)}.`,
    unit === "trace" ? "" : means,
  );
}

function showComparison() {
  byId("no-baseline").hidden = true;
  byId("changes").hidden = false;
  showVerdict(comparison);
  showChanges("changed-operations", "Operation", comparison.operations, operationMatches);
  showChanges("changed-lines", "Line", comparison.lines, lineMatches);
  showChanges("changed-spans", "Span", comparison.spans, spanMatches);
  showChanges("changed-durations", "Span", comparison.span_durations, spanMatches);
}

function showPeriods(id, heading, periods, further) {
  const main = timeColumn("Duration", "seconds");
  const began = numberColumn("Began", "start_seconds", (seconds) => formatTime(nanoseconds(seconds), 4));
  const columns = [textColumn(heading, "name"), began, main, timeColumn("Device time", "device_seconds"), ...further];
  showTable(id, { rows: periods, columns, main, matchesOf: (period) => periodMatches(id, periods, period) });
}

function showStepsAndRequests() {
  showPeriods("steps", "Step", summary.steps, []);
  showPeriods("requests", "Request", summary.jobs, [
    timeColumn("Queued", "queued_seconds"),
    timeColumn("Blocked", "blocked_seconds"),
    textColumn("Priority", "priority", ""),
    optional(textColumn("Error", "error")),
  ]);
}

const CALLS = numberColumn("Calls", "calls", formatCount);
const QUEUE_WAIT = timeColumn("Queue wait", "queue_wait_seconds");
const OF_PEAK = optional(numberColumn("Of peak", "of_peak", (share, row) => `${formatShare(share)} ${row.bound}`));
const CLOCK = textColumn("Clock", "clocks", "");

function showWork(id, heading, rows, matchesOfName) {
  const main = timeColumn("Device time", "self_seconds");
  const columns = [
    textColumn(heading, "name"),
    CALLS,
    main,
    QUEUE_WAIT,
    numberColumn("GFLOP/s", "gflops", formatRate),
    numberColumn("GB/s", "gigabytes_per_second", formatRate),
    OF_PEAK,
    CLOCK,
  ];
  showTable(id, { rows, columns, main, matchesOf: (row) => matchesOfName(row.name) });
}

function showSpans() {
  const main = timeColumn("Device time", "total_seconds");
  const columns = [
    textColumn("Span", "name"),
    numberColumn("Count", "span_count", formatCount),
    timeColumn("Duration", "span_seconds"),
    main,
    timeColumn("Self time", "self_seconds"),
    CALLS,
    QUEUE_WAIT,
    OF_PEAK,
    CLOCK,
  ];
  showTable("spans", { rows: summary.spans, columns, main, matchesOf: (row) => spanMatches(row.name) });
}

function showPeaks() {
  const hasRanks = lanes.some((lane) => lane.rank > 0);
  const describe = ({ rank, device, dtype, gflops, gigabytes_per_second }) =>
    `${hasRanks ? `rank ${rank} ` : ""}${device} in ${dtype}, ` +
    `${formatRate(gflops)} GFLOP/s and ${formatRate(gigabytes_per_second)} GB/s`;
  const listed = summary.peaks.slice(0, FIRST_DEVICES).map(describe);
  if (summary.peaks.length > listed.length) listed.push(`and ${summary.peaks.length - listed.length} more`);
  byId("peaks").textContent = listed.length ? `Measured peaks: ${listed.join("; ")}.` : "No peaks were measured.";
}

function showHoldings() {
  const rowsOf = (owner) => owner.at_peak.map((holding) => ({ ...holding, owner, device: owner.device }));
  const main = numberColumn("Size", "bytes", formatSize);
  const columns = [
    textColumn("Made by", "operation"),
    optional(textColumn("Parameter", "parameter")),
    textColumn("Tensor", "tensor", ""),
    numberColumn("Count", "count", formatCount),
    main,
    textColumn("Device", "device", ""),
    optional(textColumn("Job", "job")),
    textColumn("Line", "line"),
  ];
  const matchesOf = (row) => holdingMatches(row, row.owner);
  showTable("peak", { rows: summary.devices.flatMap(rowsOf), columns, main, matchesOf });
}

function showContents() {
  for (const heading of document.querySelectorAll("section:not([hidden]) > h2")) {
    heading.id = `section-${heading.textContent.toLowerCase().replace(" ", "-")}`;
    byId("contents").append(element("a", { href: `#${heading.id}` }, heading.textContent));
  }
}

showOverview();
showFindings();
showList(byId("devices"), summary.devices.map(deviceCard), FIRST_DEVICES, "device");
if (comparison) showComparison();
showStepsAndRequests();
showWork("operations", "Operation", summary.operations, operationMatches);
showPeaks();
showSpans();
showWork("lines", "Line", summary.lines, lineMatches);
showHoldings();
showContents();
connectControls();
