"""Writes tests/fixtures/python: files saved by PyTorch and NumPy, and the values that those read from them.

NAME.expected.safetensors has each readable tensor of NAME, cast by PyTorch to the dtype that Consort reads it into.
"""

import argparse
import collections
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

OUT = Path(__file__).parent.parent / "tests/fixtures/python"
SMALL_FLOATS = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]
NEAREST = {
    **dict.fromkeys(SMALL_FLOATS, torch.float16),
    torch.float8_e8m0fnu: torch.bfloat16,
    torch.float64: torch.float32,
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
}


def flatten(value: Any, path: tuple[str, ...] = ()) -> dict[str, torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return {".".join(path): value.detach()}
    if isinstance(value, np.ndarray):
        return {".".join(path): torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))}
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, (list, tuple)) else ()
    return {name: tensor for key, item in items for name, tensor in flatten(item, (*path, str(key))).items()}


def expect(name: str, value: Any) -> None:
    tensors = {key: tensor for key, tensor in flatten(value).items() if not key.startswith("unreadable")}
    cast = {key: tensor.to(NEAREST.get(tensor.dtype, tensor.dtype)) for key, tensor in tensors.items()}
    dense = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in cast.items()}
    save_file(dense, OUT / f"{name}.expected.safetensors")


def dtypes() -> None:
    """Every code of the small floats, and the extremes of the integers."""
    codes = torch.arange(256, dtype=torch.uint8)
    tensors = {str(dtype): codes.clone().view(dtype) for dtype in [*SMALL_FLOATS, torch.float8_e8m0fnu]}
    for dtype in [torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64]:
        tensors[str(dtype)] = torch.tensor([torch.iinfo(dtype).min, 1, torch.iinfo(dtype).max], dtype=dtype)
    for dtype in [torch.float16, torch.bfloat16, torch.float32, torch.float64]:
        tensors[str(dtype)] = torch.tensor([0.1, -0.0, 1e-60, float("inf"), float("nan")], dtype=dtype)
    tensors["torch.bool"] = torch.tensor([True, False])
    tensors["torch.uint64"] = torch.tensor([0, 2**63 - 1], dtype=torch.uint64)
    tensors["unreadable.u64"] = torch.tensor([1, 2**63], dtype=torch.uint64)
    tensors["unreadable.f64"] = torch.tensor([1, 1e300], dtype=torch.float64)
    tensors["unreadable.c64"] = torch.tensor([1 + 2j], dtype=torch.complex64)
    torch.save(tensors, OUT / "dtypes.pt")
    save_file(tensors, OUT / "dtypes.safetensors")
    expect("dtypes", tensors)


def checkpoint() -> None:
    """What a training script saves, in each layout and pickle protocol."""
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Linear(2, 2))
    optimizer = torch.optim.AdamW(model[0].parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    base = torch.arange(24.0).reshape(2, 3, 4)
    labelled = torch.ones(2)
    vars(labelled)["label"] = "an attribute"
    views = {
        "tied": [base, base],
        "turned": base.permute(2, 0, 1),
        "row": base[1, 2],
        "stepped": base[:, 1:, ::2],
        "expanded": base[0, :, :1].expand(2, 3, 5),
        "scalar": base[1, 1, 1],
        "empty": base[:, 3:],
        "wide": base.double()[1].t(),
        "parameter": torch.nn.Parameter(base[1].half()),
        "labelled": labelled,
    }
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "views": views,
        "epoch": 3,
        "best": float("inf"),
        "score": np.float64(0.25),
        "extras": [None, True, -(2**40), 2**63, "é", b"ab", {7}, collections.Counter([5]), np.int16(-2)],
        "torch": (torch.Size([2, 3]), torch.float16, torch.device("cuda", 1)),
    }
    torch.save(state, OUT / "checkpoint.pt")
    torch.save(state, OUT / "checkpoint-protocol5.ckpt", pickle_protocol=5)
    torch.save(state, OUT / "checkpoint-legacy.bin", _use_new_zipfile_serialization=False)
    with (
        zipfile.ZipFile(OUT / "checkpoint.pt") as stored,
        zipfile.ZipFile(OUT / "checkpoint-deflated.pth", "w") as deflated,
    ):
        for name in stored.namelist():
            deflated.writestr(zipfile.ZipInfo(name), stored.read(name), zipfile.ZIP_DEFLATED)
    expect("checkpoint", state)

    weights = model.state_dict()
    homes = {name: f"pytorch_model-0000{int(name[0]) + 1}-of-00002.bin" for name in weights}
    (OUT / "shards").mkdir(exist_ok=True)
    for shard in set(homes.values()):
        torch.save({name: weights[name] for name in weights if homes[name] == shard}, OUT / "shards" / shard)
    (OUT / "shards/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}, indent=2) + "\n")
    expect("shards", weights)

    torch.save(torch.tensor([1.0, 2.0]), OUT / "bare.pt")
    torch.save(model[0], OUT / "refused-module.pt")
    torch.save({"args": argparse.Namespace()}, OUT / "refused-namespace.bin", _use_new_zipfile_serialization=False)
    torch.save({"w": torch.eye(2).to_sparse()}, OUT / "refused-sparse.pt")
    torch.save({"w": torch.tensor([1 + 2j]).conj().imag}, OUT / "refused-negated.pt")


def mixed() -> None:
    """What scripts save beside their tensors: NumPy's arrays, its generator's state, and less common plain data."""
    base = np.arange(24, dtype=np.float32).reshape(2, 3, 4) - 5
    state = {
        "generator": np.random.RandomState(0).get_state(),
        "dense": base,
        "fortran": np.asfortranarray(base),
        "turned": base.transpose(1, 2, 0),
        "big": base.astype(">i4"),
        "scalar": np.array(True),
        "empty": np.zeros((0, 2)),
        "unreadable.str": np.array(["cat", "dog"]),
        "history": collections.defaultdict(list, loss=[0.5], best=torch.ones(1)),
        "plain": [torch.torch_version.TorchVersion("2.0.1"), 1 + 2j],
    }
    torch.save(state, OUT / "mixed.pt")
    torch.save(state, OUT / "mixed-protocol5.pt", pickle_protocol=5)
    expect("mixed", {key: value for key, value in state.items() if not key.startswith("unreadable")})
    torch.save({"w": np.array([{}], object)}, OUT / "refused-object.pt")


def arrays() -> None:
    base = np.arange(24).reshape(2, 3, 4) - 5
    readable: dict[str, Any] = {code[1:]: base.astype(code) for code in ["<f2", "<f4", "<f8", "|i1", "<i2", "<i8"]}
    readable |= {f"big.{code}": abs(base).astype(f">{code}") for code in ["f2", "f4", "f8", "u2", "i4", "u8"]}
    readable["fortran"] = np.asfortranarray(base.astype(">f8"))
    readable["bool"] = base > 0
    readable["scalar"] = np.array(2.5, np.float32)
    readable["empty"] = np.zeros((0, 3), np.float32)
    unreadable: dict[str, Any] = {
        "unreadable.c128": np.array([1j]),
        "unreadable.str": np.array(["cat", "dog"]),
        "unreadable.record": np.zeros(2, [("a", "<f4", (3,)), ("b", [("c", "<i2")])]),
        "unreadable.datetime64": np.zeros(2, "<M8[ns]"),
        "unreadable.object": np.array([{}], object),
    }
    np.savez(OUT / "arrays.npz", **readable, **unreadable)
    np.savez_compressed(OUT / "arrays-deflated.npz", **readable, **unreadable)
    np.save(OUT / "fortran.npy", readable["fortran"])
    np.save(OUT / "refused-object.npy", unreadable["unreadable.object"])
    native = {name: array.astype(array.dtype.newbyteorder("=")) for name, array in readable.items()}
    expect("arrays", {name: torch.from_numpy(array) for name, array in native.items()})


if __name__ == "__main__":
    OUT.mkdir(exist_ok=True)
    torch.manual_seed(0)
    dtypes()
    checkpoint()
    mixed()
    arrays()
