"""What W&B gets of the catalog's charts and of a user's metrics."""

import pytest

from tests.support.measured import METRICS, measured_run
from tests.support.offline import finished
from trackdiag import TrackdiagWarning
from trackdiag.sinks.wandb import media
from trackdiag.sinks.wandb.media import _tell_left_out
from trackdiag.views import panels, specs

# A preset's name holds a hash of its spec. Runs and saved workspaces in users' W&B projects refer to these.
RELEASED_PRESETS = [
    "trackdiag-heatmap-090d03f563",
    "trackdiag-fractions-0a034375d1",
    "trackdiag-profile-aaca34d3aa",
    "trackdiag-curves-d6c5112171",
    "trackdiag-distribution-d4ce14d7f1",
    "trackdiag-band-bd74ddd5cf",
    "trackdiag-bars-40b3e98a04",
    "trackdiag-image-3979176a8b",
]


def test_the_released_presets_keep_their_specs():
    assert set(RELEASED_PRESETS) <= set(map(specs.preset_name, specs.KINDS))


def test_a_users_metrics_reach_wandb_as_series_and_pictures_up_to_the_limit_on_charts(run, monkeypatch):
    monkeypatch.setattr(panels, "PANELS", [])  # drawing them takes seconds
    monkeypatch.setattr(media, "_tell_left_out", _tell_left_out)
    monkeypatch.setattr(media, "MOST_CHARTS", 2)  # the first curve, and the first metric
    with pytest.warns(TrackdiagWarning, match="left out: votes, shift, spread, size"):
        record = measured_run("run", commit=True, signals=["grad"], logs=lambda _: {})
        logged = finished(run)
    keys = [key for key in record.reports[-1].scalars if key.partition("/")[0] in METRICS]
    assert {"peak/1", "votes/2[2]", "size/2.weight"} <= set(keys)
    for key in keys:
        series = record.series(key)
        assert logged.series(key) == pytest.approx(dict(zip(series.steps, series.values, strict=True)))
        assert logged.axes[key] == "trackdiag/step"
    assert (logged.file.parent / "files" / logged.series("pictures/peak")[6]["path"]).read_bytes()[1:4] == b"PNG"
