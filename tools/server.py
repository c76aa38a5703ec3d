"""A real ComfyUI server with the pack installed, and a client for it."""

import asyncio
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import requests
from PIL import Image

from ddit_core.utils.gpu import has_gpu

from . import ROOT

Prompt = dict[str, dict[str, Any]]
PREVIEW_HEADER = (1).to_bytes(4, "big")  # BinaryEventTypes.PREVIEW_IMAGE in ComfyUI


@dataclass
class ExecutionResult:
    status: str = ""
    error: str = ""
    seconds: dict[str, float] = field(default_factory=dict)  # by the id of each executed node
    progress: dict[str, list[int]] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)
    preview_count: int = 0


@dataclass
class Server:
    url: str
    base_directory: Path

    def fetch_route(self, path: str, **parameters: str) -> requests.Response:
        response = requests.get(f"{self.url}/api/{path}", params=parameters, timeout=60)
        response.raise_for_status()
        return response

    def fetch_images(self, result: ExecutionResult, node: str) -> list[Image.Image]:
        return [
            Image.open(io.BytesIO(self.fetch_route("view", **item).content)) for item in result.outputs[node]["images"]
        ]

    def get_panel_text(self, node: str) -> str:
        """Return the text on the panel of `node`, after a call of `run_prompt`."""
        cards = [
            card for card in self.fetch_route("ddit/cards").json()["cards"] if node in (card["node"], card["loader"])
        ]
        return "\n".join(line for card in cards for line in (card["headline"], *card["lines"]))

    def run_prompt(self, prompt: Prompt, cancel_at: int | None = None) -> ExecutionResult:
        """Queue `prompt` and collect its websocket events. Interrupt it when a progress value equals `cancel_at`."""
        with ThreadPoolExecutor(1) as executor:  # under Playwright, the calling thread already has an event loop
            return executor.submit(asyncio.run, self._run_prompt(prompt, cancel_at)).result()

    async def _run_prompt(self, prompt: Prompt, cancel_at: int | None) -> ExecutionResult:
        result, client_id = ExecutionResult(), uuid.uuid4().hex
        node, start_time = None, 0.0
        async with aiohttp.ClientSession() as http, http.ws_connect(f"{self.url}/ws?clientId={client_id}") as websocket:
            response = await http.post(f"{self.url}/api/prompt", json={"prompt": prompt, "client_id": client_id})
            if not response.ok or (await response.json())["node_errors"]:
                return ExecutionResult("invalid", await response.text())
            async for message in websocket:
                if isinstance(message.data, bytes):
                    result.preview_count += message.data.startswith(PREVIEW_HEADER)
                    continue
                event = json.loads(message.data)
                event_type, data = event["type"], event["data"]
                if event_type == "executing":
                    now = time.perf_counter()
                    if node:
                        result.seconds[node] = now - start_time
                    node, start_time = data["node"], now
                    if node is None and result.status:
                        return result
                elif event_type == "executed":
                    result.outputs[data["node"]] = data["output"]
                elif event_type == "progress":
                    result.progress.setdefault(data["node"], []).append(data["value"])
                    if data["value"] == cancel_at:
                        await http.post(f"{self.url}/api/interrupt", json={})
                elif event_type in ("execution_success", "execution_error", "execution_interrupted"):
                    result.status, result.error = (
                        event_type.removeprefix("execution_"),
                        data.get("exception_message", ""),
                    )
        raise ConnectionError(f"ComfyUI stopped:\n{_read_log_tail(self.base_directory)}")


def _read_log_tail(base_directory: Path) -> str:
    return (base_directory / "server.log").read_text(errors="replace")[-3000:]


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _get_offline_flag() -> str:
    """Return the flag that disables the paid API nodes. ComfyUI 0.3.75 has only its deprecated name."""
    arguments = Path(os.environ["COMFYUI_PATH"], "comfy", "cli_args.py").read_text("utf-8")
    return "--offline" if '"--offline"' in arguments else "--disable-api-nodes"


@contextmanager
def start_server(options: Sequence[str] = (), cpu: bool = False) -> Iterator[Server]:
    """Start the ComfyUI in COMFYUI_PATH on loopback, with the command line `options` and a temporary base directory."""
    port = find_free_port()
    with tempfile.TemporaryDirectory() as directory:
        server = Server(f"http://127.0.0.1:{port}", Path(directory))
        ignored_files = shutil.ignore_patterns(".*", "out", "tests", "__pycache__")
        shutil.copytree(ROOT, server.base_directory / "custom_nodes" / "ComfyUI-DDiT", ignore=ignored_files)
        command = [sys.executable, str(Path(os.environ["COMFYUI_PATH"], "main.py").resolve()), *options]
        command += ["--listen", "127.0.0.1", "--port", str(port), "--base-directory", directory]
        command += [_get_offline_flag(), "--disable-auto-launch", "--database-url", "sqlite:///:memory:"]
        command += ["--cpu"] if cpu or not has_gpu() else []
        with (server.base_directory / "server.log").open("wb") as log:
            process = subprocess.Popen(command, cwd=directory, stdout=log, stderr=subprocess.STDOUT)
        try:
            _wait_until_ready(server, process)
            yield server
        finally:
            process.kill()
            process.wait()


def _wait_until_ready(server: Server, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + 300
    while process.poll() is None and time.monotonic() < deadline:
        try:
            server.fetch_route("system_stats")
            return
        except requests.ConnectionError:
            time.sleep(0.3)
    raise ConnectionError(f"ComfyUI did not start:\n{_read_log_tail(server.base_directory)}")
