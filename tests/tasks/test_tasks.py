"""Short runs of each task. `benchmarks/tasks.py` holds them to their targets at full length, over several seeds."""

import ast
import sys

import pytest
import torch

import trackdiag
from tests.support.glossary import assert_documented
from tests.support.offline import offline_runs
from tests.support.toy import ROOT, trackdiag_train
from trackdiag.tasks.entity_attention import EntityNetwork

pytestmark = pytest.mark.filterwarnings("error::trackdiag.TrackdiagWarning")


def train(*overrides):
    assert trackdiag_train(*overrides, "hydra.run.dir=run") == 0
    history = trackdiag.load("run")
    assert not any(report.withheld for report in history.reports)
    assert not [finding for finding in history.findings if finding.severity != "info"]
    return history, offline_runs("run")[0]


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["task=cartpole"], "policy/kl"),
        (["task=nearest_entity"], "val/loss"),
        (["task=dodge"], "policy/clip_fraction"),
        (["task=world_model", "task.count=1000"], "val/shuffled_loss"),
    ],
    ids=["cartpole", "nearest_entity", "dodge", "world_model"],
)
@pytest.mark.mostly_slow
def test_a_task_takes_two_steps_and_logs_its_own_keys(overrides, key):
    assert trackdiag_train(*overrides, "steps=2", "wandb.mode=disabled", "hydra.run.dir=run") == 0
    history = trackdiag.load("run")
    assert history.steps == (1, 2) and history.series(key).steps[-1] == 2 and not history.reports[-1].withheld


@pytest.mark.slow
def test_cartpole_improves_and_names_its_features():
    history, logged = train("task=cartpole", "steps=60", "tensorboard=true")
    returns = history.series("episode/return").values
    assert returns[-1] > 2 * returns[0] and history.reports[-1].attributions["saliency"].top(1)[0][0].startswith("pole")
    assert list((history.path.parent / "tensorboard").iterdir())
    assert_documented(logged, ["Every watch", "Saliency and probes", "Policies"])


@pytest.mark.slow
def test_pong_runs_the_emulator_against_transitions():
    history, logged = train("task=pong", "steps=2", "task.probe_every=2", "task.envs.count=4", "task.batch_size=8")
    assert history.reports[-1].attributions["saliency"].shape == (4, 84, 84)
    assert logged.axes["policy/kl"] == "transitions" and logged.series("transitions") == {1: 44, 2: 52}
    assert_documented(logged, ["Every watch", "Saliency and probes", "Policies"])


@pytest.mark.slow
def test_nearest_entity_beats_any_linear_fit_and_logs_each_attention_parameter():
    history, logged = train("task=nearest_entity", "steps=400")
    assert history.series("val/loss").values[-1] < 0.012
    assert all(
        logged.series(f"{section}/attention.query.weight") for section in ("param_mean", "param_std", "grad_norm")
    )


@pytest.mark.slow
def test_dodge_shows_actor_and_critic_apart():
    history, logged = train("task=dodge", "steps=16", "norm.encoder=before", "norm.placement=pre", "norm.affine=false")
    scalars = history.reports[-1].scalars
    parts = scalars["part_grad_norm/actor"] ** 2 + scalars["part_grad_norm/critic"] ** 2
    assert parts**0.5 == pytest.approx(scalars["global/grad_norm"])
    assert {"policy/clip_fraction", "policy/explained_variance"} < set(scalars)
    assert_documented(logged, ["Policies"])


def test_the_dodge_environment_is_a_proper_one():
    from gymnasium.utils.env_checker import check_env

    from trackdiag.tasks.dodge_env import DodgeEnv, random_survival

    check_env(DodgeEnv(), skip_render_check=True)
    assert 10 < random_survival(30) < 40


@pytest.mark.slow
def test_the_world_model_finds_the_physics_and_its_twin_finds_nothing():
    history, logged = train("task=world_model", "steps=300", "task.count=10000")
    found = history.reports[-1].attributions
    assert found["sensitivity"].values == pytest.approx([0, 0.195, 0, 0.293], abs=0.03)
    assert abs(found["importance"].baseline).max() < 0.05 < found["action_importance"].values.min()
    assert "baseline" in logged.table("tables/importance")[0]
    assert_documented(logged, [])


@pytest.mark.parametrize("placement", ["none", "pre", "post"])
@pytest.mark.parametrize("encoder", ["none", "before", "after"])
def test_entity_attention_ignores_padding_and_sees_itself_alone(placement, encoder):
    model = EntityNetwork(2, 4, 3, placement=placement, encoder=encoder, affine=False).half()
    own, entities, real = (
        torch.randn(3, 2).half(),
        torch.randn(3, 5, 4).half(),
        torch.arange(5) < torch.tensor([[0], [0], [3]]),
    )
    output = model(own, entities, real)
    assert output.isfinite().all() and not torch.equal(output[0], output[1])
    assert torch.equal(output, model(own, entities * real[..., None], real))
    assert not [name for name, p in model.named_parameters() if "norm" in name]


@pytest.mark.parametrize(
    ("override", "module", "extra"),
    [
        ("task=cartpole", "gymnasium", "rl"),
        ("task=dodge", "gymnasium", "rl"),
        ("task=pong", "ale_py", "atari"),
        ("tensorboard=true", "tensorboard", "tensorboard"),
    ],
)
def test_a_missing_extra_gives_its_install_command(override, module, extra, monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, module, None)
    for name in ("dodge", "dodge_env"):
        monkeypatch.delitem(sys.modules, f"trackdiag.tasks.{name}", raising=False)
        monkeypatch.delattr(trackdiag.tasks, name, raising=False)
    assert trackdiag_train(override) == 2
    assert f'pip install ".[{extra}]"' in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_tasks_use_the_public_api_alone():
    for file in (ROOT / "trackdiag/tasks").glob("*.py"):
        modules = {node.module for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)}
        assert not {m for m in modules if m.startswith("trackdiag.") and not m.startswith("trackdiag.tasks")} - {
            "trackdiag.training"
        }
