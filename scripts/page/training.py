"""Checks for the page of a training run."""

import time
from collections.abc import Callable

from playwright.sync_api import Page, expect

from page.reports import HOSTILE, Report
from page.view import (
    Check,
    canvas_of,
    details,
    is_near,
    marked_lanes,
    match_numbers,
    middle_of,
    parse_seconds,
    picture,
    press,
    require_period,
    require_selection_shown,
    row_button,
    search,
    settle,
    table,
    time_in_view,
    tooltip,
)
from serving import require

TERMS = ["Busy", "Starved", "Waiting", "Queued", "Blocked", "Device time", "Duration", "Queue wait", "Clock", "Of peak"]
TERMS += ["Noise", "Lanes"]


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
