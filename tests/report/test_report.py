import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import retrain, run, table, write

import lrpipe

SCRIPT = "<script>alert(1)</script>"
FIGURES = {"curves", "monitor", "effects", "predicted", "residuals", "categories", "path", "drop-errors", "drift"}


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.mark.parametrize("width", [1280, 380])
def test_the_report_opens_offline_with_every_figure_and_shows_text_as_text(browser, width):
    def hostile(seed):
        return table(3000, seed).rename(columns={"g": SCRIPT, "a": "$\\oops{$ 漢字"}).replace("east", "<img src=x>&")

    write(hostile(0), "data/<b>1.csv"), run(target="y", solver="sgd", alpha="auto"), write(hostile(1), "data/2.csv")
    report, page, events = (
        Path(retrain(pictures=True)["report"]),
        browser.new_page(viewport={"width": width, "height": 900}),
        [],
    )
    for name in ("console", "pageerror", "dialog"):
        page.on(name, lambda event: events.append(event))
    page.on("request", lambda request: request.url.startswith(("data:", report.as_uri())) or events.append(request.url))
    page.goto(report.as_uri())
    assert events == []
    drawn = page.evaluate("[...document.images].filter(i => i.naturalWidth > 100).map(i => i.parentNode.id)")
    assert set(drawn) == FIGURES
    text = page.inner_text("body")
    for words in (
        f"Error by {SCRIPT}",
        "[<img src=x>&]",
        "better than predicting the mean",
        "converged",
        "added 2.csv",
    ):
        assert words in text
    assert page.evaluate("document.scripts.length") == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_report_of_200_000_terms_stays_small():
    frame = table(400_000).assign(user=np.arange(400_000) // 2)
    model = lrpipe.fit(frame, target="y", categorical="user", alpha=0.1, report="report.html")
    assert len(model.coefficients) > 200_000
    assert 20_000 < Path("report.html").stat().st_size < 300_000
    assert len(repr(model).splitlines()) <= 40


def test_a_model_shows_as_a_table_in_a_notebook():
    html = lrpipe.fit(table().rename(columns={"a": SCRIPT}), target="y")._repr_html_()
    assert ("<th>Std. error</th>" in html, "&lt;script&gt;" in html, SCRIPT in html) == (True, True, False)
