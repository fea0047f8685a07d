#!/usr/bin/env python3
"""Exports models as cases for Consort's ONNX importer, with onnxruntime's outputs as the expected ones.

    make_onnx_models.py DIR [NAME...]
    make_onnx_models.py --tiny tests/fixtures/onnx [NAME...]

A case is named for its model and its exporter: `dynamo`, `torchscript`, `optimum`, or `hub` for a published file. A case
that cannot be made is skipped, and the script then lists it and exits with status 1. Needs torch, torchvision, timm,
transformers 5, onnx, onnxscript, onnxruntime, safetensors and the hub. It installs Optimum in a separate environment.
"""

import argparse
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

import torch

from onnx_models import pretrained, tiny


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tiny", action="store_true", help="write the small random models that the tests use")
    options = parser.parse_intermixed_args()
    cases = tiny.CASES if options.tiny else pretrained.CASES
    if unknown := [name for name in options.names if name not in cases]:
        parser.error(f"no case is named {', '.join(unknown)}; there are {', '.join(cases)}")
    skipped = []
    for name in options.names or cases:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:  # A failure must not leave half a case.
            try:
                cases[name](Path(scratch))
            except Exception as error:  # noqa: BLE001
                traceback.print_exc()
                skipped.append(f"SKIPPED {name}: {error!r:.200}")
                print(skipped[-1], flush=True)
                continue
            shutil.rmtree(options.directory / name, ignore_errors=True)
            (options.directory / name).mkdir(parents=True)
            for file in Path(scratch).iterdir():
                shutil.move(file, options.directory / name)
        print(f"wrote {name}", flush=True)
    if skipped:
        sys.exit("\n".join(skipped))


if __name__ == "__main__":
    main()
