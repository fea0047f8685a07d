// The timeline's state: the time in view, the selected slice and the matches. Only tracks near the window are drawn.

const SHORTEST_VIEW = 100;
const TICK_SPACING = 110;
/** A trace with more ranks than this begins with only its first in view. */
const MOST_RANKS = 4;

/** The time in view, and where it lies on a track's canvas. */
class View {
  constructor(onChange) {
    this.onChange = onChange;
    this.whole = wholeExtent();
    this.from = this.whole.from;
    this.to = this.whole.to;
    this.width = 1;
  }

  get length() { return this.to - this.from; }
  get middle() { return this.from + this.length / 2; }
  get pixel() { return this.length / this.width; }
  x(time) { return (time - this.from) / this.pixel; }
  time(x) { return this.from + x * this.pixel; }
  overlaps({ from, to }) { return from <= this.to && to >= this.from; }

  /** The part of a time that is in view, at least a pixel wide. */
  box(from, to) {
    const left = this.x(Math.max(from, this.from));
    return { left, width: Math.max(this.x(Math.min(to, this.to)) - left, 1) };
  }

  get tickStep() {
    const rough = this.pixel * TICK_SPACING;
    const power = 10 ** Math.floor(Math.log10(rough));
    return Math.max(1, power * [1, 2, 5, 10].find((times) => times * power >= rough));
  }

  ticks() {
    const step = this.tickStep;
    const first = Math.ceil(this.from / step);
    const count = Math.floor(this.to / step) - first + 1;
    return Array.from({ length: count }, (_, index) => (first + index) * step);
  }

  show(from, wanted) {
    const length = Math.min(wanted, this.whole.to - this.whole.from);
    this.from = clamp(from, this.whole.from, this.whole.to - length);
    this.to = this.from + length;
    this.onChange();
  }

  showAll() {
    this.show(this.whole.from, Infinity);
  }

  /** Centres a time, in a view that is `room` times as long. */
  frame({ from, to }, room) {
    const length = Math.max((to - from) * room, 10 * SHORTEST_VIEW);
    this.show((from + to - length) / 2, length);
  }

  /** Brings a time into view without zooming. */
  reach({ from, to }) {
    if (to <= this.from || from >= this.to) this.show(from - this.length / 2, this.length);
  }

  zoom(factor, around) {
    const length = Math.max(this.length * factor, SHORTEST_VIEW);
    this.show(around - ((around - this.from) * length) / this.length, length);
  }

  move(pixels) {
    this.show(this.from + pixels * this.pixel, this.length);
  }
}

class Timeline {
  constructor() {
    this.view = new View(() => this.update());
    this.tracks = makeTracks();
    this.trackOfCanvas = new Map(this.tracks.map((track) => [track.canvas, track]));
    this.trackOfLane = new Map(this.tracks.flatMap((track) => track.lanes.map((lane) => [lane, track])));
    this.nearWindow = new Set();
    /** Where the pointer is in the window, while it is over the timeline. */
    this.pointer = null;
    this.frameRequest = 0;
    for (const track of this.tracks) byId("timeline").append(track.element);
    if (!lanes.length) byId("timeline").append(element("p", { className: "quiet" }, "The trace is empty."));
    this.offerRanks();
    this.watchLayout();
    this.clear();
  }

  offerRanks() {
    const ranks = [...new Set(lanes.map((lane) => lane.rank))];
    const menu = byId("rank");
    menu.append(...ranks.map((rank) => new Option(`Rank ${rank}`, rank)));
    menu.hidden = ranks.length < 2;
    menu.onchange = () => this.showRank(menu.value);
    this.showRank(ranks.length > MOST_RANKS ? String(ranks[0]) : "all");
  }

  showRank(choice) {
    byId("rank").value = choice;
    for (const track of this.tracks) track.element.hidden = choice !== "all" && choice !== String(track.rank);
    if (this.selected && this.trackOfLane.get(this.selected.lane).element.hidden) this.select(null);
  }

  watchLayout() {
    const noteNearness = (entries) => {
      for (const { target, isIntersecting } of entries) {
        const track = this.trackOfCanvas.get(target);
        if (isIntersecting) this.nearWindow.add(track);
        else this.nearWindow.delete(track);
      }
      this.update();
    };
    const nearness = new IntersectionObserver(noteNearness, { rootMargin: "100% 0px" });
    for (const track of this.tracks) nearness.observe(track.canvas);
    new ResizeObserver(() => this.update()).observe(byId("timeline"));
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.update();
  }

  /** The tracks with slices, of the ranks that are shown. */
  get shownTracks() {
    return this.tracks.filter((track) => track.lanes.length && !track.element.hidden);
  }

  /** Selects a slice, or with `null` none. */
  select(slice, description = slice && describeSlice(slice)) {
    const hint = element("span", { className: "quiet" }, "Click a slice, or use the arrow keys, to read about it.");
    this.selected = slice;
    byId("details").replaceChildren(...(description ? factElements(description) : [hint]));
    this.update();
  }

  /** Scrolls the page until a lane is clear of the toolbar and the details, with some room below it if that fits. */
  scrollTo(lane, room = 0) {
    const track = this.trackOfLane.get(lane);
    if (track.element.hidden) this.showRank(String(track.rank));
    const top = track.canvas.getBoundingClientRect().top + track.topOf(lane);
    const highest = byId("toolbar").offsetHeight + ROW_HEIGHT;
    const below = Math.min(room, byId("timeline").getBoundingClientRect().bottom - top);
    const lowest = innerHeight - byId("details").offsetHeight - Math.max(below, 2 * ROW_HEIGHT);
    scrollBy(0, top - clamp(top, highest, Math.max(lowest, highest)));
  }

  /** Marks what a function of search.js found, and goes to the first of it. */
  showMatches(matches) {
    this.matches = matches;
    this.marks = matches.stops.length ? matches.marks : null;
    this.band = matches.band;
    byId("marking").hidden = false;
    byId("next").disabled = matches.stops.length < 2;
    byId("previous").disabled = matches.stops.length < 2;
    if (matches.first) {
      this.goTo(matches.stops.indexOf(matches.first));
    } else {
      byId("matches").replaceChildren(element("b", {}, "No match"), ` for ${matches.label}`);
      this.select(null);
    }
    if (matches.band) this.view.frame(matches.band, 2);
  }

  goTo(position) {
    const { stops, label } = this.matches;
    const stop = stops[position];
    const count = element("b", {}, `${formatCount(position + 1)} of ${formatCount(stops.length)}`);
    this.position = position;
    byId("matches").replaceChildren(count, ` · ${label}`);
    if (isPeriod(stop)) {
      this.showPeriod(stop);
    } else {
      this.select(stop);
      this.view.frame(extentOf(stop), 4);
      this.scrollTo(stop.lane);
    }
  }

  showPeriod(period) {
    const slice = sliceOfPeriod(period);
    this.marks = periodMarks(period, slice);
    this.band = periodExtent(period);
    if (byId("rank").value !== "all") this.showRank(String(period.rank));
    this.select(slice ?? null, describePeriod(period));
    this.view.frame(this.band, 1.3);
    // Its work is in the lanes below its own.
    if (slice) this.scrollTo(slice.lane, Infinity);
  }

  /** Goes to the next match, or with -1 to the previous one. */
  advance(step) {
    const count = this.matches?.stops.length;
    if (count) this.goTo((this.position + step + count) % count);
  }

  clear() {
    this.matches = null;
    this.marks = null;
    this.band = null;
    byId("marking").hidden = true;
    this.select(null);
  }

  update() {
    const { from, to, length } = this.view;
    const moment = (time) => formatMoment(time, length / 100);
    byId("range").textContent = `${moment(from)} to ${moment(to)} (${formatTime(length)})`;
    this.frameRequest ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    const style = getComputedStyle(document.documentElement);
    const ink = (name) => style.getPropertyValue(`--${name}`);
    const { view, marks, band, selected } = this;
    this.frameRequest = 0;
    view.width = Math.max(byId("axis").clientWidth, 1);
    this.drawAxis(ink);
    for (const track of this.nearWindow) track.draw({ view, marks, band, selected, ink });
    this.updateTooltip();
  }

  drawAxis(ink) {
    const { view } = this;
    const pen = freshPen(byId("axis"));
    for (const tick of view.ticks()) {
      const x = Math.round(view.x(tick));
      const text = formatMoment(tick, view.tickStep);
      pen.fillStyle = ink("line");
      pen.fillRect(x, 6, 1, 20);
      pen.fillStyle = ink("quiet");
      if (x + 5 + pen.measureText(text).width <= view.width) pen.fillText(text, x + 5, 15);
    }
  }

  /** The track at a point of the window, with the point on its canvas; or `null`. */
  locate({ x, y }) {
    const track = this.trackOfCanvas.get(document.elementFromPoint(x, y));
    if (!track) return null;
    const box = track.canvas.getBoundingClientRect();
    return { track, x: x - box.left, y: y - box.top };
  }

  /** Describes what is under the pointer now. It follows every drawing and scrolling, so it is never stale. */
  updateTooltip() {
    const tooltip = byId("tooltip");
    const spot = this.pointer && this.locate(this.pointer);
    const description = spot?.track.describe(this.view, spot.x, spot.y);
    tooltip.hidden = !description;
    if (!description) return;
    tooltip.replaceChildren(...factElements(description));
    // It is measured at the left edge, where it has room for its full width.
    tooltip.style.left = "0";
    const beside = (at, length, limit) => Math.max(0, at + 16 + length < limit ? at + 16 : at - 16 - length);
    const { clientWidth, clientHeight } = document.documentElement;
    tooltip.style.top = `${beside(this.pointer.y, tooltip.offsetHeight, clientHeight)}px`;
    tooltip.style.left = `${beside(this.pointer.x, tooltip.offsetWidth, clientWidth)}px`;
  }
}

const timeline = new Timeline();
