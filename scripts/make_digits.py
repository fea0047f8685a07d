#!/usr/bin/env python3
"""Writes the UCI optical digits, as scikit-learn ships them, to data/ as gzipped IDX files."""

import gzip
import struct
from pathlib import Path

from sklearn.datasets import load_digits


def write(name: str, shape: tuple[int, ...], values: bytes) -> None:
    header = struct.pack(f">HBB{len(shape)}I", 0, 0x08, len(shape), *shape)
    path = Path(__file__).resolve().parent.parent / "data" / name
    path.write_bytes(gzip.compress(header + values, mtime=0))


if __name__ == "__main__":
    digits = load_digits()
    write("digits-images.idx.gz", digits.images.shape, digits.images.astype("u1").tobytes())
    write("digits-labels.idx.gz", digits.target.shape, digits.target.astype("u1").tobytes())
