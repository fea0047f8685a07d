"""Checks examples/embedding_server against sentence-transformers, and then under load on loopback.

    python scripts/check_embedding_server.py target/release/examples/embedding_server SECONDS [MODEL]

The load has bad requests, clients that disconnect, and a device that is lost a third of the way through. Needs
sentence-transformers and aiohttp. Without MODEL, it makes a tiny random BERT, and downloads nothing.
"""

import asyncio
import base64
import json
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import numpy as np
import torch
from sentence_transformers import SentenceTransformer, models
from tokenizers import BertWordPieceTokenizer
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

LICENCE = Path(__file__).parent.parent / "LICENSE-APACHE"
WORDS = LICENCE.read_text().split()
TEXTS = [" ".join(WORDS[7 * number :][:length]) for number, length in enumerate([*range(1, 40), 120, 600])]
TEXTS += ["Ünïcödé, 漢字 and 🙂", " ", "a\0b\r\n[SEP]"]
CLIENTS, CAPACITY = 24, 6
BAD = [
    (b"{", 400),
    (b"\xff\xfe\xfd", 400),
    (b"[" * 100_000, 400),
    (b'{"model": "no input"}', 400),
    (b'{"input": []}', 400),
    (b'{"input": ["fine", ""]}', 400),
    (b'{"input": ["mixed", 1]}', 400),
    (b'{"input": [4000000000]}', 400),
    (b'{"input": [5]}', 400),
    (b'{"input": "x", "dimensions": 5000}', 400),
    (b'{"input": "x", "encoding_format": "hex"}', 400),
    (json.dumps({"input": "word " * 9000}).encode(), 400),
    (json.dumps({"input": ["x"] * 2049}).encode(), 400),
    (b" " * (2 * 2**20 + 1), 413),
]


def require(condition: object, complaint: object) -> None:
    if not condition:
        raise RuntimeError(complaint)


def make_tiny(folder: Path) -> str:
    torch.manual_seed(0)
    pieces = BertWordPieceTokenizer()
    pieces.train([str(LICENCE)], vocab_size=400, show_progress=False)
    BertWordPieceTokenizer(pieces.get_vocab()).save(f"{folder}.json")
    PreTrainedTokenizerFast(tokenizer_file=f"{folder}.json", pad_token="[PAD]").save_pretrained(folder)
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 3}
    BertModel(BertConfig(vocab_size=400, initializer_range=0.3, **sizes)).save_pretrained(folder)
    encoder = models.Transformer(str(folder), max_seq_length=256)
    SentenceTransformer(modules=[encoder, models.Pooling(48)], device="cpu").save(f"{folder}-sentences")
    return f"{folder}-sentences"


class Trial:
    def __init__(self, session: aiohttp.ClientSession, reference: np.ndarray, process: subprocess.Popen) -> None:
        self.session, self.reference, self.process = session, reference, process
        self.outcomes: Counter[int | str] = Counter()
        self.health: list[float] = []
        self.memory: list[float] = []
        self.cosine = 1.0

    async def post(self, body: bytes, priority: str = "normal") -> tuple[int, dict]:
        async with self.session.post("/v1/embeddings", data=body, headers={"X-Priority": priority}) as response:
            answer = await response.json()
            require(response.status == 200 or answer["error"]["message"], answer)
            self.outcomes[response.status] += 1
            return response.status, answer

    async def embed(self, numbers: list[int], form: str = "float", priority: str = "normal") -> int:
        body = json.dumps({"input": [TEXTS[number] for number in numbers], "encoding_format": form})
        status, answer = await self.post(body.encode(), priority)
        require(status in (200, 503), answer)
        for index, (number, item) in enumerate(zip(numbers, answer["data"], strict=True) if status == 200 else []):
            vector = item["embedding"]
            vector = np.frombuffer(base64.b64decode(vector), "<f4") if form == "base64" else np.array(vector)
            self.cosine = min(self.cosine, float(vector @ self.reference[number]))
            require(item["index"] == index and abs(vector @ self.reference[number] - 1) < 1e-4, TEXTS[number])
        return status

    async def client(self, seed: int, end: float) -> None:
        chance = random.Random(seed)
        while time.monotonic() < end:
            numbers = chance.choices(range(len(TEXTS)), k=chance.choice([1, 1, 1, 3, 12]))
            settings = chance.choice(["float", "base64"]), chance.choice(["low", "normal", "high"])
            if (kind := chance.random()) < 0.1:
                body, expected = chance.choice(BAD)
                status, answer = await self.post(body)
                require(status in (expected, 503), answer)
            elif kind < 0.25:
                try:
                    await asyncio.wait_for(self.embed(numbers, *settings), chance.uniform(0.001, 0.03))
                except TimeoutError:
                    self.outcomes["disconnected"] += 1
            elif await self.embed(numbers, *settings) == 503:
                await asyncio.sleep(0.2)

    def watch(self, address: str, end: float) -> None:
        """Times health checks from a process of their own, so that the load's clients do not hold them up."""
        probe = subprocess.Popen([sys.executable, "-c", PROBE, address, str(end)], stdout=subprocess.PIPE)
        while time.monotonic() < end:
            resident = re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())
            self.memory.append(int(resident[0]) / 1024)
            time.sleep(0.1)
        self.health = json.loads(probe.communicate()[0])

    async def metric(self, name: str) -> float:
        async with self.session.get("/metrics") as response:
            return sum(map(float, re.findall(rf"^{name}\S* (\S+)$", await response.text(), re.MULTILINE)))


PROBE = """
import http.client, sys, time
link, times = http.client.HTTPConnection(sys.argv[1].removeprefix("http://")), []
while (start := time.monotonic()) < float(sys.argv[2]):
    link.request("GET", "/health")
    response = link.getresponse()
    assert response.read() and response.status == 200
    times.append(1000 * (time.monotonic() - start))
    time.sleep(0.02)
print(times)
"""


async def check(process: subprocess.Popen, address: str, reference: np.ndarray, seconds: int) -> None:
    async with aiohttp.ClientSession(address) as session:
        trial, end = Trial(session, reference, process), time.monotonic() + seconds
        require(await trial.embed(list(range(len(TEXTS)))) == 200, "an idle server refused")
        for body, expected in BAD:
            require((await trial.post(body))[0] == expected, body[:50])
        require((await trial.post(b'{"input": "x"}', "urgent"))[0] == 400, "an unknown priority was taken")

        idle_bytes = await trial.metric("consort_live_bytes")
        clients = [trial.client(seed, end) for seed in range(CLIENTS)]
        await asyncio.gather(asyncio.to_thread(trial.watch, address, end), *clients)
        for _ in range(600):
            if await trial.metric("consort_live_bytes") == idle_bytes:
                break
            await asyncio.sleep(0.1)
        require(await trial.metric("consort_live_bytes") == idle_bytes, "tensors were left behind")
        require(await trial.metric("consort_replica_rebuilds_total") == 1, "the device was not lost and rebuilt once")

        last = asyncio.create_task(trial.embed(list(range(len(TEXTS))) * 40))
        while not last.done() and await trial.metric("consort_replica_jobs") == 0:
            pass
        process.send_signal(signal.SIGTERM)
        require(await last == 200 and process.wait(60) == 0, "SIGTERM did not drain the server")

    fifths = [round(float(np.median(part))) for part in np.array_split(trial.memory, 5)]
    print(f"outcomes {dict(trial.outcomes)}; least cosine {trial.cosine:.7f}")
    print(f"health p50 {np.median(trial.health):.1f} ms, p99 {np.percentile(trial.health, 99):.1f} ms")
    print(f"resident MiB in each fifth of the run: {fifths}")


def main() -> None:
    with tempfile.TemporaryDirectory() as work:
        name, seconds = sys.argv[3] if len(sys.argv) > 3 else make_tiny(Path(work) / "tiny"), int(sys.argv[2])
        reference = SentenceTransformer(name, device="cpu").encode(TEXTS, normalize_embeddings=True)
        flags = f"--port 0 --devices cpu:0,cpu:1 --capacity {CAPACITY} --lose-device-after {seconds // 3}".split()
        with subprocess.Popen([sys.argv[1], "--model", name, *flags], stdout=subprocess.PIPE, text=True) as process:
            try:
                address = process.stdout.readline().split()[-1] if process.stdout else ""
                asyncio.run(check(process, address, reference, seconds))
            finally:
                process.kill()


if __name__ == "__main__":
    main()
