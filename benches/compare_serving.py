#!/usr/bin/env python3
"""Times `consort serve` over HTTP, beside llama.cpp and onnxruntime in this process.

    compare_serving.py CONSORT SMOLLM2_Q8_0.gguf [--rounds N] [users] [prefix] [embeddings] [priorities]

`users` gives tokens a second for 1, 8 and 32 users who each send 32 tokens and stream 128. llama.cpp gets the same in
batches, with no server and with NumPy's argmax. Needs llama-cpp-python built for this CPU, onnxruntime, tokenizers,
aiohttp and the hub.
"""

import argparse
import asyncio
import functools
import http.client
import json
import os
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent / "scripts"))
from serving import EMBEDDER, Server, require, serve, words

PROMPT, NEW = 32, 128
CORES = len(os.sched_getaffinity(0))
DRAWS = random.Random(0)


def prompt(length: int) -> list[int]:
    return [DRAWS.randrange(100, 40_000) for _ in range(length)]


async def stream(server: Server, ids: list[int] | str, tokens: int, priority: str = "normal") -> list[float]:
    """The time of each event. It reads a bare socket, to leave the cores to the server."""
    host, port = server.address.removeprefix("http://").split(":")
    reader, writer = await asyncio.open_connection(host, port)
    body = json.dumps({"prompt": ids, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True})
    head = f"POST /v1/completions HTTP/1.0\r\nX-Priority: {priority}\r\nContent-Length: {len(body)}\r\n\r\n"
    writer.write((head + body).encode())
    times, text = [], b""
    while chunk := await reader.read(1 << 16):
        times.append(time.perf_counter())
        text += chunk
    writer.close()
    require(text.endswith(b"[DONE]\n\n") and b'"length"' in text, text[-300:])
    return times


def crowd(server: Server, prompts: list[list[int]], tokens: int) -> float:
    async def run() -> None:
        await asyncio.gather(*(stream(server, ids, tokens) for ids in prompts))

    start = time.perf_counter()
    asyncio.run(run())
    return len(prompts) * tokens / (time.perf_counter() - start)


class LlamaCpp:
    def __init__(self, path: str, users: int, flash_attention: bool) -> None:
        import llama_cpp as api

        self.api = api
        self.quiet = api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self.quiet, None)
        api.llama_backend_init()
        self.model = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
        self.vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.model))
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.n_batch = 256 * users, users, 2048
        settings.n_threads = settings.n_threads_batch = CORES
        settings.flash_attn_type = int(flash_attention)
        self.context = api.llama_init_from_model(self.model, settings)
        self.batch = api.llama_batch_init(2048, 0, 1)

    def decode(self, texts: list[list[int]], first: int) -> list[list[int]]:
        """Reads each sequence's tokens from a position on, and gives its likeliest next one."""
        batch, row, lasts = self.batch, 0, []
        for sequence, ids in enumerate(texts):
            for place, token in enumerate(ids):
                batch.token[row], batch.pos[row], batch.n_seq_id[row] = token, first + place, 1
                batch.seq_id[row][0], batch.logits[row] = sequence, place == len(ids) - 1
                row += 1
            lasts.append(row - 1)
        batch.n_tokens = row
        require(self.api.llama_decode(self.context, batch) == 0, "llama.cpp failed")
        rows = (self.api.llama_get_logits_ith(self.context, last) for last in lasts)
        return [[int(np.ctypeslib.as_array(row, (self.vocabulary,)).argmax())] for row in rows]

    def crowd(self, prompts: list[list[int]]) -> float:
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)
        start = time.perf_counter()
        texts = self.decode(prompts, 0)
        for position in range(PROMPT, PROMPT + NEW - 1):
            texts = self.decode(texts, position)
        return len(prompts) * NEW / (time.perf_counter() - start)


def time_users(server: Server, gguf: str, rounds: int) -> None:
    """Each round has every number of users, since the machine's own speed drifts."""
    crowd(server, [prompt(PROMPT)], 16)
    counts = [1, 8, 32]
    peers = {users: [LlamaCpp(gguf, users, flash_attention) for flash_attention in [False, True]] for users in counts}

    def rates(users: int) -> list[float]:
        prompts = [prompt(PROMPT) for _ in range(users)]
        return [crowd(server, prompts, NEW), *(peer.crowd(prompts) for peer in peers[users])]

    all_rates = np.array([[rates(users) for users in counts] for _ in range(rounds)])
    for users, own in zip(counts, all_rates.swapaxes(0, 1), strict=True):
        ours, plain, flash = np.median(own, axis=0)
        ratios, gains = own[:, 0] / own[:, 1:].max(axis=1), own[:, 0] / all_rates[:, 0, 0]
        print(f"{users} users: {ours:.0f} tokens a second; llama.cpp {plain:.0f}, with flash attention {flash:.0f}")
        print(f"    over llama.cpp in each round: {ratios.round(2)}; over one user: {gains.round(2)}")


def measure_prefix(consort: str, gguf: str) -> None:
    for users in [1, 8]:
        with serve(consort, gguf, "--devices", "cpu", "--token-ids") as server:
            weights, common = server.metric("consort_live_bytes"), prompt(1000)
            start = time.perf_counter()
            crowd(server, [common + prompt(8) for _ in range(users)], 16)
            held = (server.metric("consort_live_bytes") - weights) / 1e6
            print(f"{users} users of a 1,000-token prefix: {held:.0f} MB of cache, {time.perf_counter() - start:.2f} s")


def embed(link: http.client.HTTPConnection, texts: list[str], priority: str = "normal") -> bytes:
    link.request(
        "POST", "/v1/embeddings", json.dumps({"input": texts, "encoding_format": "base64"}), {"X-Priority": priority}
    )
    response = link.getresponse()
    require(response.status == 200, response.status)
    return response.read()


def connect(server: Server) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(server.address.removeprefix("http://"))


def time_embeddings(server: Server, rounds: int) -> None:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = CORES
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), settings)
    tokenizer = Tokenizer.from_file(hf_hub_download(EMBEDDER, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)

    def peer(texts: list[str]) -> None:
        encoded = tokenizer.encode_batch(texts)
        ids, mask = (np.array([getattr(text, key) for text in encoded]) for key in ["ids", "attention_mask"])
        hidden = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
        sums = (mask[:, None, :].astype(np.float32) @ hidden)[:, 0]
        sums /= np.linalg.norm(sums, axis=1, keepdims=True)

    workloads = {
        "1 text of 8 words": [words(0, 8)],
        "1 text of 100 words": [words(0, 100)],
        "32 texts of 20 words": [words(0, 20)] * 32,
        "32 texts of 100 words": [words(0, 100)] * 32,
        "32 texts of 5 to 150 words": [words(9 * text, DRAWS.randint(5, 150)) for text in range(32)],
    }
    for name, texts in workloads.items():
        times: list[list[float]] = [[], []]
        for _ in range(rounds):
            link = connect(server)
            runs: list[Callable[[list[str]], object]] = [functools.partial(embed, link), peer]
            for own, run in zip(times, runs, strict=True):
                time.sleep(0.3)  # The other's threads stop spinning.
                for _ in range(max(5, 100 // len(texts))):
                    start = time.perf_counter()
                    run(texts)
                    own.append(time.perf_counter() - start)
        ours, theirs = (1000 * statistics.median(own) for own in times)
        print(f"{name}: {ours:.2f} ms; onnxruntime {theirs:.2f} ms; ratio {ours / theirs:.2f}")


def time_priorities(server: Server, rounds: int) -> None:
    """Idle and busy periods alternate, since the machine's own noise comes and goes."""
    texts = [words(9 * text, 100) for text in range(4)]
    gaps: dict[str, list[float]] = {"idle": [], "beside indexing": []}
    alone, between = [], []

    def chat(name: str) -> None:
        """It continues English, since a token that ends within a character has no event and would double a gap."""
        gaps[name] += list(np.diff(asyncio.run(stream(server, words(len(gaps[name]) // 50, 20), 64, "high"))))

    def index(stop: threading.Event, spans: list[tuple[float, float]]) -> None:
        link = connect(server)
        while not stop.is_set():
            start = time.perf_counter()
            embed(link, texts, "low")
            spans.append((start, time.perf_counter()))

    for _ in range(8 * rounds):
        chat("idle")
        stop, spans = threading.Event(), list[tuple[float, float]]()
        indexer = threading.Thread(target=index, args=(stop, spans))
        indexer.start()
        time.sleep(0.5)
        begin = time.perf_counter()
        chat("beside indexing")
        end = time.perf_counter()
        time.sleep(0.5)
        stop.set()
        indexer.join()
        alone += [last - first for first, last in spans if last < begin]
        between += [last - first for first, last in spans if first > end]
    for name, own in gaps.items():
        median, slow = 1000 * np.percentile(own, [50, 99])
        print(f"{len(own)} gaps between high tokens, {name}: median {median:.1f} ms, 99th percentile {slow:.1f} ms")
    print(f"after a request, indexing runs at {np.mean(alone) / np.mean(between):.0%} of its own rate")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("consort")
    parser.add_argument("gguf")
    parser.add_argument("parts", nargs="*", default=["users", "prefix", "embeddings", "priorities"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_intermixed_args()
    if "prefix" in options.parts:
        measure_prefix(options.consort, options.gguf)
    with serve(options.consort, options.gguf, EMBEDDER, "--devices", "cpu", "--token-ids") as server:
        if "users" in options.parts:
            time_users(server, options.gguf, options.rounds)
        if "priorities" in options.parts:
            time_priorities(server, options.rounds)
        if "embeddings" in options.parts:
            time_embeddings(server, options.rounds)


if __name__ == "__main__":
    main()
