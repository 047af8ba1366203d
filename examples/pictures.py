"""python examples/pictures.py RUN_FOLDER SWEEP_FOLDER draws the README's pictures, with Chromium and playwright."""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

IMAGES = Path(__file__).parent.parent / "docs/images"
# Keeps the page's heading, its findings, and the sections and charts that are named.
KEEP = """([sections, charts]) => {
    document.querySelectorAll("dl, nav, input").forEach((e) => e.remove());
    document.querySelectorAll("section").forEach((e) => sections.includes(e.firstChild.textContent) || e.remove());
    document.querySelectorAll(".chart").forEach((e) => charts.some((key) => e.id.includes(key)) || e.remove());
}"""


def main(run, sweep):
    pages = {
        "run": (
            Path(run, "report.html"),
            ["Measurements"],
            ["chart-token_similarity", "chart-sample_similarity"],
            1320,
        ),
        "sweep": (
            Path(sweep, "comparison.html"),
            ["Curves and profiles"],
            ["effects", "accuracy"],
            1460,
        ),
    }
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        for name, (file, sections, charts, width) in pages.items():
            page = browser.new_page(viewport={"width": width, "height": 200})
            page.goto(file.absolute().as_uri())
            page.wait_for_selector("body[data-drawn]")
            page.evaluate(KEEP, [sections, charts])
            page.screenshot(path=IMAGES / f"{name}.png", full_page=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
