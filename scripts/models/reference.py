"""What transformers and sentence-transformers give for a model: its outputs, and its losses under `Trainer`."""

import csv
import json
import tempfile
from pathlib import Path
from typing import Any

import sentence_transformers
import torch
import transformers
from PIL import Image

Example = dict[str, Any]
IGNORED = -100
# Logits are compared at so many places, spread over all of them.
SAMPLES = 48


def sampled(values: torch.Tensor) -> list[float]:
    values = values.flatten()
    return [float(f"{value:.7g}") for value in values[:: max(1, len(values) // SAMPLES) | 1].tolist()]


def load(task: str, source: str, **settings: Any) -> Any:
    return getattr(transformers, f"AutoModelFor{task}").from_pretrained(source, dtype=torch.float32, **settings)


def tokenizer_of(source: str) -> Any:
    """For some families `AutoTokenizer` builds a pipeline of its own, in place of the one in the model's file."""
    family = transformers.AutoTokenizer.from_pretrained(source)
    if not (Path(source) / "tokenizer.json").exists():
        return family
    defaults = {"pad_token": family.pad_token, "model_input_names": family.model_input_names}
    return transformers.PreTrainedTokenizerFast.from_pretrained(source, **defaults)


@torch.no_grad()
def language(model: Any, tokenizer: Any, texts: list[str], tokens: int) -> Example:
    ids = [tokenizer.encode(text) for text in texts]
    new = model.generate(torch.tensor(ids[:1]), max_new_tokens=tokens, do_sample=False)[0, len(ids[0]) :].tolist()
    return {
        "texts": texts,
        "ids": ids,
        "logits": [sampled(model(torch.tensor([row])).logits) for row in ids],
        "max_tokens": tokens,
        "tokens": new,
        "text": tokenizer.decode(new, skip_special_tokens=True),
    }


@torch.no_grad()
def classifier(source: str, texts: list[str], pairs: list[str] | None) -> Example:
    inputs = tokenizer_of(source)(texts, pairs, padding=True, truncation=True, return_tensors="pt")
    logits = load("SequenceClassification", source)(**inputs).logits
    case = {"texts": texts, "pairs": pairs, "logits": sampled(logits)}
    if pairs and logits.shape[1] == 1:
        scores = sentence_transformers.CrossEncoder(source, model_kwargs={"dtype": torch.float32})
        case["scores"] = sampled(scores.predict(list(zip(texts, pairs, strict=True)), convert_to_tensor=True))
    return case


def embedder(source: str, texts: list[str], prompt: str | None = None) -> Example:
    model = sentence_transformers.SentenceTransformer(source, model_kwargs={"dtype": torch.float32})
    vectors = model.encode(texts, prompt_name=prompt, convert_to_tensor=True)
    return {"texts": texts, "prompt": prompt, "dimensions": vectors.shape[1], "vectors": sampled(vectors)}


def pixels(source: str, paths: list[Path]) -> torch.Tensor:
    processor = transformers.AutoImageProcessor.from_pretrained(source)
    return processor([Image.open(path).convert("RGB") for path in paths], return_tensors="pt").pixel_values


@torch.no_grad()
def images(source: str, paths: list[Path]) -> Example:
    values = pixels(source, paths)
    return {"pixels": sampled(values), "logits": sampled(load("ImageClassification", source)(values).logits)}


def language_examples(tokenizer: Any, data: Path, context: int) -> list[Example]:
    if data.suffix != ".jsonl":
        ids = tokenizer.encode(data.read_text(), add_special_tokens=False)
        rows = [ids[start : start + context] for start in range(0, len(ids) - context + 1, context)]
        return [{"input_ids": row, "labels": row} for row in rows]
    examples = []
    for row in map(json.loads, data.read_text().splitlines()):
        if messages := row.get("messages"):
            ids = tokenizer.apply_chat_template(messages)["input_ids"]
            labels = [IGNORED] * len(ids)
            for turn in (turn for turn, message in enumerate(messages) if message["role"] == "assistant"):
                start = len(tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"])
                end = len(tokenizer.apply_chat_template(messages[: turn + 1])["input_ids"])
                labels[start:end] = ids[start:end]
        else:
            prompt = row.get("prompt", "")
            ids = [*tokenizer.encode(prompt + row.get("completion", row.get("text"))), tokenizer.eos_token_id]
            given = len(tokenizer.encode(prompt))
            labels = [IGNORED] * given + ids[given:]
        examples.append({"input_ids": ids, "labels": labels})
    return examples


def examples_of(source: str, config: Any, data: Path, context: int) -> tuple[list[Example], Any]:
    """The examples in the order of the files, and what makes a batch of them."""
    if data.is_dir():
        paths = sorted(data.glob("*/*"))
        values = pixels(source, paths)
        labels = [config.label2id[path.parent.name] for path in paths]
        return [{"pixel_values": x, "label": y} for x, y in zip(values, labels, strict=True)], None
    tokenizer = tokenizer_of(source)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "right"
    if data.suffix != ".csv":
        return language_examples(tokenizer, data, context), transformers.DataCollatorForSeq2Seq(tokenizer)
    examples = []
    with data.open(newline="") as file:
        for row in csv.DictReader(file):
            label = float(row["label"]) if config.num_labels == 1 else config.label2id[row["label"]]
            examples.append({**tokenizer(row["text"], row.get("text_pair"), truncation=True), "label": label})
    return examples, transformers.DataCollatorWithPadding(tokenizer)


class Recorder(transformers.Trainer):
    """Takes the examples in order, with no dropout, and keeps each step's loss."""

    losses: list[float]
    freezes_batch_norm = False

    def _get_train_sampler(self, *_: Any) -> Any:
        return torch.utils.data.SequentialSampler(self.train_dataset)

    def compute_loss(self, model: Any, inputs: Any, **_: Any) -> Any:
        """The model's own mean loss. For GPT-2, `Trainer` would divide by the tokens before they are shifted."""
        model.eval()
        for module in model.modules():
            module.training = isinstance(module, torch.nn.BatchNorm2d) and not self.freezes_batch_norm
        loss = model(**inputs).loss
        self.losses.append(loss.item())
        return loss


def train(model: Any, source: str, data: Path, flags: dict[str, Any]) -> list[float]:
    """The losses of `Trainer`, given flags of `consort finetune`. What they leave out is its default."""
    names = {
        "steps": "max_steps",
        "batch-size": "per_device_train_batch_size",
        "lr": "learning_rate",
        "schedule": "lr_scheduler_type",
        "warmup": "warmup_steps",
        "weight-decay": "weight_decay",
        "clip-norm": "max_grad_norm",
    }
    examples, collate = examples_of(source, model.config, data, flags.get("context", 0))
    with tempfile.TemporaryDirectory() as folder:
        settings = {names[flag]: value for flag, value in flags.items() if flag in names}
        quiet: dict[str, Any] = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        trainer = Recorder(model, transformers.TrainingArguments(folder, **quiet, **settings), collate, examples)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.losses = []
        trainer.freezes_batch_norm = "freeze-batch-norm" in flags
        trainer.train()
    return trainer.losses


def arguments(flags: dict[str, Any]) -> list[str]:
    words = [[f"--{flag}"] if value is True else [f"--{flag}", str(value)] for flag, value in flags.items()]
    return [word for flag in words for word in flag] + ["--no-shuffle", "--no-dropout"]
