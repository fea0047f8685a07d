"""The layout of a case: a folder with `model.onnx` and numbered pairs of inputs and expected outputs."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

Arrays = dict[str, np.ndarray]


def write_arrays(path: Path, arrays: Arrays) -> None:
    # safetensors ignores strides, and `ascontiguousarray` would turn a scalar into a vector.
    save_file({name: np.array(array, order="C") for name, array in arrays.items()}, path)


def write_data(folder: Path, number: int, inputs: Arrays, outputs: Arrays) -> None:
    """Data sets count from 1, and the first has no number in its name."""
    suffix = "" if number == 1 else f"-{number}"
    write_arrays(folder / f"inputs{suffix}.safetensors", inputs)
    write_arrays(folder / f"outputs{suffix}.safetensors", outputs)


def complete(folder: Path, data: list[Arrays]) -> None:
    """Writes each data set beside the folder's model, with onnxruntime's outputs. Inputs the graph lacks are dropped."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    # Fusions change the arithmetic of quantized graphs, and a case expects what the graph itself says.
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level = 3
    session = onnxruntime.InferenceSession(folder / "model.onnx", settings)
    names = [output.name for output in session.get_outputs()]
    for number, arrays in enumerate(data, 1):
        inputs = {value.name: arrays[value.name] for value in session.get_inputs()}
        write_data(folder, number, inputs, dict(zip(names, session.run(names, inputs), strict=True)))
