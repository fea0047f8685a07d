"""Very small models with random weights, which are kept in `tests/fixtures/onnx`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers
from onnx import numpy_helper

from .case import complete, write_arrays
from .export import Export, decoder, encoder, on_images
from .inputs import images, normal, step, texts
from .networks import Classifier, randomize_norms, recurrent
from .quantize import write_quantized

VOCABULARY = 40
# The usual deviation of 0.02 would leave attention nearly uniform, and hide mistakes in it.
SHARED = {"vocab_size": VOCABULARY, "initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "max_position_embeddings": 16}

# One function calls another and passes an attribute on. The branches read values from the graph around them.
FUNCTIONS = """
<ir_version: 9, opset_import: ["": 18, "local": 1]>
branches (float[batch, 4] x) => (float[batch, 4] y, float[batch, 4] hidden) {
    hidden = local.Residual<slope = 0.3>(x, weight, bias)
    total = ReduceSum<keepdims = 0>(x)
    zero = Constant<value = float {0}>()
    positive = Greater(total, zero)
    y = If(positive) <
        then_branch = deeper () => (float[batch, 4] again) {
            again = local.Residual<slope = 0.05>(hidden, weight, bias)
        },
        else_branch = gated () => (float[batch, 4] product) {
            gate = local.Dense(x, weight, bias)
            product = Mul(gate, hidden)
        }
    >
}

<domain: "local", opset_import: ["": 18]>
Dense <alpha: float = 0.5> (x, weight, bias) => (y) {
    hidden = Gemm<transB = 1>(x, weight, bias)
    y = LeakyRelu<alpha: float = @alpha>(hidden)
}

<domain: "local", opset_import: ["": 18, "local": 1]>
Residual <slope> (x, weight, bias) => (y) {
    hidden = local.Dense<alpha: float = @slope>(x, weight, bias)
    y = Add(x, hidden)
}
"""


def strip(message: Any) -> None:
    """Removes doc strings and metadata at every depth. They hold stack traces, with the exporting machine's paths."""
    for field, value in message.ListFields():
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                strip(child)


def write(export: Export, folder: Path, exporter: str, **options: Any) -> None:
    export.write(folder, exporter, **options)
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    strip(model)
    (folder / "model.onnx").write_bytes(model.SerializeToString())


def write_gradients(export: Export, folder: Path) -> None:
    """The gradient of `sum(first output * cos(arange))`, for each parameter that is an initializer, unchanged."""
    output = export.module(*export.arguments(0))[0]
    (output * torch.arange(output.numel()).cos().reshape(output.shape)).sum().backward()
    initializers = onnx.load(folder / "model.onnx").graph.initializer
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in initializers}
    gradients = {
        name: parameter.grad.numpy()
        for name, parameter in export.module.named_parameters()
        if parameter.grad is not None and name in stored and np.array_equal(stored[name], parameter.detach().numpy())
    }
    write_arrays(folder / "gradients.safetensors", gradients)


def bert(folder: Path, exporter: str, **options: Any) -> None:
    model = randomize_norms(transformers.BertModel(transformers.BertConfig(num_attention_heads=2, **SIZES, **SHARED)))
    data = [texts(lengths, VOCABULARY, segments=True) for lengths in [[7, 4], [3, 5, 2]]]
    export = encoder(model, data, ["last_hidden_state", "pooler_output"])
    write(export, folder, exporter, **options)
    write_gradients(export, folder)


def causal(model: torch.nn.Module, width: int) -> Export:
    shapes = [(1, 6, 0), (1, 1, 6), (2, 3, 4)]
    return decoder(randomize_norms(model), [step(*shape, VOCABULARY, 2, 2, width) for shape in shapes])


def gpt2(folder: Path) -> None:
    config = transformers.GPT2Config(n_embd=16, n_inner=24, n_layer=2, n_head=2, n_positions=16, **SHARED)
    write(causal(transformers.GPT2LMHeadModel(config), 8), folder, "torchscript", opset_version=17)


def llama(folder: Path) -> None:
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **SIZES, **SHARED)
    write(causal(transformers.LlamaForCausalLM(config), 4), folder, "dynamo", external_data=False)


def classifier() -> Export:
    return on_images(randomize_norms(Classifier()), [images(2, 14, 18), images(3, 8, 12)], any_size=True)


def cnn(folder: Path) -> None:
    export = classifier()
    write(export, folder, "torchscript", opset_version=17, do_constant_folding=False)
    write_gradients(export, folder)


def lstm_gru(folder: Path) -> None:
    lstm = torch.nn.LSTM(5, 6, batch_first=True, bidirectional=True)
    gru = torch.nn.GRU(12, 7, batch_first=True)
    write(recurrent([lstm, gru], [(2, 6), (3, 4)]), folder, "torchscript", opset_version=14)


def functions(folder: Path) -> None:
    model = onnx.parser.parse_model(FUNCTIONS)
    weights = {"weight": normal(4, 4), "bias": normal(4)}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, folder / "model.onnx")
    complete(folder, [{"x": normal(3, 4) + 1}, {"x": normal(5, 4) - 1}])


CASES: dict[str, Callable[[Path], None]] = {
    # Folding would store the transposed weights under new names, which have no gradients to compare with.
    "bert-torchscript": lambda folder: bert(folder, "torchscript", opset_version=14, do_constant_folding=False),
    "bert-dynamo": lambda folder: bert(folder, "dynamo", external_data=True),
    "gpt2-torchscript": gpt2,
    "llama-dynamo": llama,
    "cnn-torchscript": cnn,
    "lstm-gru-torchscript": lstm_gru,
    "cnn-qdq-torchscript": lambda folder: write_quantized(classifier(), folder, "QDQ"),
    "functions-if": functions,
}
