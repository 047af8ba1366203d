"""The project's one saved view, against the loopback stand-in."""

import json

import pytest

from tests.support.forked import forked
from tests.support.stand_in import ENTITY
from tests.support.toy import CUSTOM, ROOT
from trackdiag import load_checkpoint
from trackdiag.cli import main


def sections_of(view):
    return {section["name"]: section for section in json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]}


@pytest.mark.slow
def test_a_sweep_and_the_dashboard_command_keep_one_view_and_leave_the_others(stand_in):
    theirs = {"id": "theirs", "name": "nw-k3j2h1g0f9e-v", "displayName": "trackdiag", "spec": "{}"}
    stand_in.views["theirs"] = dict(theirs)
    sweep = "-m", *CUSTOM, "steps=2", "optimizer.lr=0.1,0.001", "seed=0,1", "diagnostics.public_presets=true"
    done = forked(ROOT / "train_example.py", *sweep, "hydra.sweep.dir=sweep", **stand_in.variables)
    # The first job saves the view while it trains, and the third has the same seed.
    assert load_checkpoint("sweep/0")["random"][0]["python"] == load_checkpoint("sweep/2")["random"][0]["python"]
    assert done.stderr.count("the W&B workspace is at") == 2
    (ours,) = (view for view in stand_in.views.values() if view != theirs)
    effects, overview, *_ = sections_of(ours).values()
    assert (effects["name"], effects["isOpen"], overview["name"]) == ("Effects by factor", True, "Overview")
    said = effects["panels"][0]["config"]["value"]
    assert r"optimizer\.lr" in said and said.replace("\\", "").split("\n\n")[0] in done.stdout
    assert {call["access"] for call in stand_in.calls["CreateCustomChart"]} == {"PUBLIC"}

    done = forked("-m", "trackdiag", "dashboard", f"{ENTITY}/trackdiag", **stand_in.variables)
    assert set(stand_in.views) == {"theirs", ours["id"]} and stand_in.views["theirs"] == theirs
    sections = sections_of(stand_in.views[ours["id"]])
    assert next(iter(sections)) == "Overview" and sections["Effects by factor"]["panels"][0]["config"]["value"] == said
    panels = [panel for section in sections.values() for panel in section["panels"]]
    used = {panel["config"]["panelDefId"].partition("/")[2] for panel in panels if panel["viewType"] == "Vega2"}
    assert used and used <= set(stand_in.presets) and f"/{ENTITY}/trackdiag?nw=" in done.stdout


@pytest.mark.parametrize(("project", "words"), [("digits", "ENTITY/PROJECT"), ("team/digits", "wandb login")])
def test_the_dashboard_command_refuses_clearly(project, words, capsys):
    assert main(["dashboard", project]) == 2 and words in capsys.readouterr().err
