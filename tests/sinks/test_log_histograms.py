"""Histograms of magnitudes reach a dashboard, and only for the tensors that need them."""

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import glossary
from tests.support.magnitudes import heavy_run
from tests.support.offline import finished
from trackdiag import Report, TensorBoardSink
from trackdiag.core.notices import Notices
from trackdiag.reduce import reduce
from trackdiag.reduce.partials import summarise
from trackdiag.sinks.keys import Keys


def test_wandb_and_tensorboard_get_the_true_counts_on_a_log10_axis(run):
    grads = heavy_run("run", commit=True, sinks=[TensorBoardSink("events")])
    logged, events = finished(run), EventAccumulator("events", {"histograms": 0}).Reload()
    sent = logged.series("grad_log_hist/weight")
    assert list(sent) == [1, 2, 3] and logged.axes["grad_log_hist/weight"] == "trackdiag/step"
    for (step, grad), event in zip(grads.items(), events.Histograms("grad_log_hist/weight"), strict=True):
        counts, edges = sent[step]["values"], sent[step]["bins"]
        assert counts == np.histogram(np.log10(np.abs(grad[grad != 0])), edges)[0].tolist()
        assert sum(counts) == np.count_nonzero(grad) and np.diff(edges) == pytest.approx(np.log10(2))
        assert (event.histogram_value.bucket[1:], event.histogram_value.bucket_limit) == (counts, edges)
    assert logged.series("grad_hist/weight") and not logged.series("param_log_hist/weight")
    glossary.assert_documented(logged, [])


def log_histograms(keys, tensors, histograms=True):
    table = summarise(dict(zip(tensors, reduce(list(tensors.values()), histograms), strict=True)), histograms)
    found = keys.histograms(Report(1, tensors={"act": table}))
    return {key.removeprefix("act_log_hist/"): edges for key, _, edges in found if "_log_hist/" in key}


def test_which_tensors_get_one_and_that_they_keep_it():
    normal, keys = torch.randn(1000), Keys(Notices())
    readable = {
        "normal": normal,
        "mostly zero": (normal - 1).relu(),
        "constant": torch.ones(1000),
        "zero": torch.zeros(1000),
        "few": torch.tensor([1e-9, 1e-8, 1.0]),
        "crowded far from zero": torch.cat([1 + normal / 1e4, torch.tensor([1.5])]),
    }
    crowded = {"outlier": torch.cat([normal, torch.tensor([1e4])]), "negative": -(30 * normal.double()).exp()}
    assert not log_histograms(keys, crowded, histograms=False)
    sent = log_histograms(keys, readable | crowded)
    assert set(sent) == set(crowded) and len(sent["negative"]) == 65 and np.isfinite(sent["negative"]).all()
    assert set(log_histograms(keys, {"outlier": normal, "negative": torch.zeros(9)})) == {"outlier"}
