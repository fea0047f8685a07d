#!/usr/bin/env python3
"""Runs models of real sizes on a GPU through the command, and compares the results with their peers' on the CPU.

    check_gpu_models.py CONSORT DEVICE [--small]

The weights are random, so no hub is needed. `generate` and `serve` must give the tokens of transformers, `finetune` the
losses of its `Trainer`, and `run` the outputs of onnxruntime. `--small` keeps two layers of each model, so that
the script itself can be tried with the device `cpu:1`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tokenizers
import torch
import torchvision
import transformers

import check_onnx
from models import reference
from onnx_models import pretrained
from onnx_models.export import decoder, encoder, on_images
from onnx_models.networks import randomize_norms
from serving import WORDS, require, serve, words

DATA = Path(__file__).parent.parent / "tests/fixtures/models/data"
TOLERANCE = 1e-4
NEW_TOKENS = 24
# SmolLM2-135M's sizes. The weights are larger than the default, or else every prompt would repeat one token.
LLAMA: dict[str, Any] = {
    "vocab_size": 49_152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "initializer_range": 0.04,
}


def command(*arguments: Any) -> list[dict[str, Any]]:
    done = subprocess.run([*map(str, arguments), "--json"], capture_output=True, text=True, check=False)
    require(done.returncode == 0, done.stderr)
    return [json.loads(line) for line in done.stdout.splitlines()]


def save(model: Any, folder: Path) -> str:
    """With a tokenizer of whole words, in which every token has a text of its own."""
    known = ["<unk>", "<s>", "</s>", *sorted(set(WORDS))]
    vocabulary = known + [f"word{number}" for number in range(len(known), model.config.vocab_size)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(vocabulary)}, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "pad_token": "<unk>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


def check_generation(consort: str, device: str, source: str) -> None:
    model, tokenizer = reference.load("CausalLM", source), reference.tokenizer_of(source)
    prompts = [words(97 * number, length) for number, length in enumerate([1, 7, 16, 33, 64, 100, 257, 600])]
    expected = []
    for prompt in prompts:
        ids = torch.tensor([tokenizer.encode(prompt)])
        expected.append(model.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False)[0, ids.shape[1] :].tolist())
    [answer] = command(consort, "generate", source, "--prompt", prompts[3], "--tokens", NEW_TOKENS, "--device", device)
    require(answer["tokens"] == expected[3], f"generate gave {answer['tokens']}, not {expected[3]}")

    with serve(consort, source, "--devices", device) as server, ThreadPoolExecutor(len(prompts)) as users:

        def complete(prompt: str) -> list[int]:
            body = {"model": source, "prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0}
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(f"{server.address}/v1/completions", json.dumps(body).encode(), headers)
            with urllib.request.urlopen(request) as response:
                return tokenizer.encode(json.load(response)["choices"][0]["text"])

        served = list(users.map(complete, prompts))
    require(served == expected, f"serve gave {served}, not {expected}")
    print(f"generate, and serve for {len(prompts)} users at once, give the tokens of transformers", flush=True)


def check_finetuning(consort: str, device: str, source: str, task: str, data: str, flags: dict[str, Any]) -> None:
    flags = flags | {"steps": 4, "batch-size": 4}
    expected = reference.train(reference.load(task, source), source, DATA / data, flags)
    for setup in [{"devices": device}, {"devices": f"{device},cpu", "partition": "all"}]:
        with tempfile.TemporaryDirectory() as out:
            arguments = reference.arguments(flags | setup)
            steps = command(consort, "finetune", source, "--data", DATA / data, "--out", out, *arguments)
        gap = max(abs(step["loss"] - loss) for step, loss in zip(steps, expected, strict=True))
        require(gap < TOLERANCE, f"finetune {task} {setup} gave {steps}, not {expected}")
        print(f"finetune {task} {setup}: the losses are within {gap:.1e} of the Trainer's", flush=True)


def check_exports(consort: str, device: str, llama: Any, layers: int | None, folder: Path) -> None:
    bert = transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers or 12))
    resnet = randomize_norms(torchvision.models.resnet18() if layers else torchvision.models.resnet50())
    steps = pretrained.steps(49_000, llama.config.num_hidden_layers, 3, 64)
    cases = {
        "bert": pretrained.exported(lambda: encoder(bert, pretrained.sentences(), ["last_hidden_state"]), "dynamo"),
        "resnet": pretrained.exported(lambda: on_images(resnet, pretrained.photos()), "torchscript"),
        "llama": pretrained.exported(lambda: decoder(llama, steps), "dynamo"),
    }
    for name in ["unet-torchscript", "lstm-torchscript", "gru-torchscript", "spectrogram-torchscript"]:
        cases[name] = pretrained.CASES[name]
    for name, write in cases.items():
        (folder / name).mkdir()
        write(folder / name)
        verdict, cause = check_onnx.check(consort, folder / name, device)
        require(verdict == "passed", f"run {name}: {cause}")
        print(f"run {name} gives the outputs of onnxruntime", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("consort")
    parser.add_argument("device")
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    layers = 2 if options.small else None
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers or 30, **LLAMA))
    labels = dict(enumerate(["red", "green", "blue"]))
    config = transformers.DistilBertConfig(n_layers=layers or 6, id2label=labels)
    config.label2id = {name: number for number, name in labels.items()}
    classifier = transformers.DistilBertForSequenceClassification(config)
    target = (options.consort, options.device)
    failures = []
    with tempfile.TemporaryDirectory() as scratch:
        llama_files, classifier_files = save(llama, Path(scratch, "lm")), save(classifier, Path(scratch, "classifier"))
        for check in [
            lambda: check_generation(*target, llama_files),
            lambda: check_finetuning(*target, llama_files, "CausalLM", "text.txt", {"context": 24}),
            lambda: check_finetuning(*target, classifier_files, "SequenceClassification", "classes.csv", {}),
            lambda: check_exports(*target, llama, layers, Path(scratch)),
        ]:
            # Time on a GPU is scarce, so one failure does not hide the next.
            try:
                check()
            except Exception as error:  # noqa: BLE001
                failures.append(f"FAILED: {error!r:.1500}")
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
