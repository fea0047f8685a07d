"""Checks `consort serve` with OpenAI's and Cohere's own clients, against transformers, and then under overload.

    python scripts/check_serve.py CONSORT SECONDS

The overload has bad requests, clients that disconnect, a cache that is too small, and a device that is lost a third of the
way through. CONSORT must have the feature `fault-injection`. Needs transformers, sentence-transformers, openai, cohere,
aiohttp and the hub.
"""

import asyncio
import json
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import aiohttp
import cohere
import numpy as np
import openai
import torch
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

from serving import CHAT_MODEL, EMBEDDER, RANKER, Server, require, serve, words

KEY = "a-key-for-this-check"
NEW_TOKENS, CLIENTS, CAPACITY = 24, 40, 8
TEXTS = [words(7 * number, length) for number, length in enumerate([*range(1, 30), 120, 600])] + ["Ünï 漢字 🙂"]
SYSTEMS = [[], [{"role": "system", "content": "Answer from this text: " + words(100, 90)}]]
CHATS: list[Any] = [
    [*system, {"role": "user", "content": f"Question {number}: what does this mean? {words(31 * number, 3 + number)}"}]
    for number in range(24)
    for system in SYSTEMS
]
BAD = [
    ("chat/completions", b"{", 400),
    ("chat/completions", b"[" * 100_000, 400),
    ("chat/completions", json.dumps({"messages": CHATS[0], "tools": [{}]}).encode(), 400),
    ("chat/completions", json.dumps({"messages": [{"role": "user", "content": words(0, 20_000)}]}).encode(), 400),
    ("completions", b'{"prompt": [1, 2]}', 400),
    ("embeddings", json.dumps({"input": ["x"] * 2049}).encode(), 400),
    ("embeddings", b" " * (2 * 2**20 + 1), 413),
    ("rerank", b'{"query": "a", "documents": [7]}', 400),
]


@dataclass
class Reference:
    answers: list[str]
    vectors: np.ndarray
    scores: np.ndarray


def reference() -> Reference:
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    model: Any = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    answers = []
    for chat in CHATS:
        prompt: Any = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, do_sample=False, max_new_tokens=NEW_TOKENS)[0, prompt.input_ids.shape[1] :]
        answers.append(str(tokenizer.decode(tokens, skip_special_tokens=True)))
    vectors = SentenceTransformer(EMBEDDER, device="cpu").encode(TEXTS, normalize_embeddings=True)
    logits = CrossEncoder(RANKER, device="cpu").predict([(TEXTS[9], text) for text in TEXTS])
    return Reference(answers, np.array(vectors), 1 / (1 + np.exp(-np.array(logits))))


def refusal(kind: type[Exception], call: Callable[[], object]) -> Any:
    try:
        call()
    except kind as error:
        return error
    raise RuntimeError(f"there was no {kind.__name__}")


def check_clients(server: Server, expected: Reference) -> None:
    """Each answer is also validated against the client's own types, which it does not do unasked."""
    client = openai.OpenAI(base_url=f"{server.address}/v1", api_key=KEY, max_retries=0)
    require([model.id for model in client.models.list()] == [CHAT_MODEL, EMBEDDER, RANKER], "the list of models")
    require(client.models.retrieve(CHAT_MODEL).owned_by == "consort", "one model")
    greedy: dict[str, Any] = {"model": "gpt-4o", "temperature": 0, "max_completion_tokens": NEW_TOKENS}
    for chat, answer in zip(CHATS, expected.answers, strict=True):
        whole = ChatCompletion.model_validate(client.chat.completions.create(messages=chat, **greedy).to_dict())
        require(whole.choices[0].message.content == answer, (whole, answer))
    client.chat.completions.create(messages=[*CHATS[0], whole.choices[0].message, *CHATS[2]], **greedy)
    with client.chat.completions.stream(messages=CHATS[1], stream_options={"include_usage": True}, **greedy) as events:
        for event in events:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate(event.chunk.to_dict())
        final = events.current_completion_snapshot
    require(final.choices[0].message.content == expected.answers[1] and final.usage, final)

    plain: dict[str, Any] = {"model": "any", "prompt": "The capital of France is", "seed": 5}
    completion = Completion.model_validate(client.completions.create(**plain).to_dict())
    streamed = "".join(chunk.choices[0].text for chunk in client.completions.create(stream=True, **plain))
    require(completion.usage and completion.usage.completion_tokens <= 16, completion)
    require(streamed == completion.choices[0].text, streamed)

    embedded = CreateEmbeddingResponse.model_validate(client.embeddings.create(model="any", input=TEXTS).to_dict())
    require(abs(np.array([item.embedding for item in embedded.data]) - expected.vectors).max() < 1e-5, "embeddings")
    require(len(client.embeddings.create(model="any", input="a", dimensions=64).data[0].embedding) == 64, "dimensions")

    error = refusal(
        openai.BadRequestError, lambda: client.chat.completions.create(messages=CHATS[0], logprobs=True, **greedy)
    )
    require((error.param, error.code) == ("logprobs", "unsupported_parameter"), error)
    error = refusal(openai.BadRequestError, lambda: client.completions.create(max_tokens=9000, **plain))
    require(error.code == "context_length_exceeded", error)
    refusal(openai.NotFoundError, lambda: client.models.retrieve("gpt-4o"))
    refusal(openai.AuthenticationError, client.with_options(api_key="wrong").models.list)

    for kind in [cohere.Client, cohere.ClientV2]:
        ranked = kind(KEY, base_url=server.address).rerank(model="any", query=TEXTS[9], documents=TEXTS, top_n=5)
        require([result.index for result in ranked.results] == list(np.argsort(-expected.scores)[:5]), ranked)
        require(all(abs(one.relevance_score - expected.scores[one.index]) < 1e-4 for one in ranked.results), ranked)
    print(f"OpenAI's client {openai.__version__} and Cohere's {cohere.__version__} work; {len(CHATS)} chats are equal")


class Overload:
    def __init__(self, session: aiohttp.ClientSession, expected: Reference) -> None:
        self.session, self.expected = session, expected
        self.outcomes: Counter[str] = Counter()

    async def post(self, route: str, body: bytes, priority: str, allowed: int = 200) -> bytes | None:
        """The body, unless the server was too busy. Only requests below `high` may run out of time."""
        async with self.session.post(f"/v1/{route}", data=body, headers={"X-Priority": priority}) as response:
            answer = await response.read()
        if priority != "high" and b"timed out after" in answer[-200:] and b'"server_error"' in answer[-200:]:
            self.outcomes[f"{priority} timed out"] += 1
            return None
        require(response.status in (allowed, 503), answer)
        self.outcomes[f"{route} {response.status}" if response.status == 200 else str(response.status)] += 1
        return answer if response.status == allowed else None

    async def ask(self, chance: random.Random) -> bool:
        priority, kind = chance.choice(["low", "normal", "high"]), chance.random()
        numbers = chance.choices(range(len(TEXTS)), k=chance.choice([1, 1, 3, 12]))
        texts = [TEXTS[number] for number in numbers]
        if kind < 0.1:
            route, body, status = chance.choice(BAD)
            answer = await self.post(route, body, priority, status)
        elif kind < 0.3:
            if answer := await self.post("embeddings", json.dumps({"input": texts}).encode(), priority):
                vectors = np.array([item["embedding"] for item in json.loads(answer)["data"]])
                require(abs(vectors - self.expected.vectors[numbers]).max() < 1e-5, texts)
        elif kind < 0.4:
            if answer := await self.post(
                "rerank", json.dumps({"query": TEXTS[9], "documents": texts}).encode(), priority
            ):
                for result in json.loads(answer)["results"]:
                    require(
                        abs(result["relevance_score"] - self.expected.scores[numbers[result["index"]]]) < 1e-4, texts
                    )
        else:
            number, streams = chance.randrange(len(CHATS)), chance.random() < 0.5
            request = {"messages": CHATS[number], "temperature": 0, "max_tokens": NEW_TOKENS, "stream": streams}
            if answer := await self.post("chat/completions", json.dumps(request).encode(), priority):
                require(text_of(answer) == self.expected.answers[number], (answer, self.expected.answers[number]))
        return answer is not None

    async def client(self, seed: int, end: float) -> None:
        chance = random.Random(seed)
        while time.monotonic() < end:
            try:
                if not await asyncio.wait_for(
                    self.ask(chance), chance.uniform(0, 3) if chance.random() < 0.2 else None
                ):
                    await asyncio.sleep(0.5)
            except TimeoutError:
                self.outcomes["disconnected"] += 1


def text_of(answer: bytes) -> str:
    if not answer.startswith(b"data: "):
        return json.loads(answer)["choices"][0]["message"]["content"]
    *events, last = (event.removeprefix(b"data: ") for event in answer.strip().split(b"\n\n"))
    require(last == b"[DONE]", last)
    return "".join(json.loads(event)["choices"][0]["delta"].get("content", "") for event in events)


async def check_overload(server: Server, expected: Reference, seconds: int) -> None:
    idle_bytes, before, end = server.metric("consort_live_bytes"), server.resident_mib(), time.monotonic() + seconds
    memory, health = [], []

    def watch() -> None:
        while (start := time.monotonic()) < end:
            require(server.health() in ("ok", "degraded"), "no device works")
            health.append(1000 * (time.monotonic() - start))
            memory.append(server.resident_mib())
            time.sleep(0.2)

    async with aiohttp.ClientSession(server.address, timeout=aiohttp.ClientTimeout()) as session:
        overload = Overload(session, expected)
        await asyncio.gather(asyncio.to_thread(watch), *(overload.client(seed, end) for seed in range(CLIENTS)))
    parts = [round(float(np.median(part))) for part in np.array_split(memory, 10)]
    print(f"outcomes: {dict(sorted(overload.outcomes.items()))}")
    print(
        f"texts set aside: {server.metric('consort_cache_set_aside_total'):.0f}; /health: {np.percentile(health, 99):.0f} ms at the 99th percentile"
    )
    print(f"resident MiB: {before:.0f} before; in each tenth of the run {parts}")
    require(server.metric("consort_replica_rebuilds_total") == 1, "the device was not lost and rebuilt once")
    for pause in [20, 60]:
        await asyncio.sleep(pause)
        print(f"{pause} s later: {server.resident_mib():.0f}")
    require(server.metric("consort_live_bytes") == idle_bytes, "tensors were left behind")
    require(server.resident_mib() < min(parts), "memory did not fall when the load ended")


def main() -> None:
    consort, seconds, expected = sys.argv[1], int(sys.argv[2]), reference()
    with serve(consort, CHAT_MODEL, EMBEDDER, RANKER, "--devices", "cpu", "--api-key", KEY) as server:
        check_clients(server, expected)
    flags = f"--devices cpu:0,cpu:1 --capacity {CAPACITY} --cache-size 32MB --timeout 120"
    flags += f" --lose-device-after {seconds // 3}"
    with serve(consort, CHAT_MODEL, EMBEDDER, RANKER, *flags.split()) as server:
        asyncio.run(check_overload(server, expected, seconds))


if __name__ == "__main__":
    main()
