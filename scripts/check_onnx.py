#!/usr/bin/env python3
"""Runs ONNX cases through `consort run`, and compares the outputs with those that are stored.

    check_onnx.py CONSORT DIR [NAME...] [--device D] [--least-share X] [--verbose]

A case passes, is refused when it is loaded, or is wrong. Any wrong case is a failure, and so is a share of passes below
`--least-share`. `make_onnx_cases.py` and `make_onnx_models.py` write cases. Needs ml_dtypes, numpy and safetensors.
"""

import argparse
import collections
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

REFUSAL = "Consort does not support "
# For a whole model: the largest error, over the largest magnitude in the output.
MODEL_TOLERANCE = 1e-4
# Where activations are quantized, the last bit of a float can move an integer by a whole step, and later layers spread
# that. onnxruntime's own results differ by over 2% when its optimizations are turned on.
QUANTIZED_TOLERANCE = 0.05
QUANTIZED = ("qdq", "qoperator")
# With scales that follow the activations, no two runtimes agree closely: onnxruntime differs from itself by 10% in the
# norm. Such a model must instead be as near to the model that it was made from as onnxruntime's result is, within 5%.
MADE_FROM = {"minilm-quantized-hub": "minilm-hub"}


def difference(case: Path, got: np.ndarray, want: np.ndarray) -> str | None:
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"it is {got.dtype} {got.shape}, not {want.dtype} {want.shape}"
    if want.dtype.kind in "iub":
        return None if np.array_equal(got, want) else f"{np.count_nonzero(got != want)} of {want.size} values differ"
    is_bf16 = want.dtype == ml_dtypes.bfloat16
    got, want = got.astype(np.float64), want.astype(np.float64)
    if (case / "case.json").exists():
        settings = json.loads((case / "case.json").read_text())
        # ONNX's own runner allows bf16 two units in the last place.
        rtol, atol = max(settings["rtol"], 2**-6 if is_bf16 else 0), settings["atol"]
    else:
        share = QUANTIZED_TOLERANCE if any(word in case.name for word in QUANTIZED) else MODEL_TOLERANCE
        rtol, atol = 0, share * np.abs(want).max(initial=0)
    far = ~np.isclose(got, want, rtol=rtol, atol=atol, equal_nan=True)
    if not far.any():
        return None
    return f"{far.sum()} of {want.size} values differ, such as {got[far][0]} for {want[far][0]}"


def check(consort: str, case: Path, device: str) -> tuple[str, str]:
    """The verdict, and its cause."""
    for inputs in sorted(case.glob("inputs*.safetensors")):
        with tempfile.TemporaryDirectory() as scratch:
            outputs = Path(scratch, "outputs.safetensors")
            files = [str(case / "model.onnx"), "--inputs", str(inputs), "--outputs", str(outputs)]
            run = subprocess.run(
                [consort, "run", *files, "--device", device], check=False, capture_output=True, text=True
            )
            if run.returncode != 0:
                is_refused = REFUSAL in run.stderr
                return (
                    ("refused", run.stderr.split(REFUSAL)[1].strip()) if is_refused else ("wrong", run.stderr.strip())
                )
            got = load_file(outputs)
        wanted = load_file(inputs.with_name(inputs.name.replace("inputs", "outputs")))
        if sorted(got) != sorted(wanted):
            return "wrong", f"the outputs are {sorted(got)}, not {sorted(wanted)}"
        for name, want in wanted.items():
            if case.name in MADE_FROM:
                exact = load_file(case.with_name(MADE_FROM[case.name]) / inputs.name.replace("inputs", "outputs"))[name]
                ratio = np.linalg.norm(got[name] - exact) / np.linalg.norm(want - exact)
                if not ratio <= 1.05:
                    return "wrong", f"{inputs.stem}, {name}: its error is {ratio:.2f} times onnxruntime's"
            elif cause := difference(case, got[name], want):
                return "wrong", f"{inputs.stem}, {name}: {cause}"
    return "passed", ""


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("consort")
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--least-share", type=float, default=1.0)
    parser.add_argument("--verbose", action="store_true", help="list the refused cases too")
    options = parser.parse_intermixed_args()
    names = options.names or sorted(model.parent.name for model in options.directory.glob("*/model.onnx"))
    cases = [options.directory / name for name in names]
    if not cases or not all((case / "inputs.safetensors").exists() for case in cases):
        parser.error(f"{options.directory} lacks the cases")
    counts: collections.Counter[str] = collections.Counter()
    with ThreadPoolExecutor(2) as pool:
        verdicts = pool.map(lambda case: check(options.consort, case, options.device), cases)
        for name, (verdict, cause) in zip(names, verdicts, strict=True):
            counts[verdict] += 1
            if verdict == "wrong" or (verdict == "refused" and options.verbose):
                print(f"{verdict}: {name}: {cause}", flush=True)
    share = counts["passed"] / len(cases)
    print(
        f"{counts['passed']} of {len(cases)} passed ({share:.1%}), {counts['refused']} refused, {counts['wrong']} wrong"
    )
    sys.exit(int(counts["wrong"] > 0 or share < options.least_share))


if __name__ == "__main__":
    main()
