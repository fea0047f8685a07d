#!/usr/bin/env python3
"""Writes ONNX's own tests of single operators as cases for Consort's importer.

    make_onnx_cases.py DIR

A case is a folder with `model.onnx`, `inputs.safetensors`, the expected `outputs.safetensors` and the tolerances in
`case.json`. Tests with sequences, optional values or dtypes that Consort lacks are left out. Needs onnx and safetensors.
"""

import argparse
import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

from onnx_models.case import write_data

DTYPES = {
    TensorProto.FLOAT,
    TensorProto.FLOAT16,
    TensorProto.BFLOAT16,
    TensorProto.INT64,
    TensorProto.INT32,
    TensorProto.INT8,
    TensorProto.UINT8,
    TensorProto.BOOL,
}
# ONNX computes these in f32, and expects 1.9e-7 where the answer is 0, which is past its own tolerance. They are computed
# again in f64.
INEXACT = {"test_dft_inverse", "test_dft_inverse_opset19"}


def is_plain(value: onnx.ValueInfoProto) -> bool:
    return value.type.HasField("tensor_type") and value.type.tensor_type.elem_type in DTYPES


def named(values: list[onnx.ValueInfoProto], tensors: list[Any]) -> dict[str, np.ndarray]:
    arrays = {}
    for value, tensor in zip(values, tensors, strict=True):
        array = numpy_helper.to_array(tensor) if isinstance(tensor, TensorProto) else np.asarray(tensor)
        declared = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        if array.dtype != declared:
            raise TypeError(f"{value.name} is declared as {declared} and holds {array.dtype}")
        arrays[value.name] = array
    return arrays


def in_f64(model: onnx.ModelProto, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    wide = {name: array.astype(np.float64) if array.dtype == np.float32 else array for name, array in inputs.items()}
    return [np.asarray(output, np.float32) for output in ReferenceEvaluator(model).run(None, wide)]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("directory", type=Path)
    root = parser.parse_args().directory
    with warnings.catch_warnings(action="ignore"):  # The tests overflow and divide by zero on purpose.
        tests = collect_testcases()
    plain = [test for test in tests if all(map(is_plain, [*test.model.graph.input, *test.model.graph.output]))]
    for test in plain:
        folder = root / test.name.removeprefix("test_")
        folder.mkdir(parents=True, exist_ok=True)
        graph = test.model.graph
        onnx.save(test.model, folder / "model.onnx")
        for number, (inputs, outputs) in enumerate(test.data_sets, 1):
            given = named(graph.input, inputs)
            expected = in_f64(test.model, given) if test.name in INEXACT else outputs
            write_data(folder, number, given, named(graph.output, expected))
        (folder / "case.json").write_text(json.dumps({"rtol": test.rtol, "atol": test.atol}) + "\n")
    print(f"wrote {len(plain)} of the {len(tests)} tests in onnx {onnx.__version__}")


if __name__ == "__main__":
    main()
