"""Writes formats.gguf and low-bit.gguf in tests/fixtures: blocks, beside the values that Python's gguf gives them."""

from pathlib import Path

import gguf
import numpy as np

FIXTURES = Path(__file__).parent.parent / "tests/fixtures"

# The bits of f16 scales: zeros, the least and greatest subnormals, the least and greatest normals, infinity and NaN.
EDGES = [0x0000, 0x8000, 0x8000, 0x0000, 0x0001, 0x83FF, 0x0400, 0x7BFF, 0xFBFF, 0x7C00, 0x7E00]
# What multiplies the minimums beside each of those. The first four rows pair the zeros in every way.
MINIMUM_EDGES = [0x0000, 0x0000, 0x8000, 0x8000, 0x83FF, 0x0001, 0x8000, 0x0001, 0x7BFF, 0x0400, 0x0400]


def random_blocks(random: np.random.Generator, name: str, count: int, scales: list[int]) -> np.ndarray:
    """Blocks for `count` values. `scales` says where a block's f16 scales are; any bytes are valid for the rest."""
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    blocks = random.integers(0, 256, (count // values, size), dtype=np.uint8)
    for at in scales:
        blocks[:, at : at + 2] = (random.standard_normal((len(blocks), 1)) / 1e3).astype(np.float16).view(np.uint8)
    return blocks


def add(out: gguf.GGUFWriter, name: str, rows: np.ndarray, suffix: str = "") -> None:
    kind = gguf.GGMLQuantizationType[name]
    out.add_tensor(f"{name.lower()}{suffix}", rows, raw_dtype=kind)
    out.add_tensor(f"{name.lower()}{suffix}.decoded", gguf.dequantize(rows, kind))


def finish(out: gguf.GGUFWriter) -> None:
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def write_formats() -> None:
    random = np.random.default_rng(0)
    out = gguf.GGUFWriter(FIXTURES / "formats.gguf", "fixture")
    out.add_array("nested", [[1, 2], [3]])
    out.add_array("words", ["zéro", ""])
    out.add_float32("half", 0.5)
    out.add_bool("yes", True)

    source = (random.standard_normal((2, 512)) * [[1], [1e-3]]).astype(np.float32)
    source[0, :32] = np.arange(32) - 15.5  # Ties, and two peaks of one size.
    source[0, 32:64] = np.append(127, np.arange(31) - 15.5)
    out.add_tensor("source", source)

    formats = {"Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}
    for name, scales in formats.items():
        add(out, name, random_blocks(random, name, source.size, scales).reshape(2, -1))
    for name in ("Q8_0", "Q4_0"):
        add(out, name, gguf.quantize(source, gguf.GGMLQuantizationType[name]))
    finish(out)


def write_low_bit() -> None:
    """Each format has three rows of ordinary blocks, and in NAME.edges one block for each extreme scale."""
    random = np.random.default_rng(1)
    out = gguf.GGUFWriter(FIXTURES / "low-bit.gguf", "fixture")
    for name, scales in {"Q2_K": [80, 82], "Q3_K": [108], "IQ4_NL": [0], "IQ4_XS": [0]}.items():
        blocks = random_blocks(random, name, 3 * 512, scales)
        add(out, name, blocks.reshape(3, -1))
        edges = random.integers(0, 256, (len(EDGES), blocks.shape[1]), dtype=np.uint8)
        for at, bits in zip(scales, [EDGES, MINIMUM_EDGES], strict=False):
            edges[:, at : at + 2] = np.array(bits, dtype="<u2").reshape(-1, 1).view(np.uint8)
        add(out, name, edges, ".edges")

    blocks = random_blocks(random, "MXFP4", 3 * 512, [])
    blocks[:, 0] = random.integers(118, 124, len(blocks))
    add(out, "MXFP4", blocks.reshape(3, -1))
    # Every exponent, with every code in both halves of a byte.
    codes = [code | (15 - code) << 4 for code in range(16)]
    add(out, "MXFP4", np.array([[exponent, *codes] for exponent in range(256)], dtype=np.uint8), ".edges")
    finish(out)


write_formats()
# The edges overflow and make NaNs on purpose.
with np.errstate(over="ignore", invalid="ignore"):
    write_low_bit()
