"""The pages, in a real headless Chromium with no network."""

import math
import os
import shutil
from pathlib import Path

import pytest
import torch
import vl_convert
from torch import nn

import trackdiag
from tests.support.magnitudes import heavy_run
from tests.support.measured import METRICS, measured_run
from tests.support.names import AWKWARD
from tests.support.toy import ROOT, mlp, train
from trackdiag.cli import main
from trackdiag.core.names import storable
from trackdiag.views import panels
from trackdiag.views.page.bundle import vega_bundle
from trackdiag.views.sources import RunSource

HOSTILE = "</script><b>${field:x}<!--"
pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if found is None:
        assert os.environ.get("TRACKDIAG_TEST_BROWSER") != "required"
        pytest.skip("the page tests need Chromium or Chrome on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=found, args=quiet)


@pytest.fixture
def show(browser):
    page, problems = browser.new_context(offline=True).new_page(), []
    page.set_default_timeout(15_000)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))

    def show(*dirs):
        assert main(["report", *dirs, "-o", "page.html"]) == 0
        page.goto(Path("page.html").absolute().as_uri())
        page.wait_for_selector("body[data-drawn]")
        for chart in page.locator(".chart:visible").all():
            assert chart.locator("svg .role-mark path, svg .role-mark line").count(), chart.get_attribute("id")
        return page

    yield show
    assert not problems


def record(folder, model=None, steps=20, **options):
    model = model or mlp()
    with trackdiag.watch(model, every=5, dir=folder, **options) as monitor:
        train(model, steps, after=lambda _, loss: monitor.log({"loss": loss}))


def column(page, number):
    return page.locator(f"tbody tr:visible td:nth-child({number})").all_inner_texts()


@pytest.mark.slow
def test_the_charts_draw_and_the_picker_and_table_work(show):
    record("run", saliency=True)
    page = show("run")
    for key in ("loss", "grad_rms", "update_ratio", "act_std", "gradient_flow", "saliency_bars", "saliency_by_step"):
        assert page.locator(f"#chart-{key} svg").count() == 1

    page.select_option("select", "param 2.bias")
    page.get_by_text("Mean and std of param 2.bias").wait_for()
    last = trackdiag.load("run").reports[-1].tensors["param"]["2.bias"]
    label = page.locator("section:has(select) .mark-symbol.role-mark path").last.get_attribute("aria-label")
    assert float(label.rpartition("mean: ")[2].replace("\N{MINUS SIGN}", "-")) == pytest.approx(last.mean, rel=1e-3)

    labels = [
        dot.get_attribute("aria-label") for dot in page.locator("#chart-magnitudes .mark-symbol.role-mark path").all()
    ]
    median = [label for label in labels if "median" in label][-1].rpartition("value: ")[2]
    assert float(median) == pytest.approx(last.magnitude_quantile(0.5), rel=1e-3)

    assert column(page, 2) == ["0", "1", "2"]
    page.click("th:text-is('parameters')")
    assert column(page, 3) == ["0", "51", "112"]
    page.click("th:text-is('parameters')")
    assert column(page, 3) == ["112", "51", "0"]
    page.fill("input[type=search]", "112")
    assert "0" in column(page, 2) and len(column(page, 2)) < 3


@pytest.mark.slow
def test_the_picker_draws_the_magnitudes_that_wandb_gets_and_none_for_a_first_release_record(show):
    heavy_run("run")
    (chart,) = panels.draw(
        [p for p in panels.TENSOR_PANELS if p.key == "magnitudes"], RunSource(trackdiag.load("run"), "")
    )
    page = show("run")
    for mark, state in (("rect", "finite"), ("symbol", "percentile")):
        drawn = page.locator(f"#chart-magnitudes .mark-{mark}.role-mark path").count()
        assert drawn == sum(row["state"] == state for row in chart.rows) > 0
    shutil.copytree(ROOT / "tests/fixtures/v1", "old")
    assert show("old").locator("#chart-distribution").is_visible() and page.locator("#chart-magnitudes").is_hidden()


@pytest.mark.slow
def test_names_stay_text_everywhere(show):
    model = nn.Sequential()
    model.add_module(HOSTILE, nn.Linear(6, 3))
    x, names = torch.randn(8, 6), [HOSTILE, *"bcdef"]
    probe = trackdiag.probe(lambda: trackdiag.saliency(model, x, names=names), name=HOSTILE)
    record("<i>run", model, probes=[probe, trackdiag.probe(lambda: 1.0, name="[red]")])
    page = show("<i>run")
    assert page.locator("main b, main i").count() == 0 and page.inner_text("h1") == "<i>run"
    assert column(page, 2) == [HOSTILE] and HOSTILE in page.text_content("#chart-grad_rms")
    assert page.get_by_text(f"{HOSTILE} at step 20").count() == 1


@pytest.mark.slow
def test_a_users_metrics_draw_and_their_texts_stay_text(show):
    class Worded(trackdiag.Measurement):
        metrics = tuple(trackdiag.Metric(name, HOSTILE, title=HOSTILE, unit=HOSTILE) for name in ("one", "two"))

        def on_forward(self, call):
            return {"one": 1.0, "two": call.output.mean()}

    def alarm(history):
        yield trackdiag.Finding("alarm", "info", "", history.step, HOSTILE)

    def lost(history):
        yield trackdiag.Finding("lost", "info", "", history.step, HOSTILE)

    alarm.charts, lost.charts = ["peak"], [HOSTILE]
    for folder in ("runs/a", "runs/b"):
        measured_run(folder, Worded(), rules=[alarm, lost])
    for folder, key in (("runs", "#chart-sweep_{}_last"), ("runs/a", "#chart-{}")):
        page = show(folder)
        for metric in (*METRICS.values(), *Worded.metrics):
            assert page.inner_text(f"{key.format(metric.name)} .doc") == metric.doc
        assert page.text_content(f"{key.format('one')} svg").count(HOSTILE) == 2 and not page.locator("main b").count()
    assert page.get_by_text(f"This run has no chart of {HOSTILE}.").count() == 1
    page.get_by_text("See the chart of peak").click()
    assert page.locator(".chart:target").get_attribute("id") == "chart-peak"


@pytest.mark.filterwarnings("ignore::trackdiag.TrackdiagWarning")
@pytest.mark.slow
def test_nan_is_marked_and_a_live_or_empty_run_has_a_page(show):
    model = mlp()
    with trackdiag.watch(model, every=1, dir="live") as monitor:
        assert "no samples yet" in show("live").inner_text(".headline")
        optimizer = train(model, 2, after=lambda _, loss: monitor.log({"loss": loss}))
        model[2].bias.data[0] = math.nan
        train(model, 1, optimizer, after=lambda _, loss: monitor.log({"loss": loss}))
        monitor.flush()
        page = show("live")
    for key in ("grad_rms", "loss"):
        assert "NaN or inf" in page.text_content(f"#chart-{key}")
        assert page.locator(
            f"#chart-{key} .role-mark [fill='#D55E00'], #chart-{key} .role-mark [stroke='#D55E00']"
        ).count()
    assert page.locator("td.nonfinite").count() and "diverged" in page.inner_text("dl")


@pytest.mark.slow
def test_runs_of_different_models_and_lengths_compare(show):
    record("runs/short", steps=3)
    record("runs/deep", nn.Sequential(mlp(), nn.Tanh(), nn.Linear(3, 3)))
    Path("runs/junk").mkdir()
    Path("runs/junk/record.sqlite").write_text("not a database" * 20)
    page = show("runs")
    assert "No setting is clearly best" in page.inner_text(".headline")
    assert "1 unreadable" in page.inner_text("section:has-text('Settings, best first') table")
    assert "run=short" in page.text_content("#chart-sweep_loss") and "run=deep" in page.text_content(
        "#chart-sweep_grad_rms_last"
    )


@pytest.mark.parametrize("cache", ["cache", "/dev/null/cache"])
def test_the_bundle_is_the_same_from_the_cache_and_where_none_can_be_written(cache, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath(cache))
    assert vega_bundle.__wrapped__() == vega_bundle.__wrapped__() == vl_convert.javascript_bundle()
    assert len(list(Path().rglob("*.*"))) == (cache == "cache")


@pytest.mark.slow
def test_no_name_breaks_or_stretches_the_page(show):
    names = [name for name in AWKWARD if name == storable(name)]
    model = nn.Sequential()
    for name in names:
        model.add_module(name.replace(".", ","), nn.Linear(6, 6))
    scores = trackdiag.FeatureScores(names, range(1, len(names) + 1), measure=names[-1])
    probe = trackdiag.probe(lambda: scores, name=names[-2])

    def alarm(history):
        yield trackdiag.Finding(names[-2], "info", names[-2], history.step, names[-2], {names[-2]: 1.0})

    for folder, keys in (("runs/a\n", AWKWARD[::2]), ("runs/b\udcff", AWKWARD[1::2])):
        with trackdiag.watch(model, dir=folder, probes=[probe], rules=[alarm], measure=False) as monitor:
            train(model, 2, after=lambda step, _, keys=keys: monitor.log(dict.fromkeys(keys, step)))
        page = show(folder)
        assert page.locator("#section-0 .chart").count() == len(keys) + 2 and len({*column(page, 2)}) == len(names)
        page.select_option("select", index=2 * len(names) - 1)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert max(chart.bounding_box()["height"] for chart in page.locator(".chart:visible").all()) < 1300
    assert show("runs").evaluate("document.documentElement.scrollWidth <= innerWidth")
