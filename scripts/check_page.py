"""Drives the page of `consort profile --html` in headless Chromium, by pointer and by keyboard.

    python scripts/check_page.py target/debug/consort [TRACE...]

It records training and serving itself, and checks every feature on those. Each TRACE gets the checks that hold for
any trace. Needs playwright, and `chromium` on the PATH.
"""

import json
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
HOSTILE = '"</script><!--<img src=x onerror="document.title=1">'
DATA = re.compile(r'(?<=id="data">).*?(?=</script>)', re.DOTALL)
SECONDS = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1.0}
WIDE, NARROW, HEIGHT = 1280, 683, 800
TERMS = ["Busy", "Starved", "Waiting", "Queued", "Blocked", "Device time", "Duration", "Queue wait", "Clock", "Of peak"]
TERMS += ["Noise", "Lanes"]

Json = dict[str, Any]


def require(condition: object, complaint: object) -> None:
    if not condition:
        raise RuntimeError(complaint)


# Traces and pages.


@dataclass
class Report:
    """A page's file, and the data in it."""

    path: Path
    data: Json

    @property
    def summary(self) -> Json:
        return self.data["summary"]

    def save_data(self) -> None:
        text = json.dumps(self.data, separators=(",", ":")).replace("<", "\\u003c")
        self.path.write_text(DATA.sub(lambda _: text, self.path.read_text()))


Check = Callable[[Page, Report], None]


@dataclass
class Consort:
    command: str
    folder: Path

    def run(self, *arguments: str | Path) -> None:
        subprocess.run([self.command, *arguments], check=True, stdout=subprocess.DEVNULL)

    def train(self, name: str, flags: str) -> Path:
        trace = self.folder / f"{name}.json"
        self.run("train", *flags.split(), "--trace", trace)
        return trace

    def report(self, name: str, *arguments: str | Path) -> Report:
        path = self.folder / f"{name}.html"
        self.run("profile", *arguments, "--html", path)
        text = path.read_text()
        require(text.count("</script>") == 2, "the page must have two scripts")
        return Report(path, json.loads(DATA.findall(text)[0]))

    def serve(self) -> Path:
        """A flight recorder's trace of some completions, which has forgotten the loading of the model."""
        model = self.folder / "model"
        flights = self.folder / "flights"
        for part in ["llama", "tokenizers/bytes"]:
            shutil.copytree(FIXTURES / "models" / part, model, dirs_exist_ok=True)
        flags = ["--devices", "cpu", "--port", "0", "--flight-recorder", str(flights), "--flight-records", "1000"]
        with subprocess.Popen([self.command, "serve", model, *flags], stdout=subprocess.PIPE, text=True) as server:
            try:
                address = next(iter(server.stdout or [])).split()[-1]
                with ThreadPoolExecutor() as pool:
                    list(pool.map(complete, [address] * 5))
                server.send_signal(signal.SIGUSR1)
                deadline = time.monotonic() + 60
                while not list(flights.glob("flight-*.json.gz")):
                    require(time.monotonic() < deadline, "the flight recorder saved nothing")
                    time.sleep(0.1)
            finally:
                server.terminate()
        return next(flights.glob("flight-*.json.gz"))


def complete(address: str) -> None:
    body = json.dumps({"prompt": "abc", "max_tokens": 30, "ignore_eos": True}).encode()
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    without_proxy.open(f"{address}/v1/completions", body, timeout=60).read()


def add_faults(trace: Path) -> None:
    """Puts hostile text in a trace, and has its convolutions run in parts, which is a finding on any machine."""
    content = json.loads(trace.read_text().replace("forward", json.dumps(HOSTILE)[1:-1]))
    content["consort"]["reason"] = f"a slow step {HOSTILE}"
    for event in content["traceEvents"]:
        if event.get("cat") == "operation" and event["name"] == "conv2d":
            event["args"].update(kernel="Conv", members=HOSTILE)
    trace.write_text(json.dumps(content))


def as_ranks(trace: Path, count: int) -> list[Path]:
    """Copies of a trace, each as that of another rank."""
    copies = [trace.with_name(f"rank{rank}.json") for rank in range(count)]
    for rank, copy in enumerate(copies):
        copy.write_text(re.sub(r'"pid": ?1\b', f'"pid":{rank + 1}', trace.read_text()))
    return copies


def enlarge(report: Report) -> None:
    """Repeats a page's lanes up to a million slices, and adds 300 rows of jobs and 50,000 steps."""
    lanes = report.data["lanes"]
    period = max(sum(lane["starts"]) + lane["durations"][-1] for lane in lanes)
    times = 1 + 1_000_000 // sum(len(lane["starts"]) for lane in lanes)
    for lane in lanes:
        starts = lane["starts"]
        lane["starts"] = starts + [starts[0] + period - sum(starts), *starts[1:]] * (times - 1)
        lane.update({column: lane[column] * times for column in ["durations", "details", "waits", "memory"]})
    job = {"kind": "jobs", "name": "jobs", "starts": [0], "durations": [period], "details": [0]}
    lanes[:0] = [{**lanes[0], **job, "row": row} for row in range(300)]
    steps = report.summary["steps"]
    steps += [{**steps[0], "name": f"step {number}"} for number in range(len(steps) + 1, 50_001)]
    report.save_data()


@contextmanager
def visit(browser: Browser, report: Report, width: int = WIDE) -> Iterator[Page]:
    """Fails if the page logs anything, throws, or asks for anything but itself."""
    address = report.path.as_uri()
    problems: list[str] = []
    with browser.new_page(viewport={"width": width, "height": HEIGHT}) as page:
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: problems.extend({request.url} - {address}))
        try:
            page.goto(address)
            yield page
        finally:
            require(not problems, problems)


# What the page shows.


def settle(page: Page) -> None:
    for _ in range(2):
        page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def press(page: Page, *keys: str) -> None:
    for key in keys:
        page.keyboard.press(key)


def parse_seconds(text: str) -> float:
    number, _, unit = text.partition(" ")
    return float(number or 0) * SECONDS[unit or "s"]


def is_near(text: str, seconds: float) -> bool:
    return abs(parse_seconds(text) - seconds) <= 0.006 * seconds


def time_in_view(page: Page) -> tuple[float, float]:
    start, end = page.inner_text("#range").split(" (")[0].split(" to ")
    return parse_seconds(start), parse_seconds(end)


def picture(page: Page) -> list[str]:
    settle(page)
    return page.locator("#timeline canvas").evaluate_all("all => all.map(canvas => canvas.toDataURL())")


def marked_lanes(page: Page) -> set[str]:
    """The labels of the lanes in which something is drawn in the colour of marks."""
    settle(page)
    # The pixels are read from a copy, since the browser warns of repeated reads from one canvas.
    script = """tracks => tracks.filter(track => {
        const canvas = track.querySelector("canvas");
        const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
        copy.drawImage(canvas, 0, 0);
        const { data } = copy.getImageData(0, 0, canvas.width, canvas.height);
        const mark = getComputedStyle(canvas).getPropertyValue("--mark").match(/\\w\\w/g).map(hex => parseInt(hex, 16));
        const isMark = at => data[at + 3] > 200 && mark.every((value, part) => Math.abs(data[at + part] - value) < 24);
        return data.some((_, at) => at % 4 === 0 && isMark(at));
    }).map(track => track.querySelector(".label").firstChild.textContent)"""
    return set(page.locator(".track:visible").evaluate_all(script))


def details(page: Page) -> dict[str, str]:
    """The facts in the details panel, with its heading under `title`."""
    script = """panel => Object.fromEntries([
        ["title", panel.querySelector("b")?.textContent ?? ""],
        ...[...panel.querySelectorAll("dt")].map(name => [name.textContent, name.nextSibling.textContent]),
    ])"""
    return page.locator("#details").evaluate(script)


def tooltip(page: Page) -> str:
    settle(page)
    return page.locator("#tooltip").evaluate("tip => tip.hidden ? '' : tip.innerText")


def match_numbers(page: Page) -> tuple[int, int]:
    position, count = page.inner_text("#matches b").replace(",", "").split(" of ")
    return int(position), int(count)


def table(page: Page, name: str) -> list[dict[str, str]]:
    headings = page.locator(f"#{name} th").all_text_contents()
    rows = page.locator(f"#{name} tbody tr").evaluate_all("all => all.map(row => [...row.cells].map(c => c.innerText))")
    return [dict(zip(headings, row, strict=True)) for row in rows]


def row_button(page: Page, name: str, text: str) -> Locator:
    return page.locator(f"#{name} tbody").get_by_role("button", name=text, exact=True).first


def canvas_of(page: Page, label: str) -> Locator:
    return page.locator(".track", has=page.get_by_text(label, exact=True)).locator("canvas")


def middle_of(locator: Locator) -> tuple[float, float]:
    box = locator.evaluate("element => element.getBoundingClientRect().toJSON()")
    return round(box["x"] + box["width"] / 2), round(box["y"] + box["height"] / 2)


def search(page: Page, text: str) -> None:
    page.fill("#search", text)
    expect(page.locator("#matches")).to_contain_text(f"“{text}”")


def require_shown(page: Page, start: float, end: float) -> None:
    """The timeline is in the window, and zoomed to a time."""
    expect(page.locator("#matches")).to_be_in_viewport()
    expect(page.locator("#details")).to_be_in_viewport()
    first, last = time_in_view(page)
    slack = (last - first) / 50
    require(first - slack <= start and end <= last + slack, f"{start} to {end} is not within {first} to {last}")
    require(last - first <= max(5 * (end - start), 2e-6), f"{first} to {last} is not zoomed to {start} to {end}")


def require_period(page: Page, period: Json) -> None:
    require_shown(page, period["start_seconds"], period["end_seconds"])
    require(details(page)["title"] == period["name"], details(page))


def require_selection_shown(page: Page) -> None:
    facts = details(page)
    began = parse_seconds(facts["began"])
    require_shown(page, began, began + parse_seconds(facts["took"].split(",")[0]))
    require(facts["lane"].split(", row")[0] in marked_lanes(page), f"nothing is marked for {facts}")


# Checks for any trace.


def check_lanes(page: Page, report: Report) -> None:
    """Every lane has a label, and the arrow keys reach each of its rows."""
    lanes = report.data["lanes"]
    if page.is_visible("#rank"):
        page.select_option("#rank", "all")
    labels = page.locator(".label:visible").evaluate_all("all => all.map(label => label.firstChild.textContent)")
    require({lane["name"] for lane in lanes} <= set(labels), labels)
    page.focus("#timeline")
    press(page, "Escape")
    for lane in lanes:
        press(page, "ArrowDown")
        name = f"{lane['name']}, row {lane['row'] + 1}" if lane["row"] else lane["name"]
        require(details(page)["lane"] == name, f"{details(page)} is not in {name}")
        expect(page.locator("#details")).to_be_in_viewport()
        expect(page.locator(".track").nth(labels.index(lane["name"]))).to_be_in_viewport()


def check_search(page: Page, report: Report) -> None:
    for row in report.summary["operations"][:1] + report.summary["lines"][:1]:
        search(page, row["name"])
        require(match_numbers(page)[1] > 0, row)
        require_selection_shown(page)
    for period in report.summary["steps"][-1:] + report.summary["jobs"][-1:]:
        search(page, period["name"])
        require(details(page)["title"] == period["name"], details(page))
    search(page, "nothing has this name")
    expect(page.locator("#matches")).to_contain_text("No match")
    require(not marked_lanes(page), "something is marked without a match")
    page.click("#clear")


def check_findings(page: Page, report: Report) -> None:
    for number, finding in enumerate(report.summary["findings"][:5]):
        page.locator("#findings button").nth(number).click()
        require_shown(page, finding["start_seconds"], finding["end_seconds"])


def check_fit(page: Page, _: Report) -> None:
    """Nothing makes the page wider, no label is clipped, and no cell is squeezed to a few letters to a line."""
    require(page.evaluate("document.documentElement.scrollWidth <= innerWidth"), "the page scrolls sideways")
    clipped = "all => all.filter(e => e.scrollWidth > e.clientWidth || e.scrollHeight > e.clientHeight)"
    squeezed = """all => all.filter(cell => {
        const text = document.createRange();
        text.selectNodeContents(cell);
        const lines = Math.round(text.getBoundingClientRect().height / parseFloat(getComputedStyle(cell).lineHeight));
        return lines > 1 && cell.colSpan === 1 && cell.textContent.length / lines < 3;
    })"""
    for selector, script in [(".label", clipped), ("td, th, .label", squeezed)]:
        unreadable = page.locator(selector).evaluate_all(f"{script}.map(e => e.textContent)")
        require(not unreadable, unreadable)


ANY_TRACE: list[Check] = [check_lanes, check_search, check_findings, check_fit]


# Checks for the trace of training.


def check_text(page: Page, report: Report) -> None:
    headings = page.locator("h2:visible").all_inner_texts()
    require(headings[0] == "Findings" and "Requests" not in headings, headings)
    for place in ["#reason", "#findings", "#spans"]:
        expect(page.locator(place)).to_contain_text(HOSTILE)
    expect(page.locator("img")).to_have_count(0)
    expect(page).to_have_title("Consort profile")
    expect(page.locator("#devices .card")).to_have_count(2)
    require(set(TERMS) <= set(page.locator("#terms dt").all_inner_texts()), "a term is not explained")

    shown = next(row for row in table(page, "spans") if row["Span"] == "step")
    span = next(row for row in report.summary["spans"] if row["name"] == "step")
    require(shown["Count"] == "50" and is_near(shown["Duration"], span["span_seconds"]), shown)
    require(is_near(shown["Device time"], span["total_seconds"]), shown)
    costliest = report.summary["operations"][0]
    of_peak = f"{costliest['of_peak']:.1%} {costliest['bound']}"
    require(table(page, "operations")[0]["Of peak"] == of_peak, table(page, "operations")[0])


def check_finding_marks(page: Page, report: Report) -> None:
    findings = report.summary["findings"]
    number = next(number for number, finding in enumerate(findings) if finding["kind"] == "decomposed")
    require(not marked_lanes(page), "something is marked at first")
    page.locator("#findings button").nth(number).click()
    require(marked_lanes(page) == {findings[number]["device"]}, marked_lanes(page))
    require(details(page)["line"] == findings[number]["line"], details(page))


def check_rows(page: Page, report: Report) -> None:
    """Each table leads to the timeline, and back."""
    for name, fact in [("operations", "title"), ("lines", "line"), ("spans", "span"), ("peak", "title")]:
        check_row(page, name, fact)
    for name, fact in [("operations", "title"), ("lines", "line"), ("spans", "span"), ("durations", "span")]:
        check_row(page, f"changed-{name}", fact)

    operation = report.summary["operations"][0]
    row_button(page, "operations", operation["name"]).click()
    position, count = match_numbers(page)
    longest = details(page)
    require(count == operation["calls"], f"{count} matches for {operation}")
    require(parse_seconds(longest["took"].split(",")[0]) > operation["self_seconds"] / count, longest)
    page.click("#next")
    require(match_numbers(page) == (position % count + 1, count) and details(page) != longest, "next did nothing")
    require_selection_shown(page)
    page.click("#previous")
    require(details(page) == longest, "previous did not go back")


def check_row(page: Page, name: str, fact: str) -> None:
    # A comparison also lists what only the baseline has, and no slice is in the span "(no span)".
    rows = table(page, name)
    number = next(n for n, row in enumerate(rows) if row.get("Now") != "" and row.get("Span") != "(no span)")
    row = page.locator(f"#{name} tbody tr").nth(number)
    row.locator("td").last.click()
    require(details(page)[fact] == row.locator("button").inner_text(), f"{name} led to {details(page)}")
    require_selection_shown(page)
    page.click("#back")
    expect(row.locator("button")).to_be_focused()
    expect(row).to_be_in_viewport()


def check_steps(page: Page, report: Report) -> None:
    steps = report.summary["steps"]
    slowest = sorted(steps, key=lambda step: -step["seconds"])[:10]
    require([row["Step"] for row in table(page, "steps")] == [step["name"] for step in slowest], table(page, "steps"))
    row_button(page, "steps", slowest[0]["name"]).click()
    require_period(page, slowest[0])

    press(page, "/")
    page.keyboard.type("step 43")
    expect(page.locator("#matches")).to_have_text("1 of 1 · “step 43”")
    require_period(page, steps[42])
    require(marked_lanes(page) == {"main #1", "cpu:0", "cpu:1"}, marked_lanes(page))
    search(page, "number=17")
    require(details(page)["fields"].startswith("number=17"), details(page))
    search(page, "load_batch")
    require(match_numbers(page)[1] >= 50 and details(page)["span"] == "load_batch", details(page))


def check_comparison(page: Page, report: Report) -> None:
    comparison = report.data["comparison"]
    expect(page.locator("#no-baseline")).to_be_hidden()
    expect(page.locator("#verdict")).to_contain_text("A step takes")
    page.click("#changed-operations tfoot button")
    for row, change in zip(table(page, "changed-operations"), comparison["operations"], strict=True):
        direction = "slower" if change["seconds"] > change["baseline_seconds"] else "faster"
        require(row["Verdict"] == ("within noise" if change["within_noise"] else direction), row)
        require(is_near(row["Now"], change["seconds"]) and is_near(row["Baseline"], change["baseline_seconds"]), row)
        require(is_near(row["Noise"].lstrip("±"), change["noise_seconds"]), row)
        require(row["Change"][0] in ("+0" if direction == "slower" else "−0"), row)


def check_keyboard(page: Page, _: Report) -> None:
    for _tab in range(40):
        press(page, "Tab")
        if page.evaluate("document.activeElement.id") == "timeline":
            break
        require(page.evaluate("getComputedStyle(document.activeElement).outlineStyle") != "none", "no focus ring")
    expect(page.locator("#timeline")).to_be_focused()
    expect(page.locator("#viewer")).to_have_css("outline-style", "solid")
    expect(page.locator("#details")).to_have_attribute("aria-live", "polite")

    press(page, "ArrowDown", "PageDown", "Home")
    first = details(page)
    require(first["lane"] == "cpu:0" and first["title"] == "device start", first)
    press(page, "ArrowRight")
    require(details(page) != first and "live memory" in details(page), details(page))
    press(page, "ArrowLeft")
    require(details(page) == first, details(page))

    views = [time_in_view(page)]
    for key in ["+", "Shift+ArrowRight", "Enter", "-", "End"]:
        press(page, key)
        require(time_in_view(page) not in views, f"{key} did not change the view")
        views.append(time_in_view(page))
    press(page, "0")
    require(time_in_view(page) == views[0], "0 did not show all")

    row = page.locator("#operations tbody button").first
    row.press("Enter")
    expect(page.locator("#timeline")).to_be_focused()
    position, count = match_numbers(page)
    press(page, "n", "n", "p")
    require(match_numbers(page)[0] == position % count + 1, "n and p did not go through the matches")
    press(page, "Escape")
    expect(row).to_be_focused()
    expect(page.locator("#matches")).to_be_hidden()


def check_sorting(page: Page, report: Report) -> None:
    heading = page.locator("#operations th button", has_text="Calls")
    heading.focus()
    for is_descending in (True, False):
        press(page, "Enter")
        expect(heading).to_be_focused()
        calls = [int(row["Calls"].replace(",", "")) for row in table(page, "operations")]
        require(len(set(calls)) > 1 and calls == sorted(calls, reverse=is_descending), calls)
    more = page.locator("#operations tfoot button")
    more.focus()
    for count in (len(report.summary["operations"]), 10):
        press(page, "Enter")
        expect(more).to_be_focused()
        expect(page.locator("#operations tbody tr")).to_have_count(count)


def check_pointer(page: Page, _: Report) -> None:
    page.locator("#viewer").evaluate("viewer => viewer.scrollIntoView()")
    whole = time_in_view(page)
    first = picture(page)
    x, y = middle_of(canvas_of(page, "cpu:0"))
    page.mouse.move(x, y)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -900)
    page.keyboard.up("Control")
    zoomed = picture(page)
    require(time_in_view(page) != whole and zoomed != first, "the wheel with Ctrl did not zoom")
    page.mouse.down()
    page.mouse.move(x - 100, y, steps=4)
    page.mouse.up()
    require(picture(page) not in (first, zoomed), "dragging drew nothing new")
    page.click("#reset")
    require(time_in_view(page) == whole and picture(page) == first, "showing all did not restore the picture")
    page.emulate_media(color_scheme="dark")
    require(picture(page) != first, "the timeline has no dark colours")
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 21, 28)")


def check_wheel(page: Page, _: Report) -> None:
    """The plain wheel scrolls the page both ways, at any zoom."""
    for button in ["#reset", "#zoom-in"]:
        for distance in (60, -60):
            page.click(button)
            page.locator("#viewer").evaluate("viewer => viewer.scrollIntoView()")
            view = time_in_view(page)
            scrolled = page.evaluate("scrollY")
            page.mouse.move(*middle_of(canvas_of(page, "cpu:0")))
            page.mouse.wheel(0, distance)
            deadline = time.monotonic() + 10
            while abs(page.evaluate("scrollY") - scrolled - distance) > 1:
                require(time.monotonic() < deadline, "the wheel did not scroll the page")
                settle(page)
            require(time_in_view(page) == view, "the wheel moved the timeline")


def check_tooltip(page: Page, _: Report) -> None:
    """After each change under a pointer that is still, the tooltip says what it would say if the pointer came anew."""
    row_button(page, "operations", "conv2d").click()
    # A match in the middle of the trace lies in the middle of the view.
    position, count = match_numbers(page)
    press(page, *["n"] * ((count // 2 - position) % count))
    x, y = middle_of(canvas_of(page, details(page)["lane"]))
    page.mouse.move(x, y)
    for wanted in ["conv2d", "GFLOP/s", "by the host clock", "queue wait", ".rs:", HOSTILE]:
        require(wanted in tooltip(page), f"{wanted} is not in {tooltip(page)}")
    changes: list[Callable[[], object]] = [
        lambda: press(page, *["Shift+ArrowRight"] * 3),
        lambda: page.evaluate("scrollBy(0, 30)"),
        lambda: press(page, "0"),
        lambda: page.evaluate("scrollBy(0, 900)"),
    ]
    tips = []
    for change in changes:
        before = tooltip(page)
        change()
        tips.append(tooltip(page))
        page.mouse.move(0, 0)
        page.mouse.move(x, y)
        require(tips[-1] != before and tips[-1] == tooltip(page), f"the tooltip is stale: {tips[-1]}")
    require(" memory\n" in tips[1] and not tips[-1], tips)


TRAINING: list[Check] = [check_text, check_finding_marks, check_rows, check_steps, check_comparison]
TRAINING += [check_keyboard, check_sorting, check_pointer, check_wheel, check_tooltip]


# Checks for serving, many ranks and a large trace.


def check_requests(page: Page, report: Report) -> None:
    expect(page.locator("#no-baseline")).to_contain_text("--against")
    expect(page.locator("#changes")).to_be_hidden()
    expect(page.locator("#overview")).to_contain_text("forgotten")
    jobs = sorted(report.summary["jobs"], key=lambda job: -job["seconds"])
    rows = table(page, "requests")
    require([row["Request"] for row in rows] == [job["name"] for job in jobs[:10]], rows)
    require(is_near(rows[0]["Queued"], jobs[0]["queued_seconds"]), rows[0])
    row_button(page, "requests", jobs[0]["name"]).click()
    require_period(page, jobs[0])
    require("jobs" in marked_lanes(page), "the job is not marked")
    search(page, jobs[-1]["name"])
    require_period(page, jobs[-1])

    holdings = table(page, "peak")
    number = next(number for number, row in enumerate(holdings) if row["Parameter"] == "embed_tokens.weight")
    require(holdings[number]["Job"] == "building a replica", holdings[number])
    page.locator("#peak tbody button").nth(number).click()
    first, last = time_in_view(page)
    require(first <= report.summary["devices"][0]["peak_seconds"] <= last, "a parameter did not lead to the peak")


def check_ranks(page: Page, _: Report) -> None:
    """One rank is shown at a time, and a match in another brings that one up."""
    labels = page.locator(".label:visible")
    require(all(label.startswith("rank 0 ") for label in labels.all_inner_texts()), labels.all_inner_texts())
    expect(page.locator("#devices .card:visible")).to_have_count(8)
    search(page, "step 2")
    require(match_numbers(page) == (1, 6), match_numbers(page))
    search(page, "rank 5 step 2")
    require(marked_lanes(page) == {"rank 5 main #1", "rank 5 cpu:0", "rank 5 cpu:1"}, marked_lanes(page))
    require(all(label.startswith("rank 5 ") for label in labels.all_inner_texts()), labels.all_inner_texts())


def check_size(page: Page, _: Report) -> None:
    """The limits are far above what a slow machine needs, and far below the cost of drawing every slice and row."""
    jobs = page.locator(".track").first
    require(jobs.evaluate("track => track.offsetHeight") < 150, "300 rows of jobs are not folded")
    jobs.get_by_role("button", name="Expand 300 rows").click()
    require(jobs.evaluate("track => track.offsetHeight") > 3000, "the rows of jobs did not expand")
    jobs.get_by_role("button", name="Fold 300 rows").click()
    actions: dict[str, Callable[[], object]] = {
        "searching": lambda: search(page, ".rs"),
        "showing all": lambda: page.click("#reset"),
        "zooming": lambda: page.click("#zoom-in"),
        "sorting": lambda: page.locator("#steps th button").first.click(),
        "finding a step": lambda: search(page, "step 49999"),
    }
    for name, action in actions.items():
        began = time.monotonic()
        action()
        settle(page)
        seconds = time.monotonic() - began
        print(f"{name} took {seconds:.2f} s with a million slices")
        require(seconds < 10, f"{name} is slow")
    expect(page.locator("#steps tbody tr")).to_have_count(10)


def run(browser: Browser, report: Report, checks: Sequence[Check], width: int = WIDE) -> None:
    print(f"checking {report.path.stem} at {width} px", flush=True)
    for check in checks:
        with visit(browser, report, width) as page:
            check(page, report)


def check_all(browser: Browser, consort: Consort, traces: list[Path]) -> None:
    trace = consort.train("training", "--model cnn --steps 50 --batch-size 32")
    baseline = consort.train("baseline", "--model cnn --steps 8 --batch-size 8")
    add_faults(trace)
    training = consort.report("training", trace, "--against", baseline)
    run(browser, training, TRAINING + ANY_TRACE)
    run(browser, training, [check_fit, check_steps, check_wheel], NARROW)
    run(browser, consort.report("serving", consort.serve()), [check_requests, *ANY_TRACE], NARROW)
    run(browser, consort.report("ranks", *as_ranks(baseline, 6)), [check_ranks, *ANY_TRACE], NARROW)
    large = consort.report("large", baseline)
    enlarge(large)
    run(browser, large, [check_size])
    for other in [FIXTURES / "trace-1.json", *traces]:
        run(browser, consort.report(other.name, other), ANY_TRACE, NARROW)


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as work, sync_playwright() as playwright:
        flags = ["--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        check_all(browser, Consort(sys.argv[1], Path(work)), [Path(trace) for trace in sys.argv[2:]])
    print("the page works")


if __name__ == "__main__":
    main()
