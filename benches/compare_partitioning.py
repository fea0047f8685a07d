#!/usr/bin/env python3
"""Times `consort finetune --partition` and PyTorch's FSDP in turn, and prints their seconds a step and peak memory.

    compare_partitioning.py CONSORT [--rounds N] [--steps N] [--layers N] [--width N] [--tokens N] [PARTITION...]

Both train a random Llama with AdamW on the same rows, and their losses must agree. Consort has four CPU devices, each
under a memory budget if the run is partitioned. PyTorch has four processes that talk over gloo: `none` is
`DistributedDataParallel`, and `state` and `all` are `fully_shard`, without and with `reshard_after_forward`. The ratio
is Consort's median seconds a step over PyTorch's.

Memory is in multiples of the weights. Resident memory is the sum of the processes' peaks, from loading to the end, and
Consort's includes a checkpoint. PyTorch's includes four copies of Python and its libraries, which are also given alone.
The peak on Consort's fullest device comes from the trace of a run that is not timed. Needs Linux and transformers.
"""

import argparse
import json
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
TOKENIZER = ROOT / "tests/fixtures/models/tokenizers/bytes"
DEVICES, WARM_UP, TRACED_STEPS = 4, 2, 3
VOCABULARY, HEAD_WIDTH = 1024, 64
LEARNING_RATE, CLIP_NORM, TOLERANCE = 5e-5, 1.0, 1e-4
# Each device's memory budget, in multiples of the weights.
BUDGETS = {"none": None, "state": 2.25, "all": 1.5}
COLUMNS = [
    "`--partition`",
    "Consort's seconds",
    "PyTorch's seconds",
    "Ratio",
    "Budget",
    "Fullest device",
    "Consort resident",
    "PyTorch resident",
    "PyTorch before loading",
]


@dataclass
class Run:
    lines: list[dict[str, Any]]
    seconds_a_step: float
    resident_bytes: int


def write_inputs(folder: Path, options: argparse.Namespace) -> None:
    """Writes the model, the text, and the rows of tokens that Consort will cut the text into."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=options.width,
        intermediate_size=options.width * 10 // 3,
        num_hidden_layers=options.layers,
        num_attention_heads=options.width // HEAD_WIDTH,
        max_position_embeddings=options.tokens,
        use_cache=False,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    shutil.copytree(TOKENIZER, folder / "model", dirs_exist_ok=True)

    # A word has at least one token, so no run reaches a second epoch.
    count = options.steps * DEVICES * options.tokens
    text = " ".join(random.Random(0).choices((ROOT / "LICENSE-APACHE").read_text().split(), k=count))
    (folder / "text.txt").write_text(text)
    ids = transformers.PreTrainedTokenizerFast.from_pretrained(TOKENIZER).encode(text, add_special_tokens=False)
    torch.save(torch.tensor(ids[:count]).view(options.steps, DEVICES, 1, options.tokens), folder / "rows.pt")


def run_rank(folder: Path, store: Path, partition: str, rank: int) -> None:
    """One of PyTorch's processes. Rank 0 prints a line after each step, as `consort finetune --json` does."""
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from transformers import LlamaForCausalLM

    dist.init_process_group("gloo", store.as_uri(), timedelta(minutes=5), world_size=DEVICES, rank=rank)
    idle_bytes = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    dist.all_reduce(idle_bytes)

    model: Any = LlamaForCausalLM.from_pretrained(folder / "model", dtype=torch.float32).train()
    if partition == "none":
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        mesh = init_device_mesh("cpu", (DEVICES,))
        for block in model.model.layers:
            fully_shard(block, mesh=mesh, reshard_after_forward=partition == "all")
        fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0, fused=True)

    for step, rows in enumerate(torch.load(folder / "rows.pt")[:, rank], start=1):
        loss = model(input_ids=rows, labels=rows).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach() / DEVICES
        dist.all_reduce(mean)
        if rank == 0:
            print(json.dumps({"step": step, "loss": mean.item(), "idle_bytes": idle_bytes.item()}), flush=True)
    dist.destroy_process_group()


def measure(commands: list[list[Any]], variables: dict[str, str], steps: int) -> Run:
    """Runs the commands together, and times the first one's lines."""
    with tempfile.TemporaryFile() as errors, ExitStack() as stack:
        processes = []
        for command in commands:
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=os.environ | variables)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        assert processes[0].stdout
        arrivals = [(time.perf_counter(), line) for line in processes[0].stdout if line.startswith(b'{"step"')]
        resident_bytes = 0
        for process in processes:
            _, status, usage = os.wait4(process.pid, 0)
            if status or len(arrivals) != steps:
                errors.seek(0)
                sys.exit(f"{process.args!r} failed after {len(arrivals)} of {steps} steps:\n{errors.read().decode()}")
            resident_bytes += usage.ru_maxrss * 1024
    # Consort runs a step ahead, and its last step ends with a checkpoint, so the last two lines are left out.
    gaps = [end - start for (start, _), (end, _) in pairwise(arrivals[WARM_UP - 1 : -2])]
    return Run([json.loads(line) for _, line in arrivals], statistics.median(gaps or [0]), resident_bytes)


def weight_bytes(folder: Path) -> int:
    return (folder / "model/model.safetensors").stat().st_size


def run_consort(folder: Path, options: argparse.Namespace, partition: str, steps: int, *flags: Any) -> Run:
    variables = {"CONSORT_THREADS": str(options.cores)}
    if budget := BUDGETS[partition]:
        variables["CONSORT_MEMORY_BUDGET"] = str(int(budget * weight_bytes(folder)))
    with tempfile.TemporaryDirectory(dir=folder) as out:
        command = [options.consort, "finetune", folder / "model", "--data", folder / "text.txt", "--out", out]
        command += ["--devices", ",".join(f"cpu:{index}" for index in range(DEVICES)), "--partition", partition]
        command += ["--steps", str(steps), "--batch-size", str(DEVICES), "--context", str(options.tokens)]
        command += ["--lr", str(LEARNING_RATE), "--schedule", "constant", "--clip-norm", str(CLIP_NORM)]
        return measure([[*command, "--json", "--no-shuffle", "--no-dropout", *flags]], variables, steps)


def run_pytorch(folder: Path, options: argparse.Namespace, partition: str) -> Run:
    variables = {"OMP_NUM_THREADS": str(max(1, options.cores // DEVICES)), "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory(dir=folder) as meeting:
        command = [sys.executable, __file__, "--rank", folder, Path(meeting) / "store", partition]
        return measure([[*command, str(rank)] for rank in range(DEVICES)], variables, options.steps)


def fullest_device_bytes(folder: Path, options: argparse.Namespace, partition: str) -> int:
    trace = folder / f"{partition}.json"
    run_consort(folder, options, partition, TRACED_STEPS, "--trace", trace)
    profile = json.loads(subprocess.check_output([options.consort, "profile", trace, "--json"]))
    if profile["dropped"]:
        sys.exit(f"the trace of `{partition}` dropped {profile['dropped']} records, so its peak may be too low")
    return max(device["peak_bytes"] for device in profile["devices"])


def require_same_losses(partition: str, ours: Run, theirs: Run) -> None:
    losses = [[line["loss"] for line in run.lines] for run in (ours, theirs)]
    if not all(a is not None and abs(a - b) < TOLERANCE for a, b in zip(*losses, strict=True)):
        sys.exit(f"the losses of `{partition}` differ:\nConsort {losses[0]}\nPyTorch {losses[1]}")


def compare(folder: Path, options: argparse.Namespace, partition: str) -> list[str]:
    """The cells of the partition's row."""
    ours, theirs = [], []
    for _ in range(options.rounds):
        ours.append(run_consort(folder, options, partition, options.steps))
        theirs.append(run_pytorch(folder, options, partition))
        require_same_losses(partition, ours[-1], theirs[-1])
    seconds, their_seconds = (statistics.median(run.seconds_a_step for run in runs) for runs in (ours, theirs))
    memory = [
        fullest_device_bytes(folder, options, partition),
        statistics.median(run.resident_bytes for run in ours),
        statistics.median(run.resident_bytes for run in theirs),
        statistics.median(run.lines[0]["idle_bytes"] for run in theirs),
    ]
    cells = [f"`{partition}`", f"{seconds:.3f}", f"{their_seconds:.3f}", f"{seconds / their_seconds:.2f}"]
    return [*cells, str(BUDGETS[partition]), *(f"{size / weight_bytes(folder):.2f}" for size in memory)]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("consort")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--width", type=int, default=384, help=f"the hidden size, a multiple of {HEAD_WIDTH}")
    parser.add_argument("--tokens", type=int, default=16, help="the length of the one row that each device takes")
    parser.add_argument("partitions", nargs="*", help=f"any of {', '.join(BUDGETS)}; by default each")
    options = parser.parse_intermixed_args()
    for name, least in {"rounds": 1, "steps": WARM_UP + 3, "layers": 1, "width": HEAD_WIDTH, "tokens": 2}.items():
        if getattr(options, name) < least:
            parser.error(f"--{name} must be at least {least}")
    if options.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}")
    if not set(options.partitions) <= set(BUDGETS):
        parser.error(f"the partitions are {', '.join(BUDGETS)}")
    options.cores = len(os.sched_getaffinity(0))
    return options


def main() -> None:
    if sys.argv[1:2] == ["--rank"]:
        run_rank(Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4], int(sys.argv[5]))
        return
    options = parse_options()
    with tempfile.TemporaryDirectory() as work:
        folder = Path(work)
        # A child's peak memory starts from its parent's, so this process must not import PyTorch.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_inputs, folder, options).result()
        mebibytes = weight_bytes(folder) / 2**20
        print(f"{mebibytes:.0f} MiB of weights, {options.tokens} tokens a device, {options.cores} cores\n")
        print("| " + " | ".join(COLUMNS) + " |\n" + "| --- " * len(COLUMNS) + "|", flush=True)
        for partition in options.partitions or BUDGETS:
            print("| " + " | ".join(compare(folder, options, partition)) + " |", flush=True)


if __name__ == "__main__":
    main()
