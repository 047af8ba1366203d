"""Sweeps of real runs, in which the cause of the difference is planted."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from trackdiag import load, watch
from trackdiag.analysis.comparison import Comparison
from trackdiag.analysis.depth import Depth
from trackdiag.cli import main
from trackdiag.store import run_file
from trackdiag.store.runs import find_runs
from trackdiag.views import sweeps

pytestmark = pytest.mark.filterwarnings("ignore::trackdiag.TrackdiagWarning")


def record(folder, model, steps=1, **config):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    with watch(model, optimizer, dir=folder, rules=False) as monitor:
        for _ in range(steps):
            x = torch.randn(64, 6)
            loss = nn.functional.cross_entropy(model(x), x[:, :3].argmax(1))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            monitor.log({"train/loss": loss})
    run_file.update(Path(folder), config=config, status="finished")


def test_the_reason_names_the_layer_whose_gradient_was_scaled_down(capsys):
    for seed in range(5):
        for scale in (1.0, 0.01):
            torch.manual_seed(seed)
            model = nn.Sequential(nn.Linear(6, 2), nn.Tanh(), nn.Linear(2, 3))
            model[0].weight.register_hook(lambda grad, scale=scale: grad * scale)
            record(f"sweep/{scale}-{seed}", model, 100, scale=scale, seed=seed)
    assert main(["compare", "sweep", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    (effect,) = result["effects"]
    assert effect["levels"] == ["1.0", "0.01"] and effect["significant"]
    assert effect["interval"][0] < effect["difference"] < effect["interval"][1] < 0
    assert "the gradient RMS of layer 0 starts 100 times smaller" in result["summary"][0]
    assert "do not prove their cause" in result["summary"][-2]


def layers(placement):
    def hidden(inputs):
        norm = [nn.LayerNorm(8)] * (placement != "none")
        return [nn.Linear(inputs, 8), *([*norm, nn.ReLU()] if placement == "pre" else [nn.ReLU(), *norm])]

    return nn.Sequential(*hidden(6), *hidden(8), nn.Linear(8, 3))


@pytest.mark.parametrize("placements", [("none", "pre", "post"), ("pre", "post")])
def test_one_position_is_one_layer_although_norms_renumber_a_sequence(placements):
    for placement in placements:
        record(f"sweep/{placement}", layers(placement), placement=placement, seed=0)
    depth = Depth([load(f"sweep/{placement}").report(1) for placement in placements])
    for kind, count in ((nn.Linear, 3), (nn.ReLU, 2)):
        roles = {
            tuple(depth.place(run, name).role for name, m in layers(placement).named_children() if isinstance(m, kind))
            for run, placement in enumerate(placements)
        }
        assert len(roles) == 1 and len(set(roles.pop())) == count
    charts = {chart.key: chart for chart in sweeps.sweep_charts(Comparison(find_runs(["sweep"])))}
    rows = charts["sweep_grad_rms_first"].rows
    assert len(rows) == 3 * len(placements) and len({(row["x"], row["label"]) for row in rows}) == 3
