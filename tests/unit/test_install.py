"""The requirements, and the `ddit` command on a Python that adds no directory to sys.path."""

import subprocess
import sys
from importlib.metadata import requires

from packaging.requirements import Requirement

from tools import ROOT


def test_no_requirement_depends_on_torch():
    lines = (ROOT / "requirements.txt").read_text("utf-8").splitlines()
    stack, names = [Requirement(line) for line in lines if not line.startswith("#")], set()
    while stack:
        requirement = stack.pop()
        name, marker = requirement.name.lower(), requirement.marker
        if name not in names and (not marker or marker.evaluate({"extra": ""})):
            names.add(name)
            stack += map(Requirement, requires(name) or ())
    assert "numpy" in names and not any("torch" in name for name in names)


def test_command_finds_the_enclosing_comfyui_in_isolated_mode(tmp_path, monkeypatch):
    monkeypatch.delenv("COMFYUI_PATH", raising=False)
    (custom_nodes := tmp_path / "ComfyUI" / "custom_nodes").mkdir(parents=True)
    (custom_nodes / "a pack").symlink_to(ROOT)
    command = [sys.executable, "-I", "ComfyUI/custom_nodes/a pack/ddit.py", "plan", ROOT / "docs" / "popular.csv"]
    stderr = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert stderr.startswith(f"ddit: {custom_nodes.parent} is not a ComfyUI folder")
