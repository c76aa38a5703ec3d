"""Downloads a scoring model from a local mock of the Hugging Face HubHandler."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import psutil
import pytest

from ddit_core.benchmark.scores import download
from ddit_core.utils.errors import DDiTError

CONTENT = b"weights" * 1000


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        for name, value in {"X-Repo-Commit": "a" * 40, "ETag": "b" * 40, "Content-Length": len(CONTENT)}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.server.request_event.set()
        if self.server.response_event.wait(60):
            self.wfile.write(CONTENT)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.request_event, server.response_event = threading.Event(), threading.Event()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.delenv("HF_HUB_ETAG_TIMEOUT", raising=False)  # a very large value overflows a socket timeout
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.response_event.set()
        server.shutdown()


def download_model(progress=lambda *_: None):
    return download.get_model_directory("some/model", ["model.bin"], progress, "Use a folder.")


def test_cancel_ends_stalled_download_and_retry_succeeds(hub):
    def cancel_after_request(*_):
        if hub.request_event.is_set():
            raise KeyboardInterrupt

    initial_children = psutil.Process().children()
    with pytest.raises(KeyboardInterrupt):
        download_model(cancel_after_request)
    assert set(psutil.Process().children()) <= set(initial_children)
    hub.response_event.set()
    assert (download_model() / "model.bin").read_bytes() == CONTENT
    assert download_model(lambda *_: pytest.fail("downloaded again")).is_dir()


def test_stalled_download_times_out_with_remedy(hub, monkeypatch):
    monkeypatch.setattr(download, "STALL_TIMEOUT", 1)
    start_time = time.monotonic()
    with pytest.raises(DDiTError, match=r"Cannot download some/model.* nothing has arrived.* Use a folder"):
        download_model()
    assert time.monotonic() - start_time < 50  # the server would have waited for 60 s


def test_missing_directory_is_reported(tmp_path):
    with pytest.raises(DDiTError, match=r"There is no folder .*dino"):
        download.get_model_directory(str(tmp_path / "dino"), ["model.bin"], print)
