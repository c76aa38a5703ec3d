"""The HTTP routes for the nodes' statuses and a comparison's HTML pages."""

import asyncio
from pathlib import Path

import folder_paths
from aiohttp import web

from ..benchmark.results.pages import PAGES, render_stored_page
from ..sampling.trace import SKIPPED_KINDS, STEP_KIND_LABELS
from .charts import STEP_KIND_COLORS
from .node_status import get_server, get_workflow_status

STEP_KINDS = {
    kind: {"label": label, "color": STEP_KIND_COLORS[kind], "skipped": kind in SKIPPED_KINDS}
    for kind, label in STEP_KIND_LABELS.items()
}


def get_results_directory() -> Path:
    return Path(folder_paths.get_output_directory(), "ddit")


async def _handle_status_request(request: web.Request) -> web.Response:
    status = get_workflow_status(request.query.get("workflow")) | {"kinds": STEP_KINDS}
    return web.json_response(status, headers={"Cache-Control": "no-store"})


async def _handle_page_request(request: web.Request) -> web.Response:
    directory, name = request.match_info["directory"], request.match_info["name"]
    if name not in PAGES or not (path := get_results_directory() / directory / name).is_file():
        raise web.HTTPNotFound(text="This page is no longer in ComfyUI's output folder. Run the comparison again.")
    text = await asyncio.to_thread(render_stored_page, path)
    return web.Response(text=text, content_type="text/html", headers={"Cache-Control": "no-store"})


def register_routes() -> None:
    if server := get_server():
        server.routes.get("/ddit/cards")(_handle_status_request)
        server.routes.get("/ddit/results/{directory:compare_[0-9]+}/{name}")(_handle_page_request)
