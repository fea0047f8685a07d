"""Tiny random models of each family, their tokenizers, and data to fine-tune them on."""

import csv
import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import pyarrow.csv
import pyarrow.parquet
import tokenizers
import torch
import transformers
from PIL import Image
from tokenizers import decoders, normalizers, pre_tokenizers, processors, trainers

LICENCE = Path(__file__).parents[2] / "LICENSE-APACHE"
WORDS = LICENCE.read_text().split()
VOCABULARY = 280
CHAT = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
TEXT = SIZES | {"vocab_size": VOCABULARY, "max_position_embeddings": 160}
LLAMA = TEXT | {"intermediate_size": 24, "num_key_value_heads": 1, "eos_token_id": 2, "pad_token_id": 2}
LABELS: dict[str, Any] = {"id2label": {0: "red", 1: "green", 2: "blue"}, "label2id": {"red": 0, "green": 1, "blue": 2}}
BERT = TEXT | LABELS | {"intermediate_size": 24}
RESNET = LABELS | {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [1, 2]}
LM, CLASSIFIER, IMAGES = "CausalLM", "SequenceClassification", "ImageClassification"

# Each model's type, task, tokenizer and settings.
MODELS: dict[str, tuple[str, str, str, dict[str, Any]]] = {
    "gpt2": ("gpt2", LM, "bytes", TEXT | {"eos_token_id": 2, "bos_token_id": 2}),
    "llama": ("llama", LM, "bytes", LLAMA | {"hidden_size": 32, "intermediate_size": 32, "tie_word_embeddings": True}),
    "llama-biases": ("llama", LM, "bytes", LLAMA | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", LM, "bytes", LLAMA | {"head_dim": 12, "sliding_window": 7}),
    "qwen2": ("qwen2", LM, "bytes", LLAMA | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", LM, "bytes", LLAMA | {"head_dim": 4}),
    "qwen3-classifier": ("qwen3", CLASSIFIER, "bytes", LLAMA | LABELS | {"head_dim": 4}),
    "bert": ("bert", CLASSIFIER, "pieces", BERT),
    "bert-ranker": ("bert", CLASSIFIER, "pieces", TEXT | {"intermediate_size": 24, "num_labels": 1}),
    "distilbert": ("distilbert", CLASSIFIER, "pieces", TEXT | LABELS | {"hidden_dim": 24}),
    "roberta": ("roberta", CLASSIFIER, "unigram", BERT | {"type_vocab_size": 1}),
    "xlm-roberta": ("xlm-roberta", CLASSIFIER, "unigram", BERT | {"type_vocab_size": 1, "hidden_act": "relu"}),
    "mpnet": ("mpnet", CLASSIFIER, "unigram", BERT),
    "resnet": ("resnet", IMAGES, "", RESNET | {"layer_type": "basic"}),
    "resnet-bottleneck": ("resnet", IMAGES, "", RESNET),
    "vit": ("vit", IMAGES, "", SIZES | LABELS | {"intermediate_size": 24, "image_size": 24, "patch_size": 8}),
}


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n")


def write_tokenizers(folder: Path) -> None:
    text = [LICENCE.read_text()]
    common: dict[str, Any] = {"vocab_size": VOCABULARY, "show_progress": False}

    by_bytes = tokenizers.Tokenizer(tokenizers.models.BPE())
    by_bytes.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    by_bytes.decoder = decoders.ByteLevel()
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    by_bytes.train_from_iterator(
        text, trainers.BpeTrainer(special_tokens=specials, initial_alphabet=alphabet, **common)
    )

    pieces = tokenizers.BertWordPieceTokenizer()
    pieces.train_from_iterator(text, **common)
    pieces = tokenizers.BertWordPieceTokenizer(pieces.get_vocab())

    unigram = tokenizers.Tokenizer(tokenizers.models.Unigram())
    unigram.normalizer = normalizers.NFKC()
    unigram.pre_tokenizer = pre_tokenizers.Metaspace()
    unigram.decoder = decoders.Metaspace()
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    unigram.train_from_iterator(text, trainers.UnigramTrainer(special_tokens=specials, unk_token="<unk>", **common))
    unigram.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))

    with_types = ["input_ids", "token_type_ids", "attention_mask"]
    kinds: list[tuple[str, Any, dict[str, Any]]] = [
        ("bytes", by_bytes, {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>", "chat_template": CHAT}),
        ("pieces", pieces, {"pad_token": "[PAD]", "sep_token": "[SEP]", "model_input_names": with_types}),
        ("unigram", unigram, {"pad_token": "<pad>", "eos_token": "</s>", "model_max_length": 158}),
    ]
    for name, tokenizer, settings in kinds:
        write_json(folder / name / "tokenizer.json", json.loads(tokenizer.to_str()))
        write_json(folder / name / "tokenizer_config.json", settings | {"tokenizer_class": "PreTrainedTokenizerFast"})


def write_model(folder: Path, name: str) -> None:
    model_type, task, _, settings = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    for key, values in model.state_dict().items():
        if values.ndim == 1 and values.is_floating_point():
            values += torch.rand_like(values) / 2 if "running_var" in key else torch.randn_like(values) / 5
    model.bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()))
    if model_type == "resnet":
        write_json(
            folder / "preprocessor_config.json", {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 24}
        )
    elif model_type == "vit":
        write_json(folder / "preprocessor_config.json", {"image_processor_type": "ViTImageProcessor", "size": 24})


def write_gguf(path: Path, model: Any, tokenizer: Path, quantized: bool, metadata: dict[str, Any]) -> None:
    """With `quantized`, the model's matrices become what the file's Q8_0 blocks stand for."""
    config = model.config
    kind = config.model_type
    out = gguf.GGUFWriter(path, kind)
    out.add_block_count(config.num_hidden_layers)
    out.add_context_length(config.max_position_embeddings)
    out.add_embedding_length(config.hidden_size)
    out.add_head_count(config.num_attention_heads)
    if kind == "gpt2":
        out.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        out.add_head_count_kv(config.num_key_value_heads)
        out.add_key_length(config.head_dim)
        out.add_layer_norm_rms_eps(config.rms_norm_eps)
    for key, value in metadata.items():
        out.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    described = json.loads(tokenizer.read_text())["model"]
    tokens = sorted(described["vocab"], key=described["vocab"].get)
    out.add_tokenizer_model("gpt2")
    out.add_token_list(tokens)
    out.add_token_types([gguf.TokenType.CONTROL if id < 3 else gguf.TokenType.NORMAL for id in range(len(tokens))])
    out.add_token_merges([" ".join(pair) for pair in described["merges"]])
    out.add_eos_token_id(2)
    out.add_chat_template(CHAT)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach()
        if kind == "gpt2" and ".c_" in name and weight.ndim == 2:
            weight = weight.T
        if quantized and weight.ndim == 2:
            blocks = gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType.Q8_0)
            parameter.data = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0))
            weight = torch.from_numpy(blocks)
        if kind == "llama" and (".q_proj." in name or ".k_proj." in name):
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = gguf.GGMLQuantizationType.Q8_0 if weight.dtype == torch.uint8 else None
        values = (weight if stored or weight.ndim == 1 else weight.half()).contiguous().numpy()
        out.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), values, raw_dtype=stored)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def sentence(number: int) -> str:
    return " ".join(WORDS[11 * number :][: 2 + 5 * number % 9])


def write_data(folder: Path) -> None:
    folder.mkdir(parents=True)
    (folder / "text.txt").write_text(" ".join(WORDS[:400]))
    labels = list(LABELS["label2id"])
    rows = range(14)
    tables: dict[str, list[list[Any]]] = {
        "classes.csv": [["text", "label"], *([sentence(row), labels[row * row % 5 % 3]] for row in rows)],
        "pairs.csv": [
            ["text", "text_pair", "label"],
            *([sentence(row), sentence(row + 20), row % 4 / 4] for row in rows),
        ],
    }
    for name, table in tables.items():
        with (folder / name).open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(table)
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(folder / "classes.csv"), folder / "classes.parquet", 5)

    def chat(row: int) -> list[dict[str, str]]:
        roles = ["system", "user", "assistant", "user", "assistant"][row % 2 : 3 + 2 * (row % 3 == 0)]
        return [
            {"role": role, "content": " ".join(sentence(row + turn).split()[:2])} for turn, role in enumerate(roles)
        ]

    files: dict[str, list[Any]] = {
        "documents.jsonl": [{"text": sentence(row)} for row in rows],
        "completions.jsonl": [{"prompt": sentence(row), "completion": " " + sentence(row + 3)} for row in rows],
        "chats.jsonl": [{"messages": chat(row)} for row in rows],
    }
    for name, lines in files.items():
        (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))

    random = np.random.default_rng(0)
    for row in range(9):
        path = folder / "images" / labels[row % 3] / f"{row}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 4, (9 + 5 * row, 45 - 4 * row, 3), dtype=np.uint8) * 50
        pixels[..., row % 3] += 100
        Image.fromarray(pixels).convert(["RGB", "RGB", "RGBA", "L"][row % 4]).save(path, optimize=True)
