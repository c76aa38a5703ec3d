"""The report and the blind test, in Chromium."""

import json

import pytest
import requests
from playwright.sync_api import expect
from scipy.stats import binomtest

from tools.workflow import load_prompt, override_inputs

from .test_workflows import TINY_SIZE

MARKUP_PROMPT = "</script><img src=x onerror=\"document.title='hacked'\"> <!-- {{data}} & red ring"


@pytest.fixture(scope="module")
def results_directory(server, schemas):
    values = {"count": 3, "steps": 4, "setups": "steps=2", "prompts": MARKUP_PROMPT, **TINY_SIZE}
    prompt = override_inputs(load_prompt("DDiT compare", schemas), "DDiTCompare", **values)
    assert server.run_prompt(override_inputs(prompt, "DDiTContender", name="<b>mine</b>", steps=1)).status == "success"
    return max(server.base_directory.glob("output/ddit/compare_*"))


def test_report_shows_advice_images_plot_and_table(browser, results_directory):
    page = browser.new_page()
    page.goto((results_directory / "report.html").as_uri())
    expect(page.locator("h1")).to_contain_text("With 3 images, no set-up is shown")
    expect(page.locator("#verdicts li").last).to_contain_text("<b>mine</b>: ")
    expect(page.locator("#pictures > p")).to_have_text([MARKUP_PROMPT] * 3)
    expect(page.locator("td:first-child")).to_have_text(["stock", "steps=2", "<b>mine</b>"])
    page.wait_for_function("() => [...document.images].filter((image) => image.naturalWidth).length == 3 * 3 + 1")
    page.get_by_text("Take the blind test").click()
    expect(page).to_have_title("DDiT blind test")


def test_server_does_not_serve_markup_from_output_directory(browser, server):
    (directory := server.base_directory / "output" / "ddit" / "compare_0").mkdir(parents=True)
    injected_script = '<script>document.title = "hacked"</script>'
    for name in ("report.html", "other.html"):
        (directory / name).write_text(
            f'{injected_script}<script id="data" type="application/json">"</SCRIPT >{injected_script}'
        )
    page = browser.new_page()
    page.goto(f"{server.url}/api/ddit/results/compare_0/report.html")
    assert page.title() == "DDiT comparison"
    for path in ("compare_0/other.html", "compare_1234/report.html", "cache/report.html"):
        assert requests.get(f"{server.url}/api/ddit/results/{path}", timeout=60).status_code == 404


def test_double_click_votes_once_and_stored_votes_persist_until_restart(browser, results_directory):
    page = browser.new_page()
    page.goto((results_directory / "blind-test.html").as_uri())
    page.locator("#left").dblclick()
    expect(page.locator("#status")).to_have_text("Pair 2 of 6.")
    order = [{"pair": pair, "stockOn": "left"} for pair in range(6)]  # as 0.2.0 stored them
    state = json.dumps({"order": order, "votes": ["left", "undecided", "right"]})
    page.evaluate("(state) => localStorage.setItem(`ddit-votes-${JSON.parse(data.textContent).test}`, state)", state)
    page.reload()
    for action, status in (("dismiss", "Pair 4 of 6."), ("accept", "Pair 1 of 6.")):
        page.once("dialog", lambda dialog, action=action: getattr(dialog, action)())
        page.get_by_role("button", name="Start again").click()
        expect(page.locator("#status")).to_have_text(status)


def test_blind_test_fits_phone_viewport(browser, results_directory):
    page = browser.new_page(viewport={"width": 360, "height": 700}, has_touch=True, is_mobile=True)
    page.goto((results_directory / "blind-test.html").as_uri())
    page.add_style_tag(content="img { width: 1024px; aspect-ratio: 1 }")  # as large as a real model's
    upper, lower, button = (
        page.locator(selector).bounding_box() for selector in ("#left", "#right", "button >> nth=2")
    )
    assert (
        upper["height"] > 250 and upper["y"] + upper["height"] <= lower["y"] and button["y"] + button["height"] <= 700
    )
    for _ in range(6):
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.get_by_role("button", name="Lower").tap()
        page.wait_for_timeout(500)  # or Chromium counts a double tap
    assert page.evaluate("result.scrollWidth == result.clientWidth && result.clientWidth") > 300


def test_blind_test_records_exports_and_tallies_votes(browser, results_directory):
    path = results_directory / "blind-test.html"
    page, requested_urls = browser.new_page(), []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(path.as_uri())
    assert page.locator("#prompt").text_content() == MARKUP_PROMPT and "steps=2" not in page.inner_text("body")
    data = json.loads(page.locator("#data").text_content())
    baseline_urls = {data["media"][pair["stock"]] for pair in data["pairs"]}

    def find_side(is_baseline):
        assert page.evaluate("left.decode().then(() => left.naturalWidth)") == 64
        return "Left" if (page.locator("#left").get_attribute("src") in baseline_urls) == is_baseline else "Right"

    page.get_by_role("button", name="Can't decide").click()
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Backspace")
    page.keyboard.press(f"Arrow{find_side(is_baseline=False)}")
    left_url = page.locator("#left").get_attribute("src")
    page.reload()
    assert page.locator("#left").get_attribute("src") == left_url and "Pair 3 of 6" in page.inner_text("#status")
    for _ in range(4):
        assert page.locator("#result").is_hidden()
        page.get_by_role("button", name=find_side(is_baseline=True)).click()

    with page.expect_download() as download:
        page.get_by_role("button", name="Export votes").click()
    exported = json.loads(download.value.path().read_text("utf-8"))
    assert (exported["format"], exported["version"]) == ("ddit-votes", 1)
    assert [vote["preferred"] for vote in exported["votes"]] == ["undecided", "setup", *["stock"] * 4]
    assert len({(vote["seed"], vote["setup"]) for vote in exported["votes"]}) == 6
    rows = [row.split("\t") for row in page.locator("#tally tr").all_inner_texts()]
    assert [row[0] for row in rows] == ["steps=2", "<b>mine</b>"] and page.title() == "DDiT blind test"
    for setup, *counts, _, interval in rows:
        preferences = [vote["preferred"] for vote in exported["votes"] if vote["setup"] == setup]
        wins, losses, ties = (preferences.count(kind) for kind in ("setup", "stock", "undecided"))
        low, high = binomtest(wins, wins + losses).proportion_ci(method="wilson")
        assert (counts, interval) == ([str(wins), str(losses), str(ties)], f"{low:.0%} to {high:.0%}")
    assert {url for url in requested_urls if not url.startswith(("data:", "blob:"))} == {path.as_uri()}
