"""Writes the cases of tests/models: models, and what transformers and sentence-transformers give for them.

    python scripts/make_models.py                 Tiny random models, in tests/fixtures/models
    python scripts/make_models.py --hub FILE      Cases for models on the hub, which CONSORT_MODEL_CASES then names

A case's model is a name on the hub, or a copy of some of the fixtures' folders with changes to their JSON files.
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from models import reference, tiny
from models.reference import Example
from models.tiny import MODELS, sentence

FIXTURES = Path(__file__).parent.parent / "tests/fixtures/models"
DATA = FIXTURES / "data"
TEXTS = [" ".join(tiny.WORDS[20:28]), "Héllo <pad> wörld", "a"]
LONG = " ".join(tiny.WORDS[100:160])
PAIRS = [sentence(3), LONG[:90], "b"]
# What the tiny models are fine-tuned with. The rate is high, so that a wrong gradient shows.
TRAINING = {"steps": 5, "batch-size": 4, "lr": 2e-3}


def assemble(folder: Path, case: Example) -> str:
    """A change's keys replace those of the file, and null removes one."""
    for name in case["folders"]:
        shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True)
    for name, change in case["changes"].items():
        if (folder / name).exists() and isinstance(change, dict):
            whole = json.loads((folder / name).read_text()) | change
            change = {key: value for key, value in whole.items() if key not in change or value is not None}
        tiny.write_json(folder / name, change)
    return str(folder)


def case_of(kind: str, model: str, expect: Callable[[str], Example], **changes: Any) -> Example:
    folders = [model] + [f"tokenizers/{name}" for name in [MODELS[model][2]] if name] + changes.pop("folders", [])
    files = {name.replace("__", "/") + ".json": change for name, change in changes.items()}
    case = {"kind": kind, "folders": folders, "changes": files}
    with tempfile.TemporaryDirectory() as folder:
        return case | expect(assemble(Path(folder), case))


def language(source: str) -> Example:
    return reference.language(reference.load(tiny.LM, source), reference.tokenizer_of(source), TEXTS, 24)


def language_cases() -> list[Example]:
    def rope(**parameters: Any) -> Example:
        return {"rope_parameters": None, "rope_scaling": parameters, "rope_theta": 100.0}

    def unbatched(source: str) -> Example:
        return reference.language(reference.load(tiny.LM, source), reference.tokenizer_of(source), TEXTS[:1], 1)

    def growing(source: str) -> Example:
        """transformers keeps the longest text's frequencies, so the logits are a new model's."""
        return language(source) | {key: unbatched(source)[key] for key in ["texts", "ids", "logits"]}

    sliding = {"use_sliding_window": True, "sliding_window": 5, "layer_types": None}
    trained = {"original_max_position_embeddings": 32}
    variants: list[tuple[str, Example]] = [
        *((name, {}) for name, (_, task, *_) in MODELS.items() if task == tiny.LM),
        ("gpt2", {"scale_attn_weights": False, "activation_function": "relu", "layer_norm_epsilon": 0.01}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "quick_gelu"}),
        ("llama", {"rms_norm_eps": None, "hidden_act": "gelu", "head_dim": None}),
        ("llama", rope(type="linear", factor=4.0)),
        ("llama", rope(rope_type="yarn", factor=5.0, **trained)),
        ("llama", rope(rope_type="yarn", factor=5.0, mscale=0.7, mscale_all_dim=1.2, beta_fast=4, truncate=False)),
        ("llama", rope(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **trained)),
        ("llama-biases", {"tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 2}),
        ("qwen2", {"use_sliding_window": None, "sliding_window": 5, "max_window_layers": 0, "layer_types": None}),
        ("qwen2", sliding | {"max_window_layers": 1}),
        ("qwen3", sliding | {"layer_types": ["sliding_attention", "full_attention"]}),
    ]
    cases = [case_of("language", name, language, config=config) for name, config in variants]
    dynamic = rope(rope_type="dynamic", factor=3.0) | {"max_position_embeddings": 16}
    cases.append(case_of("language", "llama", growing, config=dynamic))

    plain = next(case for case in cases if case["folders"][0] == "qwen3")["tokens"]
    for ends, settings in [
        (plain[1], {"eos_token_id": [plain[6]]}),
        (plain[1], {"repetition_penalty": 1.8}),
        (2, {"no_repeat_ngram_size": 1, "suppress_tokens": plain[:1]}),
        (2, {"eos_token_id": plain[1], "min_new_tokens": 4}),
    ]:
        cases.append(case_of("language", "qwen3", language, config={"eos_token_id": ends}, generation_config=settings))
    return cases


def gguf_cases() -> list[Example]:
    (FIXTURES / "gguf").mkdir()
    cases = []
    linear = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}}
    for name, model, config, metadata in [
        ("gpt2", "gpt2", {}, {}),
        ("llama-q8", "llama", {}, {}),
        ("llama-scaled", "llama-biases", linear, {"llama.rope.scale_linear": 4.0}),
        ("qwen3-scaled", "qwen3", linear, {"qwen3.rope.scaling.factor": 4.0}),
    ]:

        def expect(source: str, name: str = name, metadata: Example = metadata) -> Example:
            model = reference.load(tiny.LM, source)
            path = FIXTURES / "gguf" / f"{name}.gguf"
            tiny.write_gguf(path, model, Path(source) / "tokenizer.json", "q8" in name, metadata)
            model.generation_config.eos_token_id = [0, 2]
            return reference.language(model, reference.tokenizer_of(source), TEXTS, 24)

        case = case_of("language", model, expect, config=config)
        cases.append(case | {"folders": ["gguf"], "changes": {}, "file": f"{name}.gguf", "is_quantized": "q8" in name})
    return cases


def classifier_cases() -> list[Example]:
    names = [name for name, (_, task, *_) in MODELS.items() if task == tiny.CLASSIFIER]
    cases = [case_of("classifier", name, lambda source: reference.classifier(source, TEXTS, PAIRS)) for name in names]
    cases.append(case_of("classifier", "mpnet", lambda source: reference.classifier(source, [LONG * 4, "a"], None)))
    return cases


def embedder_cases() -> list[Example]:
    def modules(*kinds: str) -> list[Example]:
        paths = ["", *(f"{number}_{kind}" for number, kind in enumerate(kinds, 1))]
        steps = enumerate(zip(["Transformer", *kinds], paths, strict=True))
        return [
            {"idx": n, "name": str(n), "path": at, "type": f"sentence_transformers.models.{kind}"}
            for n, (kind, at) in steps
        ]

    def case(model: str, pooling: Example, steps: list[str], prompt: str | None = None, **changes: Any) -> Example:
        changes |= {
            "modules": modules("Pooling", *steps),
            "1_Pooling__config": {"word_embedding_dimension": 16} | pooling,
        }
        return case_of("embedder", model, lambda source: reference.embedder(source, [*TEXTS, LONG], prompt), **changes)

    (FIXTURES / "dense/2_Dense").mkdir(parents=True)
    weights = {"linear.weight": torch.linspace(-1, 1, 96).view(6, 16).sin(), "linear.bias": torch.linspace(0, 1, 6)}
    safetensors.torch.save_file(weights, FIXTURES / "dense/2_Dense/model.safetensors")
    tanh = "torch.nn.modules.activation.Tanh"
    dense = {"in_features": 16, "out_features": 6, "bias": True, "activation_function": tanh}
    with_dense: dict[str, Any] = {"folders": ["dense"], "2_Dense__config": dense}
    prompts = {"prompts": {"query": "the work: ", "title": "License "}, "default_prompt_name": "query"}
    mean = {"pooling_mode_mean_tokens": True}
    every = {"pooling_mode": ["lasttoken", "max", "cls", "weightedmean", "mean_sqrt_len_tokens"]}
    return [
        case("bert", mean, ["Normalize"], sentence_bert_config={"max_seq_length": 20}),
        case("bert", {"pooling_mode": "cls"}, ["Dense", "Normalize"], **with_dense),
        case("bert", {"pooling_mode": "mean"}, [], tokenizer_config={"model_max_length": 12}),
        case("distilbert", mean, ["Normalize"], config_sentence_transformers=prompts | {"truncate_dim": 5}),
        case("bert", every | {"include_prompt": False}, [], "title", config_sentence_transformers=prompts),
        case("mpnet", mean, [], sentence_bert_config={"max_seq_length": 150, "do_lower_case": True}),
        case("qwen3", {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, ["Normalize"]),
        case_of("embedder", "xlm-roberta", lambda source: reference.embedder(source, TEXTS)),
    ]


def image_cases() -> list[Example]:
    def expect(source: str) -> Example:
        return reference.images(source, sorted(DATA.glob("images/*/*")))

    cropped = {"size": {"shortest_edge": 30}, "do_center_crop": True, "crop_size": 24, "resample": 3, "image_std": 0.3}
    return [
        *(case_of("images", name, expect) for name, (_, task, *_) in MODELS.items() if task == tiny.IMAGES),
        case_of("images", "resnet", expect, config={"hidden_act": "gelu", "downsample_in_first_stage": True}),
        case_of("images", "resnet-bottleneck", expect, config={"downsample_in_bottleneck": True}),
        case_of(
            "images", "resnet", expect, preprocessor_config={"crop_pct": 0.6, "resample": 2, "do_normalize": False}
        ),
        case_of("images", "vit", expect, preprocessor_config=cropped),
    ]


# The model, the data and the flags of each run.
RUNS: list[tuple[str, str, Example]] = [
    ("gpt2", "text.txt", {"context": 24, "weight-decay": 0.5, "warmup": 2}),
    ("llama", "chats.jsonl", {}),
    ("llama-biases", "documents.jsonl", {"schedule": "cosine", "weight-decay": 0.5}),
    ("mistral", "completions.jsonl", {"recompute": True}),
    ("qwen2", "chats.jsonl", {"accumulate": 3}),
    ("qwen3", "text.txt", {"context": 16, "schedule": "constant", "clip-norm": 0}),
    ("qwen3-classifier", "classes.csv", {}),
    ("bert", "classes.csv", {"weight-decay": 0.5}),
    ("bert-ranker", "pairs.csv", {}),
    ("distilbert", "classes.csv", {"accumulate": 2, "recompute": True}),
    ("roberta", "classes.csv", {}),
    ("xlm-roberta", "classes.csv", {"clip-norm": 0.1}),
    ("mpnet", "classes.csv", {"recompute": True, "weight-decay": 0.5}),
    ("resnet", "images", {"weight-decay": 0.5}),
    ("resnet-bottleneck", "images", {"freeze-batch-norm": True, "recompute": True}),
    ("vit", "images", {"weight-decay": 0.5}),
]


def training(source: str, task: str, data: str, flags: Example) -> Example:
    losses = reference.train(reference.load(task, source), source, DATA / data, flags)
    return {"data": data, "flags": reference.arguments(flags), "losses": losses}


def training_cases() -> list[Example]:
    def case(model: str, data: str, flags: Example) -> Example:
        return case_of("training", model, lambda source: training(source, MODELS[model][1], data, TRAINING | flags))

    return [case(*run) for run in RUNS]


def hub_cases() -> list[Example]:
    texts = ["The capital of France is", "Ünïcödé, 漢字 and 🙂 in 2024!", " ".join(tiny.WORDS[:150])]
    cases = []
    for name in ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]:
        expected = reference.language(reference.load(tiny.LM, name), reference.tokenizer_of(name), texts, 24)
        cases.append({"kind": "language", "hub": name} | expected)
    for name in ["distilbert/distilbert-base-uncased-finetuned-sst-2-english", "cross-encoder/ms-marco-MiniLM-L6-v2"]:
        cases.append({"kind": "classifier", "hub": name} | reference.classifier(name, texts, [*texts[:2], LONG * 9]))
    for name in [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ]:
        cases.append({"kind": "embedder", "hub": name} | reference.embedder(name, [*texts, LONG * 5]))
    for name in ["microsoft/resnet-18", "microsoft/resnet-50", "google/vit-base-patch16-224"]:
        cases.append({"kind": "images", "hub": name} | reference.images(name, sorted(DATA.glob("images/*/*"))))
    return cases


def write_cases(path: Path, cases: list[Example]) -> None:
    path.write_text("".join(json.dumps(case, ensure_ascii=False, separators=(",", ":")) + "\n" for case in cases))


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if sys.argv[1:2] == ["--hub"]:
        write_cases(Path(sys.argv[2]), hub_cases())
        return
    shutil.rmtree(FIXTURES, ignore_errors=True)
    tiny.write_tokenizers(FIXTURES / "tokenizers")
    tiny.write_data(DATA)
    for name in MODELS:
        tiny.write_model(FIXTURES / name, name)
    makers = [language_cases, gguf_cases, classifier_cases, embedder_cases, image_cases, training_cases]
    write_cases(FIXTURES / "cases.jsonl", [case for make in makers for case in make()])


if __name__ == "__main__":
    main()
