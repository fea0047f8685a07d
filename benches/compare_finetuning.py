#!/usr/bin/env python3
"""Times `consort finetune` and transformers' `Trainer` in turn, and prints their samples a second and peak memory.

    compare_finetuning.py CONSORT [--rounds N] [--steps N] [WORKLOAD...]

Both take the same rows in the same order, in batches of 8, in f32, with the models' dropout. A rate covers the steps
after the second, with the making of their batches. Needs transformers, peft, accelerate, torchvision and the hub.
"""

import argparse
import csv
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

BATCH, WARM_UP, RANK, CONTEXT = 8, 2, 8, 128
WORDS = (Path(__file__).parent.parent / "LICENSE-APACHE").read_text().split()
DISTILBERT, SMOLLM = "distilbert/distilbert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"
# The model, the data and the flags. In the `-full` workloads every row fills the context, so there is no padding to spare.
WORKLOADS = {
    "distilbert": (DISTILBERT, "sentences.csv", f"--context {CONTEXT}"),
    "distilbert-full": (DISTILBERT, "paragraphs.csv", f"--context {CONTEXT}"),
    "smollm2-lora": (SMOLLM, "chats.jsonl", f"--lora {RANK}"),
    "smollm2-lora-full": (SMOLLM, "text.txt", f"--lora {RANK} --context {CONTEXT}"),
    "resnet18": ("microsoft/resnet-18", "images", ""),
}


def write_data(folder: Path, rows: int) -> None:
    from PIL import Image

    draws = random.Random(0)

    def words(least: int, most: int) -> str:
        return " ".join(WORDS[draws.randrange(len(WORDS) - most) :][: draws.randint(least, most)])

    for name, lengths in [("sentences.csv", (10, 90)), ("paragraphs.csv", (150, 150))]:
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows([["text", "label"], *([words(*lengths), row % 2] for row in range(rows))])
    turns = [[("user", words(5, 30)), ("assistant", words(10, 60))] for _ in range(rows)]
    chats = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    (folder / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    (folder / "text.txt").write_text(" ".join(words(150, 150) for _ in range(rows)))
    for row in range(rows):
        path = folder / "images" / f"class{row % 2}" / f"{row}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.frombytes("RGB", (50, 38), draws.randbytes(50 * 38 * 3)).resize((500, 375)).save(path)


def run_trainer(workload: str, folder: Path, steps: int) -> None:
    """Prints a line after each step, as `consort finetune --json` does."""
    sys.path.insert(0, str(Path(__file__).parent.parent / "scripts"))
    import torch
    import transformers
    from PIL import Image

    from models import reference

    name, data, _ = WORKLOADS[workload]
    examples: list[Any]
    collate: Any
    if name == SMOLLM:
        import peft

        adapter = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(reference.load("CausalLM", name), adapter)
        examples, collate = reference.examples_of(name, model.config, folder / data, CONTEXT)
    elif name == DISTILBERT:
        model = reference.load("SequenceClassification", name)
        tokenizer = reference.tokenizer_of(name)
        rows = csv.DictReader((folder / data).read_text().splitlines())
        examples = [
            {**tokenizer(x["text"], truncation=True, max_length=CONTEXT), "label": int(x["label"])} for x in rows
        ]
        collate = transformers.DataCollatorWithPadding(tokenizer)
    else:
        model = reference.load("ImageClassification", name, num_labels=2, ignore_mismatched_sizes=True)
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        examples = sorted((folder / data).glob("*/*"))

        def collate(paths: list[Path]) -> Any:
            labels = torch.tensor([int(path.parent.name[-1]) for path in paths])
            return {**processor([Image.open(path) for path in paths], return_tensors="pt"), "labels": labels}

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_: Any) -> Any:
            return torch.utils.data.SequentialSampler(self.train_dataset)

    class Printer(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            print('{"step": 0}', flush=True)

    settings: dict[str, Any] = {"save_strategy": "no", "disable_tqdm": True, "remove_unused_columns": False}
    arguments = transformers.TrainingArguments(str(folder / "trainer"), max_steps=steps, use_cpu=True, **settings)
    InOrder(model, arguments, collate, examples, callbacks=[Printer()]).train()


def measure(command: list[Any], steps: int) -> tuple[float, float]:
    """Samples a second, and the process's peak memory in GB. The last step is left out, since a checkpoint follows it."""
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as process,
    ):
        assert process.stdout
        ends = [time.perf_counter() for line in process.stdout if line.startswith(b'{"step"')]
        _, status, usage = os.wait4(process.pid, 0)
        if status or len(ends) != steps:
            errors.seek(0)
            sys.exit(f"{command} failed:\n{errors.read().decode()}")
    timed = ends[WARM_UP - 1 : -2]
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return BATCH * (len(timed) - 1) / (timed[-1] - timed[0]), peak / 1e9


def main() -> None:
    if sys.argv[1] == "--trainer":
        run_trainer(sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("consort")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("workloads", nargs="*")
    options = parser.parse_intermixed_args()
    print("| Workload | Consort | `Trainer` | Ratio | Consort's GB | `Trainer`'s GB |\n" + "| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as work:
        folder = Path(work)
        write_data(folder, BATCH * options.steps)
        for workload in options.workloads or WORKLOADS:
            name, data, flags = WORKLOADS[workload]
            rounds = []
            for _ in range(options.rounds):
                with tempfile.TemporaryDirectory() as out:
                    ours = [options.consort, "finetune", name, "--data", folder / data, "--out", out, *flags.split()]
                    ours += ["--steps", str(options.steps), "--devices", "cpu", "--no-shuffle", "--json"]
                    theirs = [sys.executable, __file__, "--trainer", workload, folder, str(options.steps)]
                    rounds.append([*measure(ours, options.steps), *measure(theirs, options.steps)])
            rate, peak, their_rate, their_peak = map(statistics.median, zip(*rounds, strict=True))
            figures = [rate, their_rate, rate / their_rate, peak, their_peak]
            print(f"| `{workload}` | " + " | ".join(f"{figure:.2f}" for figure in figures) + " |", flush=True)


if __name__ == "__main__":
    main()
