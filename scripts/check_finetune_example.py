"""Checks examples/finetune.rs against PyTorch: its first five losses, and that transformers loads what it writes.

    python scripts/check_finetune_example.py target/release/examples/finetune [MODEL]

Needs torch and transformers. Without MODEL, it makes a tiny random GPT-2, and downloads nothing.
"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

TEXT = Path(__file__).parent.parent / "LICENSE-APACHE"
STEPS, ROWS, CONTEXT, WARMUP, RATE = 5, 3, 32, 2, 3e-4


def make_tiny(folder: Path) -> str:
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=400, n_positions=64, n_embd=48, n_layer=2, n_head=4, initializer_range=0.2)
    GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train([str(TEXT)], vocab_size=400, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


def rate_factor(done: int) -> float:
    if done < WARMUP:
        return (done + 1) / WARMUP
    return 0.1 + 0.45 * (1 + math.cos(math.pi * (done - WARMUP) / (STEPS - WARMUP)))


def reference(name: str, batches: torch.Tensor) -> list[float]:
    """The loss of each step, and then the trained model's loss on the next batch, all in float64."""
    model = AutoModelForCausalLM.from_pretrained(name).eval().double()
    groups = [
        {"params": [param for param in model.parameters() if (param.dim() == 2) == decays], "weight_decay": decay}
        for decays, decay in [(True, 0.01), (False, 0.0)]
    ]
    optimizer = torch.optim.AdamW(groups, RATE)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor)
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    with tempfile.TemporaryDirectory() as work:
        name = sys.argv[2] if len(sys.argv) > 2 else make_tiny(Path(work) / "tiny")
        out = Path(work) / "out"
        flags = f"--steps {STEPS} --batch-size {ROWS} --context {CONTEXT} --warmup {WARMUP} --lr {RATE}".split()
        flags += ["--devices", "cpu:0,cpu:1", "--no-shuffle", "--no-dropout", "--json"]
        printed = subprocess.check_output([sys.argv[1], TEXT, "--model", name, "--out", out, *flags])
        ours = [json.loads(line)["loss"] for line in printed.splitlines()]

        tokens = AutoTokenizer.from_pretrained(out)(TEXT.read_text())["input_ids"]
        batches = torch.tensor(tokens[: (STEPS + 1) * ROWS * CONTEXT]).view(-1, ROWS, CONTEXT)
        written, loading = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
        if any(loading.values()):
            sys.exit(f"transformers did not load it cleanly: {loading}")
        ours.append(written.eval()(batches[-1], labels=batches[-1]).loss.item())
        theirs = reference(name, batches)

    gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    print(f"ours    {ours}\nPyTorch {theirs}\nlargest difference {gap:.1e}")
    sys.exit(0 if gap < 1e-3 else 1)


if __name__ == "__main__":
    main()
