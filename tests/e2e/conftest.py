"""A real ComfyUI server with the pack installed, and a browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tools.server import start_server

CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-gpu"]


@pytest.fixture(scope="session")
def server(dino):
    with start_server(cpu=True) as running_server:
        yield running_server


@pytest.fixture(scope="module")
def schemas(server):
    return server.fetch_route("object_info").json()


@pytest.fixture(scope="package")
def browser():
    """Package scope stops Playwright's event loop before other packages' tests start theirs."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
