"""Full-sized models as cases, the most important first. The first data set of each has a realistic size for timing."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torchvision
import transformers
from huggingface_hub import hf_hub_download

from . import optimum_cli
from .case import Arrays, complete
from .export import Call, Export, decoder, encoder, on_images
from .inputs import cache, images, normal, step, texts, token_ids
from .networks import UNet, randomize_norms, recurrent
from .quantize import write_quantized

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"
VIT = "google/vit-base-patch16-224"
WHISPER = "openai/whisper-tiny"
GPT2 = "openai-community/gpt2"
T5 = "google-t5/t5-small"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
WAV2VEC2 = "facebook/wav2vec2-base-960h"
DETR = "facebook/detr-resnet-50"
PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

Writer = Callable[[Path], None]
Data = Callable[[], list[Arrays]]


def sentences(segments: bool = True) -> list[Arrays]:
    return [texts([128] * 8, 30_000, segments), texts([19, 7, 12], 30_000, segments)]


def photos() -> list[Arrays]:
    return [images(1), images(3)]


def spectrograms() -> list[Arrays]:
    return [{"input_features": normal(batch, 80, 3000)} for batch in [1, 2]]


def steps(*sizes: int) -> list[Arrays]:
    """A prompt with an empty past, one token after a past of 64, and a padded batch."""
    return [step(1, 64, 0, *sizes), step(1, 1, 64, *sizes), step(2, 3, 5, *sizes)]


def gpt2_steps() -> list[Arrays]:
    return steps(50_000, 12, 12, 64)


def smollm2_steps() -> list[Arrays]:
    return steps(49_000, 30, 3, 64)


def transcripts() -> list[Arrays]:
    shapes = [(1, 32), (2, 5)]
    return [{"input_ids": token_ids(*s, 50_000), "encoder_hidden_states": normal(s[0], 1500, 384)} for s in shapes]


def both_branches(layers: int, heads: int, source: int, vocabulary: int) -> list[Arrays]:
    """A merged decoder's first step, which fills the cache, and a later step, which reads it."""
    return [
        {
            "input_ids": token_ids(1, new, vocabulary),
            "encoder_hidden_states": normal(1, source, 64 * heads),
            "encoder_attention_mask": (np.arange(source) < source - 3).astype(np.int64)[None],
            "cache_position": np.arange(past, past + new),
            "use_cache_branch": np.array([past > 0]),
        }
        | cache(layers, (1, heads, past, 64), "decoder.")
        | cache(layers, (1, heads, source if past else 0, 64), "encoder.")
        for new, past in [(4, 0), (1, 16)]
    ]


def waves() -> list[Arrays]:
    return [{"input_values": normal(1, 80_000)}, {"input_values": normal(2, 12_345)}]


def scenes() -> list[Arrays]:
    shapes = [(1, 480, 640), (2, 200, 264)]
    return [images(*shape) | {"pixel_mask": np.ones(shape, np.int64)} for shape in shapes]


def phonemes() -> list[Arrays]:
    """Both noise scales are 0, which makes the voice deterministic."""
    scales = np.array([0, 1, 0], np.float32)
    return [{"input": token_ids(1, n, 60), "input_lengths": np.array([n]), "scales": scales} for n in [100, 23]]


def load(kind: Any, name: str) -> Any:
    return kind.from_pretrained(name, dtype=torch.float32)


def minilm() -> Export:
    return encoder(load(transformers.AutoModel, MINILM), sentences(), ["last_hidden_state", "pooler_output"])


def distilbert() -> Export:
    return encoder(load(transformers.AutoModelForSequenceClassification, DISTILBERT), sentences(False), ["logits"])


def resnet18() -> Export:
    return on_images(timm.create_model("resnet18.a1_in1k", pretrained=True), photos())


def resnet50() -> Export:
    return on_images(timm.create_model("resnet50.a1_in1k", pretrained=True), photos())


def vit() -> Export:
    module = Call(load(transformers.AutoModelForImageClassification, VIT), lambda model, pixels: model(pixels).logits)
    return Export(module, photos(), {"pixel_values": {0: "batch"}}, ["logits"])


def whisper_encoder() -> Export:
    module = Call(load(transformers.AutoModel, WHISPER).encoder, lambda model, mels: model(mels).last_hidden_state)
    return Export(module, spectrograms(), {"input_features": {0: "batch"}}, ["last_hidden_state"])


def whisper_decoder() -> Export:
    def call(model: Any, ids: torch.Tensor, encoded: torch.Tensor) -> torch.Tensor:
        # Without a mask, transformers looks for packed sequences with `diff`, which TorchScript cannot export.
        inputs = {"decoder_input_ids": ids, "decoder_attention_mask": torch.ones_like(ids)}
        return model(**inputs, encoder_outputs=(encoded,), use_cache=False).logits

    axes = {"input_ids": {0: "batch", 1: "sequence"}, "encoder_hidden_states": {0: "batch"}}
    return Export(Call(load(transformers.AutoModelForSpeechSeq2Seq, WHISPER), call), transcripts(), axes, ["logits"])


def gpt2() -> Export:
    return decoder(load(transformers.AutoModelForCausalLM, GPT2), gpt2_steps())


def smollm2() -> Export:
    return decoder(load(transformers.AutoModelForCausalLM, SMOLLM2), smollm2_steps())


def mobilenet() -> Export:
    """The weights are random. The norms' statistics are measured, or the signal would fade before the last layer."""
    model = randomize_norms(torchvision.models.mobilenet_v3_small())
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([torch.randn(8, 3, 224, 224)], model)
    return on_images(model, photos())


def unet() -> Export:
    return on_images(randomize_norms(UNet(16)), [images(1, 256, 256), images(2, 48, 80)], any_size=True)


def two_layers(kind: Any) -> Export:
    return recurrent([kind(128, 256, 2, batch_first=True, bidirectional=True)], [(8, 100), (3, 17)])


def spectrogram() -> Export:
    def call(_: torch.nn.Module, wave: torch.Tensor) -> torch.Tensor:
        return torch.stft(wave, 400, 160, window=torch.hann_window(400), return_complex=False)

    return Export(Call(torch.nn.Identity(), call), waves(), {"input_values": {0: "batch", 1: "samples"}}, ["bins"])


def fourier() -> Export:
    """A convolution of an image's spectrum, as in LaMa."""

    def call(conv: torch.nn.Module, pixels: torch.Tensor) -> torch.Tensor:
        bins = torch.fft.rfft2(pixels, norm="ortho")
        real, imaginary = conv(torch.cat([bins.real, bins.imag], 1)).chunk(2, 1)
        return torch.fft.irfft2(torch.complex(real, imaginary), s=pixels.shape[2:], norm="ortho")

    return Export(Call(torch.nn.Conv2d(6, 6, 1), call), photos(), {"pixel_values": {0: "batch"}}, ["image"])


def patches() -> Export:
    window: dict[str, Any] = {"kernel_size": (3, 4), "stride": 2, "padding": 1, "dilation": (2, 1)}
    layers = torch.nn.Sequential(torch.nn.Unfold(**window), torch.nn.ReLU(), torch.nn.Fold(224, **window))
    return on_images(layers, photos(), "image")


def exported(build: Callable[[], Export], exporter: str, **options: Any) -> Writer:
    return lambda folder: build().write(folder, exporter, **options)


def by_both(name: str, build: Callable[[], Export]) -> dict[str, Writer]:
    return {f"{name}-{exporter}": exported(build, exporter) for exporter in ["dynamo", "torchscript"]}


def by_optimum(model: str, task: str, data: Data, file: str = "model.onnx") -> Writer:
    def write(folder: Path) -> None:
        source = Path(optimum_cli.export(model, task).name)
        shutil.copyfile(source / file, folder / "model.onnx")
        complete(folder, data())

    return write


def from_hub(repository: str, file: str, data: Data) -> Writer:
    def write(folder: Path) -> None:
        shutil.copyfile(hf_hub_download(repository, file), folder / "model.onnx")
        complete(folder, data())

    return write


whisper_part = partial(by_optimum, WHISPER, "automatic-speech-recognition-with-past")
t5_part = partial(by_optimum, T5, "text2text-generation-with-past")
MERGED = "decoder_model_merged.onnx"

CASES: dict[str, Writer] = {
    "minilm-hub": from_hub(MINILM_ONNX, "onnx/model.onnx", sentences),
    "minilm-quantized-hub": from_hub(MINILM_ONNX, "onnx/model_quantized.onnx", sentences),
    **by_both("minilm", minilm),
    "minilm-optimum": by_optimum(MINILM, "feature-extraction", sentences),
    **by_both("resnet18", resnet18),
    "resnet18-unfolded-torchscript": exported(resnet18, "torchscript", do_constant_folding=False),
    **by_both("resnet50", resnet50),
    "resnet50-optimum": by_optimum("microsoft/resnet-50", "image-classification", photos),
    **by_both("vit", vit),
    "vit-optimum": by_optimum(VIT, "image-classification", photos),
    "gpt2-optimum": by_optimum(GPT2, "text-generation-with-past", gpt2_steps),
    **by_both("gpt2", gpt2),
    "whisper-encoder-optimum": whisper_part(spectrograms, "encoder_model.onnx"),
    "whisper-decoder-optimum": whisper_part(transcripts, "decoder_model.onnx"),
    "whisper-decoder-merged-optimum": whisper_part(partial(both_branches, 4, 6, 1500, 50_000), MERGED),
    **by_both("whisper-encoder", whisper_encoder),
    **by_both("whisper-decoder", whisper_decoder),
    "t5-encoder-optimum": t5_part(partial(sentences, False), "encoder_model.onnx"),
    "t5-decoder-merged-optimum": t5_part(partial(both_branches, 6, 8, 64, 32_000), MERGED),
    "distilbert-dynamo": exported(distilbert, "dynamo"),
    "smollm2-optimum": by_optimum(SMOLLM2, "text-generation-with-past", smollm2_steps),
    "smollm2-dynamo": exported(smollm2, "dynamo"),
    "wav2vec2-optimum": by_optimum(WAV2VEC2, "automatic-speech-recognition", waves),
    "detr-optimum": by_optimum(DETR, "object-detection", scenes),
    "piper-hub": from_hub("rhasspy/piper-voices", PIPER_VOICE, phonemes),
    **by_both("mobilenetv3", mobilenet),
    **by_both("unet", unet),
    **by_both("spectrogram", spectrogram),
    "fourier-dynamo": exported(fourier, "dynamo"),
    **by_both("patches", patches),
    "lstm-torchscript": exported(partial(two_layers, torch.nn.LSTM), "torchscript"),
    "gru-torchscript": exported(partial(two_layers, torch.nn.GRU), "torchscript"),
    "resnet18-qdq-torchscript": lambda folder: write_quantized(resnet18(), folder, "QDQ"),
    "resnet18-qoperator-torchscript": lambda folder: write_quantized(resnet18(), folder, "QOperator"),
}
