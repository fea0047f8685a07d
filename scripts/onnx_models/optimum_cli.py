"""Runs Optimum's exporter, which needs transformers 4 and so has a virtual environment of its own."""

import functools
import os
import subprocess
import sysconfig
import tempfile
import venv
from pathlib import Path

HOME = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "consort" / "optimum"
PYTHON = HOME / "bin" / "python"


def install() -> None:
    """The environment sees this one's packages after its own, so PyTorch is not installed twice."""
    if (HOME / "complete").exists():
        return
    venv.create(HOME, with_pip=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(HOME)}))
    (packages / "torch.pth").write_text(sysconfig.get_path("purelib") + "\n")
    subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "optimum-onnx==0.1.0", "transformers==4.*"], check=True)
    (HOME / "complete").touch()


@functools.lru_cache(maxsize=1)
def export(model: str, task: str) -> tempfile.TemporaryDirectory[str]:
    """Keeps the latest export, since an encoder and its decoders come from one run and are separate cases."""
    install()
    scratch = tempfile.TemporaryDirectory()
    options = ["--model", model, "--task", task, "--library-name", "transformers"]
    subprocess.run([PYTHON, "-m", "optimum.commands.optimum_cli", "export", "onnx", *options, scratch.name], check=True)
    return scratch
