"""Checks for the pages of a server, of many ranks and of a large trace."""

import time
from collections.abc import Callable

from playwright.sync_api import Page, expect

from page.reports import Report
from page.view import (
    is_near,
    marked_lanes,
    match_numbers,
    require_period,
    row_button,
    search,
    settle,
    table,
    time_in_view,
)
from serving import require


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
