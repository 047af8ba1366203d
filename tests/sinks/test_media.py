"""What W&B gets of the catalog's charts and of a user's metrics."""

import pytest

from tests.support.measured import METRICS, measured_run
from tests.support.offline import finished
from trackdiag import TrackdiagWarning
from trackdiag.sinks.wandb import media
from trackdiag.sinks.wandb.media import _tell_left_out
from trackdiag.views import panels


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
