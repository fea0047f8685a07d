// What a search, a finding or a row refers to in the timeline. Each function that ends in `Matches` gives:
//
//   label   what was looked for
//   stops   the slices, or the steps and jobs, to go through in order of time
//   first   the stop to begin at
//   marks   for each lane, the indices of the slices to mark; a step or a job has its own
//   band    a time to shade and to begin at, if there is one

const NO_SPAN = "(no span)";
const BETWEEN_PARTS = "(between its parts)";
const SEARCHED = ["title", "kernel", "line", "span", "fields", "job", "module", "members", "error"];

function marksWhere(isWanted, among = lanes) {
  const wanted = details.map(isWanted);
  const indices = (lane) => {
    const found = [];
    lane.details.forEach((number, index) => wanted[number] && found.push(index));
    return found;
  };
  return new Map(among.map((lane) => [lane, indices(lane)]));
}

function slicesOf(marks) {
  const slices = [];
  for (const [lane, indices] of marks) {
    for (const index of indices) slices.push({ lane, index });
  }
  return slices.sort((a, b) => startOf(a) - startOf(b));
}

function sliceMatches(label, marks, stops = slicesOf(marks)) {
  return { label, stops, first: best(stops, durationOf), marks };
}

function operationMatches(name) {
  return sliceMatches(name, marksWhere((detail) => isWork(detail) && detail.title === name));
}

function lineMatches(line) {
  return sliceMatches(line, marksWhere((detail) => isWork(detail) && detail.line === line));
}

/** Goes through the spans themselves, and marks their work too. */
function spanMatches(path) {
  if (path === NO_SPAN) return sliceMatches(path, marksWhere((detail) => isWork(detail) && !detail.span));
  const isTheSpan = (detail) => detail.kind === "span" && detail.span === path;
  const marks = marksWhere((detail) => isTheSpan(detail) || (isWork(detail) && isInSpan(detail, path)));
  const spans = slicesOf(marksWhere(isTheSpan));
  return spans.length ? sliceMatches(path, marks, spans) : sliceMatches(path, marks);
}

/** The calls of the finding's line on its device, beginning at its worst occasion. */
function findingMatches(finding) {
  const band = { from: nanoseconds(finding.start_seconds), to: nanoseconds(finding.end_seconds) };
  const own = lanes.filter((lane) => `${lane.name} `.startsWith(`${finding.device} `));
  // A straggler is about a replica's passes, and every other finding is about what the device itself ran.
  const isAboutPasses = finding.kind === "straggler";
  const marks = marksWhere((detail) => detail.line === finding.line && (detail.kind === "pass") === isAboutPasses, own);
  const stops = slicesOf(marks);
  // The overlap is negative for a slice outside the band, so the nearest wins if none is inside.
  const overlap = (slice) => Math.min(endOf(slice), band.to) - Math.max(startOf(slice), band.from);
  const label = `${finding.line || "calls"} on ${finding.device}; the finding's worst occasion is shaded`;
  return { label, stops, first: best(stops, overlap), marks, band };
}

/** The calls that made such tensors, beginning at the last before the peak; or the peak, if none is in the trace. */
function holdingMatches(holding, device) {
  const peak = nanoseconds(device.peak_seconds);
  const lane = lanes.find((lane) => lane.kind === "device" && lane.name === device.device);
  const isMaker = (detail) =>
    detail.title === holding.operation &&
    detail.line === holding.line &&
    detail.job === holding.job &&
    [BETWEEN_PARTS, `${detail.dtype} ${detail.output}`].includes(holding.tensor);
  const makers = sliceMatches(`${holding.operation} at ${holding.line}`, marksWhere(isMaker, [lane]));
  const first = makers.stops.findLast((slice) => startOf(slice) <= peak);
  if (first && !holding.parameter) return { ...makers, first };
  const label = `the peak of ${device.device}; these tensors were made before the recording`;
  return sliceMatches(label, new Map([[lane, [nearestSlice(lane, peak).index]]]));
}

const isPeriod = (stop) => "start_seconds" in stop;
const withoutRank = (period) => period.name.replace(`rank ${period.rank} `, "");
const periodExtent = (period) => ({ from: nanoseconds(period.start_seconds), to: nanoseconds(period.end_seconds) });

/** Goes through steps or jobs. */
function periodMatches(label, periods, first = periods[0]) {
  const stops = [...periods].sort((a, b) => a.start_seconds - b.start_seconds);
  return { label, stops, first };
}

/** The slice of a step's span or of a job. A job that had not ended has none. */
function sliceOfPeriod(period) {
  const { from } = periodExtent(period);
  const kind = summary.steps.includes(period) ? "thread" : "jobs";
  const own = lanes.filter((lane) => lane.kind === kind && lane.rank === period.rank);
  const begun = (lane) => ({ lane, index: partitionPoint(0, lane.starts.length, (at) => lane.starts[at] < from) });
  const candidates = own.map(begun).filter((slice) => startOf(slice) === from);
  return best(candidates, (slice) => withoutRank(period).startsWith(detailOf(slice).name));
}

/** Tells by its details whether a slice within a period's time belongs to it. */
function membershipOf(period, slice) {
  if (slice?.lane.kind !== "thread") {
    const name = withoutRank(period);
    return (detail) => detail.job === name;
  }
  const { span, fields } = detailOf(slice);
  return (detail) => isInSpan(detail, span) && (!fields || `${detail.fields} `.startsWith(`${fields} `));
}

/** A period's own slice, and the work that it queued. */
function periodMarks(period, own) {
  const { from, to } = periodExtent(period);
  const belongs = membershipOf(period, own);
  const indices = (lane) => {
    const found = [];
    for (let index = firstEnding(lane, from); lane.starts[index] <= to; index++) {
      const slice = { lane, index };
      const queued = startOf(slice) - (lane.waits[index] ?? 0);
      const isOwn = lane === own?.lane && index === own.index;
      if (isOwn || (queued >= from && endOf(slice) <= to && belongs(detailOf(slice)))) found.push(index);
    }
    return found;
  };
  return new Map(lanes.filter((lane) => lane.rank === period.rank).map((lane) => [lane, indices(lane)]));
}

/** The steps and jobs of that very name; or else the slices that have the text; or else the periods that do. */
function textMatches(typed) {
  const text = typed.trim().toLowerCase();
  const label = `“${typed.trim()}”`;
  const periods = [...summary.steps, ...summary.jobs];
  const isNamed = (period) => [period.name, withoutRank(period)].some((name) => name.toLowerCase() === text);
  const named = periods.filter(isNamed);
  if (named.length) return periodMatches(label, named);

  const hasText = (value) => value !== "" && value.toLowerCase().includes(text);
  const matches = sliceMatches(label, marksWhere((detail) => SEARCHED.some((field) => hasText(detail[field]))));
  return matches.stops.length ? matches : periodMatches(label, periods.filter((period) => hasText(period.name)));
}
