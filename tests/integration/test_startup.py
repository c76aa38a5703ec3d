"""The commands start ComfyUI in the same order as its main.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tools import ROOT

# Runs the command, and prints its exit message and the executed files in order.
AUDIT_SCRIPT = """
import json, sys
filenames = []
sys.addaudithook(lambda event, args: event == "exec" and filenames.append(args[0].co_filename.replace("\\\\", "/")))
from ddit_core.cli import main
try:
    main(sys.argv[1:])
except SystemExit as error:
    print(json.dumps([str(error), filenames]))
"""


@pytest.mark.parametrize("command", ["train", "bench"])
def test_allocator_is_selected_before_torch_is_imported(command):
    arguments = [sys.executable, "-c", AUDIT_SCRIPT, command, "--cpu", "--model=nothing"]
    result = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, check=True)
    message, filenames = json.loads(result.stdout)

    def find_index(suffix):
        return next(index for index, name in enumerate(filenames) if name.endswith(suffix))

    comfyui_name = Path(os.environ["COMFYUI_PATH"]).resolve().name
    assert find_index("/cuda_malloc.py") < find_index(f"{comfyui_name}/main.py") < find_index("/torch/__init__.py")
    assert "There is no file nothing" in message and "Torch already imported" not in result.stderr
