"""Opens a page, and reads what it shows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, Locator, Page, expect

from page.reports import Json, Report
from serving import require

SECONDS = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1.0}
WIDE, NARROW, HEIGHT = 1280, 683, 800

Check = Callable[[Page, Report], None]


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
