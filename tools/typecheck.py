"""Runs mypy on the source. The pack's root is a package, so mypy needs a copy with an importable name."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import ROOT


def main() -> int:
    with tempfile.TemporaryDirectory() as directory:
        pack = Path(directory, "pack")
        for name in ("ddit_core", "nodes"):
            shutil.copytree(ROOT / name, pack / name, ignore=shutil.ignore_patterns("*.safetensors", "__pycache__"))
        for name in ("__init__.py", "ddit.py"):
            shutil.copy(ROOT / name, pack)
        mypy = [sys.executable, "-m", "mypy", "--config-file", str(ROOT / "pyproject.toml")]
        mypy += ["--cache-dir", str(ROOT / ".mypy_cache")]
        status = subprocess.call([*mypy, "pack"], cwd=directory)
    return status or subprocess.call([*mypy, "--explicit-package-bases", "-p", "tools"], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
