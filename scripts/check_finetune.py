"""Checks that transformers and PEFT load what `consort finetune` saves, and that it is the model that was trained.

    python scripts/check_finetune.py target/release/consort [--hub]

Each tiny model of tests/fixtures/models is trained whole, with an adapter, and with a new head. With --hub, models of the
hub are, and their first losses are also compared with those of transformers' `Trainer`, on one device and on three.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from make_models import DATA, FIXTURES, RUNS, assemble
from models import reference, tiny
from models.tiny import MODELS

TOLERANCE = 1e-4
HUB: list[tuple[str, str, str, dict[str, Any]]] = [
    ("distilbert/distilgpt2", tiny.LM, "text.txt", {"context": 24}),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", tiny.LM, "chats.jsonl", {}),
    ("distilbert/distilbert-base-uncased", tiny.CLASSIFIER, "classes.csv", {}),
    ("google-bert/bert-base-uncased", tiny.CLASSIFIER, "classes.csv", {}),
    ("FacebookAI/roberta-base", tiny.CLASSIFIER, "classes.csv", {}),
    ("sentence-transformers/all-mpnet-base-v2", tiny.CLASSIFIER, "classes.csv", {}),
    ("cross-encoder/ms-marco-MiniLM-L6-v2", tiny.CLASSIFIER, "pairs.csv", {}),
    # At the default rate, rounding flips ReLUs, and PyTorch's own losses with and without oneDNN part by up to 9e-4.
    ("microsoft/resnet-18", tiny.IMAGES, "images", {"freeze-batch-norm": True, "lr": 2e-6}),
    ("timm/resnet18.a1_in1k", tiny.IMAGES, "images", {"lr": 2e-6}),
    ("google/vit-base-patch16-224", tiny.IMAGES, "images", {}),
]


def finetune(source: str, data: str, out: Path, flags: dict[str, Any]) -> list[dict[str, Any]]:
    command: list[Any] = [sys.argv[1], "finetune", source, "--data", DATA / data, "--out", out, "--json"]
    done = subprocess.run([*command, *reference.arguments(flags)], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return [json.loads(line) for line in done.stdout.splitlines()]


def require_close(what: str, ours: list[float], theirs: list[float]) -> None:
    gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    print(f"{gap:.1e} {what}", flush=True)
    if not gap < TOLERANCE:
        sys.exit(f"ours   {ours}\ntheirs {theirs}")


def load_saved(out: Path, task: str) -> Any:
    if not (out / "adapter_config.json").exists():
        model, report = reference.load(task, str(out), output_loading_info=True)
        if any(report.values()):
            sys.exit(f"transformers did not load {out} cleanly: {report}")
        return model
    settings: dict[str, Any] = {}
    if (out / "labels.json").exists():
        labels = dict(enumerate(json.loads((out / "labels.json").read_text())["labels"]))
        settings = {"id2label": labels, "label2id": {name: id for id, name in labels.items()}}
    base = peft.PeftConfig.from_pretrained(str(out)).base_model_name_or_path
    return peft.PeftModel.from_pretrained(
        reference.load(task, base, ignore_mismatched_sizes=True, **settings), str(out)
    )


def check_saved(name: str, source: str, task: str, data: str, flags: dict[str, Any]) -> None:
    """The loss of the saved model on all the data is the last validation's."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        lines = finetune(source, data, out, {"steps": 2, "validation": DATA / data, "devices": "cpu"} | flags)
        model = load_saved(out, task).eval()
        examples, collate = reference.examples_of(folder, model.config, DATA / data, flags.get("context", 0))
        with torch.no_grad():
            loss = model(**(collate or transformers.default_data_collator)(examples)).loss.item()
    require_close(f"saved {name} {flags}", [lines[-1]["validation_loss"]], [loss])


def check_tiny() -> None:
    for name, data, flags in RUNS:
        model_type, task, tokenizer, _ = MODELS[name]
        variants: list[dict[str, Any]] = [{"new-head": True}] if task != tiny.LM else [{}]
        if model_type != "resnet":
            variants += [variants[0] | {"lora": 2}, {"lora": 2, "lora-alpha": 3, "merge": True}]
        with tempfile.TemporaryDirectory() as folder:
            folders = [name] + [f"tokenizers/{tokenizer}"] * bool(tokenizer)
            source = assemble(Path(folder), {"folders": folders, "changes": {}})
            for variant in variants:
                check_saved(name, source, task, data, flags | variant | {"lr": 1e-2})
    for path in sorted(FIXTURES.glob("gguf/*")):
        check_saved(path.name, str(path), tiny.LM, "chats.jsonl", {"lr": 1e-2})


def check_hub() -> None:
    for name, task, data, flags in HUB:
        flags = flags | {"steps": 4, "batch-size": 4}
        with tempfile.TemporaryDirectory() as folder:
            # A new head is random, so both start from the model as it is saved before the first step.
            start = Path(folder) / "start"
            finetune(name, data, start, flags | {"steps": 0})
            theirs = reference.train(load_saved(start, task), str(start), DATA / data, flags)
            has_batch_norm = "resnet" in name and "freeze-batch-norm" not in flags
            for devices in ["cpu"] if has_batch_norm else ["cpu", "cpu:0,cpu:1,cpu:2"]:
                with tempfile.TemporaryDirectory() as out:
                    lines = finetune(name, data, Path(out), flags | {"devices": devices})
                require_close(f"{name} on {devices}", [line["loss"] for line in lines], theirs)
        if "resnet" not in name:
            check_saved(name, name, task, data, flags | {"lora": 4, "lr": 1e-3, "steps": 2})


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    check_hub() if "--hub" in sys.argv[2:] else check_tiny()
