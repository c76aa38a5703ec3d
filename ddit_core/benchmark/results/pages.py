"""Renders the report and the blind test. Each is one HTML file: a template with its data and images inlined."""

from pathlib import Path

REPORT_PAGE, BLIND_TEST_PAGE = PAGES = "report.html", "blind-test.html"
DATA_TAG = '<script id="data" type="application/json">'


def render_page(name: str, data: str) -> str:
    """Return the template `name` with the JSON `data`, escaped so that it cannot close its script element."""
    return Path(__file__).with_name(name).read_text("utf-8").replace("{{data}}", data.replace("<", "\\u003c"))


def render_stored_page(path: Path) -> str:
    """Return the pack's template with the data of the page at `path`.

    ComfyUI accepts uploads into its output directory, so markup and scripts from there must not be served.
    """
    return render_page(path.name, path.read_text("utf-8", "replace").partition(DATA_TAG)[2].partition("</script>")[0])
