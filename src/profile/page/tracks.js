// The timeline's tracks. Each is a label beside a canvas, and draws the rows of one lane, or a plot.

const ROW_HEIGHT = 20;
const TRACK_PADDING = 3;
const PLOT_HEIGHT = 34;
/** A lane with more rows than this is squeezed into their height, until it is expanded. */
const FOLDED_ROWS = 6;
/** Browsers refuse a canvas with many more pixels to a side than this. */
const LARGEST_CANVAS = 16_000;
const SLICE_TEXT = "#141a26";
const ERROR_COLOUR = "#f08672";
const KIND_COLOURS = { start: "#b794e6", compile: "#b794e6", barrier: "#e8b867", read: "#e8b867", pass: "#c3cad6" };

function colourOf({ kind, name, error }) {
  if (error) return ERROR_COLOUR;
  const hash = [...name].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)) % 3607, 7);
  const hue = hash * 137.5;
  const isOnHost = kind === "span" || kind === "job";
  return KIND_COLOURS[kind] ?? (isOnHost ? `oklch(0.86 0.05 ${hue % 360})` : `oklch(0.76 0.11 ${130 + (hue % 190)})`);
}

/** Clears a canvas and fits it to its box. The pen draws in CSS pixels. */
function freshPen(canvas) {
  const scale = Math.min(devicePixelRatio, LARGEST_CANVAS / canvas.clientHeight);
  canvas.width = canvas.clientWidth * scale;
  canvas.height = canvas.clientHeight * scale;
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  pen.font = "12px system-ui, sans-serif";
  pen.textBaseline = "middle";
  return pen;
}

/** Writes as much of a text as fits. */
function writeWithin(pen, text, x, y, room) {
  const fits = Math.floor((text.length * room) / pen.measureText(text).width);
  if (fits >= text.length) pen.fillText(text, x, y);
  else if (fits > 3) pen.fillText(`${text.slice(0, fits - 2)}…`, x, y, room);
}

class Track {
  constructor(name, rank, isMinor) {
    this.rank = rank;
    this.lanes = [];
    this.label = element("div", { className: "label" }, name);
    this.canvas = element("canvas", { ariaHidden: "true" });
    this.drawing = element("div", { className: "drawing" }, this.canvas);
    this.element = element("div", { className: isMinor ? "track minor" : "track" }, this.label, this.drawing);
  }

  /** A scene has the view, the marks, the band, the selected slice, and `ink`, which gives the page's colours. */
  draw(scene) {
    const { view, band, ink } = scene;
    const pen = freshPen(this.canvas);
    const height = this.canvas.clientHeight;
    pen.fillStyle = ink("line");
    for (const tick of view.ticks()) pen.fillRect(Math.round(view.x(tick)), 0, 1, height);
    if (band && view.overlaps(band)) {
      const { left, width } = view.box(band.from, band.to);
      pen.fillStyle = ink("mark");
      pen.globalAlpha = 0.07;
      pen.fillRect(left, 0, width, height);
      pen.globalAlpha = 1;
    }
    this.drawContents(pen, scene);
  }
}

class SliceTrack extends Track {
  constructor(rows) {
    const { name, rank, kind } = rows[0];
    super(name, rank, kind === "passes" || kind === "stream");
    this.lanes = rows;
    if (rows.length > FOLDED_ROWS) {
      this.toggle = element("button", { className: "link", onclick: () => this.expand(!this.isExpanded) });
      this.label.append(this.toggle);
    }
    this.expand(false);
  }

  expand(isExpanded) {
    const rows = this.lanes.length;
    this.isExpanded = isExpanded;
    this.rowHeight = isExpanded ? ROW_HEIGHT : ROW_HEIGHT * Math.min(1, FOLDED_ROWS / rows);
    this.drawing.style.minHeight = `${rows * this.rowHeight + 2 * TRACK_PADDING}px`;
    if (!this.toggle) return;
    this.toggle.textContent = `${isExpanded ? "Fold" : "Expand"} ${plural(rows, "row")}`;
    this.toggle.setAttribute("aria-expanded", isExpanded);
  }

  topOf(lane) {
    return TRACK_PADDING + this.lanes.indexOf(lane) * this.rowHeight;
  }

  drawContents(pen, scene) {
    for (const lane of this.lanes) {
      pen.globalAlpha = scene.marks ? 0.45 : 1;
      this.drawSlices(pen, scene, lane, null);
      pen.globalAlpha = 1;
      if (scene.marks?.has(lane)) this.drawSlices(pen, scene, lane, scene.marks.get(lane));
    }
    if (this.lanes.includes(scene.selected?.lane)) this.drawOutline(pen, scene);
  }

  /** Draws the marked slices, or with `null` all of them: no more than one to a pixel, however many there are. */
  drawSlices(pen, { view, ink, marks }, lane, marked) {
    const count = (marked ?? lane.starts).length;
    const sliceAt = (place) => ({ lane, index: marked ? marked[place] : place });
    const firstAfter = (time, low) => partitionPoint(low, count, (place) => endOf(sliceAt(place)) < time);
    const top = this.topOf(lane);
    const height = this.rowHeight > 4 ? this.rowHeight - 1 : this.rowHeight;
    // Faded slices let the page show through, so their text takes the page's colour.
    const textColour = marks && !marked ? ink("text") : SLICE_TEXT;
    const markColour = ink("mark");
    let place = firstAfter(view.from, 0);
    while (place < count && startOf(sliceAt(place)) <= view.to) {
      const slice = sliceAt(place);
      const detail = detailOf(slice);
      const { left, width } = view.box(startOf(slice), endOf(slice));
      const drawn = width > 3 ? width - 1 : width;
      detail.colour ??= colourOf(detail);
      pen.fillStyle = detail.colour;
      pen.fillRect(left, top, drawn, height);
      if (marked) {
        pen.fillStyle = markColour;
        pen.fillRect(left, top + height, Math.max(drawn, 2), -Math.min(3, height));
      }
      if (width > 26 && height > 12) {
        pen.fillStyle = textColour;
        writeWithin(pen, detail.title, left + 4, top + height / 2, width - 7);
      }
      place = firstAfter(view.time(left + width), place + 1);
    }
  }

  drawOutline(pen, { view, selected, ink }) {
    if (!view.overlaps(extentOf(selected))) return;
    const { left, width } = view.box(startOf(selected), endOf(selected));
    pen.strokeStyle = ink("text");
    pen.lineWidth = 2;
    pen.strokeRect(left - 1, this.topOf(selected.lane) - 1, width + 1, this.rowHeight + 1);
  }

  sliceAt(view, x, y) {
    const lane = this.lanes[Math.floor((y - TRACK_PADDING) / this.rowHeight)];
    if (!lane) return null;
    const slice = nearestSlice(lane, view.time(x));
    return distanceTo(slice, view.time(x)) <= 2 * view.pixel ? slice : null;
  }

  describe(view, x, y) {
    const slice = this.sliceAt(view, x, y);
    return slice && describeSlice(slice);
  }
}

class PlotTrack extends Track {
  constructor(lane, { name, times, values, format, colour }) {
    super(`${lane.name} ${name}`, lane.rank, true);
    Object.assign(this, { name: `${lane.name} ${name}`, times, values, format, colour });
    this.most = values.reduce((most, value) => Math.max(most, value), 0);
    this.label.append(element("small", {}, `up to ${format(this.most)}`));
    this.drawing.style.minHeight = `${PLOT_HEIGHT}px`;
  }

  /** Each column of pixels shows the greatest value in its time. */
  drawContents(pen, { view, ink }) {
    const { times, values } = this;
    const bottom = this.canvas.clientHeight - TRACK_PADDING;
    const height = bottom - TRACK_PADDING;
    pen.fillStyle = ink(this.colour);
    pen.globalAlpha = 0.6;
    let next = partitionPoint(0, times.length, (index) => times[index] <= view.from);
    for (let x = 0; x < view.width; x++) {
      const end = view.time(x + 1);
      let greatest = values[next - 1] ?? 0;
      for (; next < times.length && times[next] < end; next++) greatest = Math.max(greatest, values[next]);
      if (greatest) pen.fillRect(x, bottom, 1, -(height * greatest) / this.most);
    }
  }

  sliceAt() {
    return null;
  }

  describe(view, x) {
    const time = view.time(x);
    const value = valueAt(this.times, this.values, time);
    return { heading: this.name, facts: [[`at ${formatMoment(time, view.pixel)}`, this.format(value)]] };
  }
}

function plotsOf(lane) {
  const memory = { name: "memory", times: lane.starts, values: lane.memory, format: formatSize, colour: "memory" };
  const format = (depth) => plural(depth, "message");
  const queue = { name: "queue", times: lane.queueTimes, values: lane.queueDepths, format, colour: "waiting" };
  return [new PlotTrack(lane, memory), new PlotTrack(lane, queue)];
}

function makeTracks() {
  const groups = new Map();
  for (const lane of lanes) {
    const key = JSON.stringify([lane.rank, lane.kind, lane.name]);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(lane);
  }
  const tracksOf = (rows) => [new SliceTrack(rows), ...(rows[0].kind === "device" ? plotsOf(rows[0]) : [])];
  return [...groups.values()].flatMap(tracksOf);
}
