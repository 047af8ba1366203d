"""python -m benchmarks.page: how fast the page of a large run draws and answers, and what viewing costs training."""

import argparse
import contextlib
import multiprocessing
import sqlite3
import statistics
import time
from pathlib import Path

import torch

import trackdiag
from benchmarks.scale import stack
from benchmarks.scratch import scratch
from tests.support.browser import chromium, viewed
from trackdiag.cli import main as command

REAL_SAMPLES = 50
LAST_SAMPLE = "document.querySelector('.facts').textContent.match(/at step ([0-9,]+)/)[1].replaceAll(',', '')"
# The time from a press of the mouse to the frame that shows the answer.
TIMER = """() => {
    addEventListener("pointerup", () => { window.began = performance.now(); window.took = null; }, true);
    new MutationObserver(() => document.body.dataset.drawn && requestAnimationFrame(() => setTimeout(() => {
        window.took ??= performance.now() - window.began;
    }))).observe(document.body, { attributes: true });
}"""


def long_record(layers, samples):
    """A few real samples, repeated. The monitor's state is returned, so that training can go on from the end."""
    model, step = stack(layers)
    with trackdiag.watch(model, every=1, run=False, dir="run", rules=False) as monitor:
        for _ in range(REAL_SAMPLES):
            step(monitor)
        state = monitor.state_dict()
    with contextlib.closing(sqlite3.connect("run/record.sqlite")) as record:
        record.execute("PRAGMA journal_mode = OFF")
        for table in ("reports", "stats", "magnitudes", "scalars", "logged"):
            others = "".join(f", {row[1]}" for row in record.execute(f"PRAGMA table_info({table})").fetchall()[1:])
            record.execute(f"CREATE TEMP TABLE own_{table} AS SELECT * FROM {table}")
            for start in range(REAL_SAMPLES, samples, REAL_SAMPLES):
                record.execute(f"INSERT INTO {table} SELECT step + {start}{others} FROM own_{table}")
            record.commit()
    return state | {"step": samples, "counts": [samples]}


def first_screen(browser, address):
    page = browser.new_page(viewport={"width": 1300, "height": 900})
    began = time.perf_counter()
    page.goto(address)
    page.wait_for_selector("body[data-drawn] #chart-map svg", timeout=120_000)
    return page, time.perf_counter() - began


def clicks(page):
    page.evaluate(TIMER)

    def timed(act):
        page.wait_for_timeout(1500)
        act()
        page.wait_for_function("window.took")
        return page.evaluate("window.took")

    def on(key, x, y):
        page.evaluate("scrollTo(0, 0)")
        box = page.locator(f"#chart-{key} .area").bounding_box()
        return lambda: page.mouse.click(box["x"] + x * box["width"], box["y"] + y * box["height"])

    def zoom():
        page.locator("#chart-loss .area").scroll_into_view_if_needed()
        box = page.locator("#chart-loss .area").bounding_box()
        page.mouse.move(box["x"] + 100, box["y"] + 50)
        page.mouse.down()
        page.mouse.move(box["x"] + 300, box["y"] + 50, steps=2)
        page.mouse.up()

    spots = [0.2, 0.4, 0.6, 0.8, 0.9]
    times = {
        "a step on the loss": [timed(on("loss", x, 0.5)) for x in spots],
        "a cell of the map, which opens its tensors": [timed(on("map", x, x)) for x in spots],
        "a step, with the tensors open": [timed(on("loss", x - 0.1, 0.5)) for x in spots],
        "another map": [timed(page.get_by_role("button", name=name).click) for name in ("Updates", "Activations")],
        "a section": [timed(page.locator("summary", has_text=name).click) for name in ("Gradients", "Parameters")],
        "a drag that zooms those six charts": [timed(zoom)],
    }
    for name, own in times.items():
        print(f"  {name}: median {statistics.median(own):.0f} ms, slowest {max(own):.0f} ms", flush=True)


def train(layers, state, steps, ends):
    """Go on with the record, with a sample about every second, and note when each step ends."""
    torch.set_num_threads(1)
    model, step = stack(layers)
    every = max(1, round(1 / statistics.median(step() for _ in range(9))))
    with trackdiag.watch(model, every=every, run=False, dir="run", rules=False) as monitor:
        monitor.load_state_dict(state)
        while steps.value >= 0:
            step(monitor)
            steps.value += steps.value >= 0
            if monitor.step % every == 0:
                ends[monitor.step] = time.time()


def live(browser, address, layers, state):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        steps, ends = context.Value("q", 0), manager.dict()
        (trainer := context.Process(target=train, args=(layers, state, steps, ends))).start()
        while len(ends) < 3:
            time.sleep(0.5)

        def rate(meanwhile):
            began, before = time.perf_counter(), steps.value
            meanwhile()
            return (steps.value - before) / (time.perf_counter() - began)

        def watch():
            for _ in range(5):
                known = max(ends.keys())
                while (step := max(ends.keys())) == known:
                    time.sleep(0.2)
                page.wait_for_function(f"{LAST_SAMPLE} >= {step} && document.body.dataset.drawn", polling=100)
                delays.append(time.time() - ends[step])

        alone, watched, delays = [], [], []
        for _ in range(4):
            alone.append(rate(lambda: time.sleep(10)))
            page, _ = first_screen(browser, address)
            watched.append(rate(watch))
            page.close()
        while trainer.is_alive():
            steps.value = -(10**9)
            trainer.join(0.1)
    print(f"  a new sample shows after a median of {statistics.median(delays):.1f} s, and at most {max(delays):.1f} s")
    ratios = sorted(ours / theirs for ours, theirs in zip(watched, alone, strict=True))
    print(f"  training's speed with the page open, over its speed without: {', '.join(f'{r:.2f}' for r in ratios)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=125, help="each gives eight tensors, over the five signals")
    parser.add_argument("--samples", type=int, default=5000, help=f"a multiple of {REAL_SAMPLES}")
    options = parser.parse_args()
    with scratch(), chromium() as browser:
        state = long_record(options.layers, options.samples)
        size = Path("run/record.sqlite").stat().st_size
        print(f"{8 * options.layers:,} tensors, {options.samples:,} samples, a record of {size / 1e6:,.0f} MB")
        began = time.perf_counter()
        command(["report", "run"])
        seconds, file = time.perf_counter() - began, Path("run/report.html")
        page, first = first_screen(browser, file.absolute().as_uri())
        print(f"the file: written in {seconds:.1f} s, {file.stat().st_size / 1e6:.1f} MB, first screen {first:.2f} s")
        clicks(page)
        page.close()
        with viewed("run") as address:
            page, first = first_screen(browser, address)
            print(f"live: first screen {first:.2f} s")
            clicks(page)
            page.close()
            live(browser, address, options.layers, state)


if __name__ == "__main__":
    main()
