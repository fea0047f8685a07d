"""Quantizes an exported model with onnxruntime's tools."""

import tempfile
from pathlib import Path

from onnxruntime import quantization

from .case import Arrays, complete
from .export import Export


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, data: list[Arrays]) -> None:
        self.remaining = iter(data)

    def get_next(self) -> Arrays | None:
        return next(self.remaining, None)


def write_quantized(export: Export, folder: Path, form: str) -> None:
    """`form` is `QDQ` or `QOperator`."""
    with tempfile.TemporaryDirectory() as scratch:
        export.write(Path(scratch), "torchscript", opset_version=17)
        quantization.quantize_static(
            Path(scratch) / "model.onnx",
            folder / "model.onnx",
            Calibration(export.data),
            quant_format=quantization.QuantFormat[form],
            per_channel=True,
            activation_type=quantization.QuantType.QInt8 if form == "QDQ" else quantization.QuantType.QUInt8,
            # Without VNNI, onnxruntime's sums of u8 × i8 products saturate unless the weights keep to 7 bits.
            reduce_range=form == "QOperator",
        )
    complete(folder, export.data)
