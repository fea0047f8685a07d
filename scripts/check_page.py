"""Drives the page of `consort profile --html` in headless Chromium, by pointer and by keyboard.

    python scripts/check_page.py target/debug/consort [TRACE...]

It records training and serving itself, and checks every feature on those. Each TRACE gets the checks that hold for
any trace. Needs playwright, and `chromium` on the PATH.
"""

import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from page.any_trace import ANY_TRACE, check_fit
from page.other_traces import check_ranks, check_requests, check_size
from page.reports import FIXTURES, Consort, Report, add_faults, as_ranks, enlarge
from page.training import TRAINING, check_steps, check_wheel
from page.view import NARROW, WIDE, Check, visit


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
