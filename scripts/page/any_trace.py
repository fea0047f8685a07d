"""Checks that hold for the page of any trace."""

from playwright.sync_api import Page, expect

from page.reports import Report
from page.view import Check, details, marked_lanes, match_numbers, press, require_selection_shown, require_shown, search
from serving import require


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
