"""Records traces, changes them, and makes their pages."""

import json
import re
import shutil
import signal
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serving import require

FIXTURES = Path(__file__).resolve().parents[2] / "tests" / "fixtures"
HOSTILE = '"</script><!--<img src=x onerror="document.title=1">'
DATA = re.compile(r'(?<=id="data">).*?(?=</script>)', re.DOTALL)

Json = dict[str, Any]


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
