"""Starts `consort serve` for the scripts that check and time it."""

import contextlib
import json
import re
import subprocess
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

WORDS = (Path(__file__).parent.parent / "LICENSE-APACHE").read_text().split()
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def require(condition: object, complaint: object) -> None:
    if not condition:
        raise RuntimeError(complaint)


def words(first: int, count: int) -> str:
    return " ".join(WORDS[(first + place) % len(WORDS)] for place in range(count))


@dataclass
class Server:
    process: subprocess.Popen
    address: str

    def metric(self, name: str) -> float:
        """The sum of its samples."""
        with urllib.request.urlopen(f"{self.address}/metrics") as response:
            return sum(map(float, re.findall(rf"^{name}(?:{{.*}})? (\S+)$", response.read().decode(), re.MULTILINE)))

    def health(self) -> str:
        with urllib.request.urlopen(f"{self.address}/health") as response:
            return json.load(response)["status"]

    def resident_mib(self) -> float:
        return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[0]) / 1024


@contextlib.contextmanager
def serve(consort: str, *arguments: str) -> Iterator[Server]:
    """The server must end cleanly on SIGTERM."""
    with subprocess.Popen([consort, "serve", *arguments, "--port", "0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline() if process.stdout else ""
            require(line.startswith("listening on"), "the server did not start")
            yield Server(process, line.split()[-1])
            process.terminate()
            require(process.wait(60) == 0, "the server did not end cleanly")
        finally:
            process.kill()
