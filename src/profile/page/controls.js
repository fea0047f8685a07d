// Drives the timeline from the pointer, the keyboard, the toolbar and the page's lists.

/** A press that moves fewer pixels than this is a click. */
const DRAG_THRESHOLD = 4;
const TYPING_PAUSE_MS = 150;

/** The button of the finding or the row whose matches are shown. */
let chosenButton = null;

function rememberChoice(button) {
  chosenButton = button;
  byId("back").hidden = !button;
}

/** Takes the reader from a finding or a row to its matches. */
function reveal(matches, button) {
  rememberChoice(button);
  byId("search").value = "";
  byId("viewer").scrollIntoView();
  byId("timeline").focus({ preventScroll: true });
  timeline.showMatches(matches);
}

function goBack() {
  chosenButton?.focus();
}

function clearMatches() {
  byId("search").value = "";
  timeline.clear();
  byId("timeline").focus({ preventScroll: true });
}

function clearAndGoBack() {
  clearMatches();
  goBack();
  rememberChoice(null);
}

/** Zooms around the selected slice, if it is in view. */
function zoomBy(factor) {
  const { view, selected } = timeline;
  const extent = selected && extentOf(selected);
  const isInView = extent && view.overlaps(extent);
  view.zoom(factor, isInView ? clamp((extent.from + extent.to) / 2, view.from, view.to) : view.middle);
}

/** Selects the slice that `choose` gives for the selected one. With none selected, it starts in the first lane. */
function moveSelection(choose) {
  const { view, selected, shownTracks } = timeline;
  if (!shownTracks.length) return;
  const slice = selected ? choose(selected) : nearestSlice(shownTracks[0].lanes[0], view.from);
  timeline.select(slice);
  view.reach(extentOf(slice));
  timeline.scrollTo(slice.lane);
}

function moveAlong(step) {
  moveSelection(({ lane, index }) => ({ lane, index: clamp(index + step, 0, lane.starts.length - 1) }));
}

/** The slice of another lane that is nearest to the part of a slice that is in view. */
function counterpart(slice, lane) {
  const { left, width } = timeline.view.box(startOf(slice), endOf(slice));
  const time = clamp(timeline.view.time(left + width / 2), startOf(slice), endOf(slice));
  return lane ? nearestSlice(lane, time) : slice;
}

function moveByRow(step) {
  const rows = timeline.shownTracks.flatMap((track) => track.lanes);
  moveSelection((slice) => counterpart(slice, rows[rows.indexOf(slice.lane) + step]));
}

function moveByTrack(step) {
  const tracks = timeline.shownTracks;
  const placeOf = (slice) => tracks.indexOf(timeline.trackOfLane.get(slice.lane));
  moveSelection((slice) => counterpart(slice, tracks[placeOf(slice) + step]?.lanes[0]));
}

function zoomToSelection() {
  if (timeline.selected) timeline.view.frame(extentOf(timeline.selected), 1.5);
}

const KEYS = {
  "ArrowLeft": () => moveAlong(-1),
  "ArrowRight": () => moveAlong(1),
  "Home": () => moveAlong(-Infinity),
  "End": () => moveAlong(Infinity),
  "ArrowUp": () => moveByRow(-1),
  "ArrowDown": () => moveByRow(1),
  "PageUp": () => moveByTrack(-1),
  "PageDown": () => moveByTrack(1),
  "Shift+ArrowLeft": () => timeline.view.move(-100),
  "Shift+ArrowRight": () => timeline.view.move(100),
  "Enter": zoomToSelection,
  "+": () => zoomBy(0.5),
  "=": () => zoomBy(0.5),
  "-": () => zoomBy(2),
  "0": () => timeline.view.showAll(),
  "n": () => timeline.advance(1),
  "p": () => timeline.advance(-1),
  "/": () => byId("search").focus(),
  "Escape": clearAndGoBack,
};

function listenToKeys(area) {
  area.onkeydown = (event) => {
    if (event.target !== area || event.ctrlKey || event.metaKey || event.altKey) return;
    const action = (event.shiftKey && KEYS[`Shift+${event.key}`]) || KEYS[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  };
}

const pointOf = (event) => ({ x: event.clientX, y: event.clientY });

function selectAt(point) {
  const spot = timeline.locate(point);
  if (spot) timeline.select(spot.track.sliceAt(timeline.view, spot.x, spot.y));
}

function listenToPointer(area) {
  let press = null;
  area.onpointerdown = (event) => {
    if (event.button !== 0 || !timeline.trackOfCanvas.has(event.target)) return;
    press = { x: event.clientX, isDrag: false };
    event.target.setPointerCapture(event.pointerId);
  };
  area.onpointermove = (event) => {
    if (press && (press.isDrag || Math.abs(event.clientX - press.x) >= DRAG_THRESHOLD)) {
      timeline.view.move(press.x - event.clientX);
      press = { x: event.clientX, isDrag: true };
    }
    timeline.pointer = pointOf(event);
    timeline.updateTooltip();
  };
  area.onpointerup = (event) => {
    if (press && !press.isDrag) selectAt(pointOf(event));
    press = null;
  };
  area.onpointercancel = () => (press = null);
  area.onpointerleave = () => {
    timeline.pointer = null;
    timeline.updateTooltip();
  };
  area.ondblclick = (event) => timeline.trackOfCanvas.has(event.target) && zoomToSelection();
  addEventListener("scroll", () => timeline.updateTooltip());
}

/** The plain wheel is left to scroll the page. Browsers report a pinch as the wheel with Ctrl. */
function onWheel(event) {
  const { view } = timeline;
  const spot = timeline.locate(pointOf(event));
  if (!spot) return;
  const unit = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
  if (event.ctrlKey || event.metaKey) {
    event.preventDefault();
    view.zoom(Math.exp((event.deltaY * unit) / 300), view.time(spot.x));
  } else if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
    event.preventDefault();
    view.move((event.deltaX || event.deltaY) * unit);
  }
}

function listenToSearch(box) {
  let pending = 0;
  const search = () => {
    clearTimeout(pending);
    pending = 0;
    rememberChoice(null);
    if (!box.value.trim()) return timeline.clear();
    byId("viewer").scrollIntoView({ block: "nearest" });
    timeline.showMatches(textMatches(box.value));
  };
  box.oninput = () => {
    clearTimeout(pending);
    pending = setTimeout(search, TYPING_PAUSE_MS);
  };
  box.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    if (pending) search();
    else timeline.advance(event.shiftKey ? -1 : 1);
  };
}

function connectControls() {
  listenToKeys(byId("timeline"));
  listenToPointer(byId("timeline"));
  listenToSearch(byId("search"));
  byId("timeline").addEventListener("wheel", onWheel, { passive: false });
  byId("zoom-in").onclick = () => zoomBy(0.5);
  byId("zoom-out").onclick = () => zoomBy(2);
  byId("reset").onclick = () => timeline.view.showAll();
  byId("next").onclick = () => timeline.advance(1);
  byId("previous").onclick = () => timeline.advance(-1);
  byId("back").onclick = goBack;
  byId("clear").onclick = clearMatches;
}
