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
            write_data(folder, number, named(graph.input, inputs), named(graph.output, outputs))
        (folder / "case.json").write_text(json.dumps({"rtol": test.rtol, "atol": test.atol}) + "\n")
    print(f"wrote {len(plain)} of the {len(tests)} tests in onnx {onnx.__version__}")


if __name__ == "__main__":
    main()
