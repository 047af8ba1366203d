"""Comparing settings at their own best rates, on scores that are written out or simulated."""

import dataclasses
import itertools
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks import effects as simulation
from tests.analysis.test_effects import Scored, run_of
from trackdiag import InputError
from trackdiag.analysis import leads
from trackdiag.analysis.comparison import Comparison
from trackdiag.store.runs import Run
from trackdiag.views import sweeps
from trackdiag.views.sources import SweepSource

NAN, START = math.nan, 4.6
RATES = 0.001, 0.01, 0.1


def runs_of(table, key="val/loss", seeds=1, start=START, **config):
    """A run for each norm, rate and seed. Seeds differ by about 0.002."""
    random = np.random.default_rng(0)
    return [
        run_of([start, end + (seeds > 1) * random.normal(0, 0.002)], seed, key, norm=norm, lr=lr, **config)
        for norm, ends in table.items()
        for lr, end in zip(RATES, ends, strict=True)
        for seed in range(seeds)
    ]


def by_norm(runs, **options):
    return {own["setting"]["norm"]: own for own in Comparison(runs, **options).as_json()["tuned"]}


def test_each_setting_gets_its_best_rate_and_a_lost_run_counts_as_its_first_value():
    tuned = by_norm(runs_of({"post": (2.4, 2.3, 9.0), "none": (2.1, 2.2, NAN), "pre": (2.5, 2.2, 2.3)}))
    assert [(norm, own["best"], own["score"], own["at_edge"]) for norm, own in tuned.items()] == [
        ("none", 0.001, 2.1, True),
        ("pre", 0.01, 2.2, False),
        ("post", 0.01, 2.3, False),
    ]
    assert [own["sensitivity"] for own in tuned.values()] == pytest.approx([2.6 / 3, 0.4 / 3, 2.4 / 3])


@pytest.mark.parametrize("first", [NAN, 1e9])
def test_a_run_that_blew_up_before_its_first_value_counts_as_untrained(first):
    runs = runs_of({"a": (2.4, 2.2, 2.3), "b": (2.4, 2.2, 2.3)})
    runs[-1] = run_of([first, NAN], 0, "val/loss", norm="b", lr=0.1)
    assert by_norm(runs)["b"]["curve"][-1]["score"] == START


@pytest.mark.parametrize("status", ["failed", "killed"])
def test_a_crash_is_no_divergence_and_its_rate_counts_for_no_setting(status):
    runs = runs_of({"a": (2.4, 2.2, 3.0), "b": (2.4, 2.2, 3.0)})
    runs[-1] = run_of([START, 4.0], 0, "val/loss", status, norm="b", lr=0.1)
    assert [own["sensitivity"] for own in by_norm(runs).values()] == pytest.approx([0.1, 0.1])


def test_one_lucky_seed_does_not_beat_three_but_stops_a_rival_from_winning():
    runs = runs_of({"a": (2.4, 2.2, 2.3), "b": (2.4, 2.3, 2.5)}, seeds=3)
    runs.append(run_of([START, 2.1], 0, "val/loss", norm="b", lr=0.03))
    assert by_norm(runs)["b"]["best"] == 0.01
    assert Comparison(runs).verdict().endswith("too few seeds to rule out norm=b.")
    assert "With norm=b, lr=0.03 scored better, but needs more seeds to count." in Comparison(runs).summary()


def test_the_winner_is_the_best_at_its_own_rate_and_not_on_average():
    runs = runs_of({"steady": (2.32, 2.3, 2.32), "sharp": (2.4, 2.2, NAN), "lost": (NAN,) * 3}, seeds=3)
    tuned, averaged = Comparison(runs), Comparison(runs, tune=False)
    assert tuned.verdict().startswith("The best setting on val/loss is norm=sharp, with")
    assert tuned.brief()[-2].startswith("The least sensitive to lr from 0.001 to 0.1 is norm=steady")
    assert "Every run of norm=lost diverged." in tuned.brief()
    assert [(e.levels, e.significant) for e in tuned.design.effects] == [(("sharp", "steady"), True)]
    assert averaged.design.effects[0].levels == ("steady", "sharp")


def test_a_tie_names_the_settings_at_the_top():
    runs = runs_of({"a": (2.4, 2.2, 2.3), "b": (2.2, 2.3, 2.4), "c": (2.6, 2.5, 2.6)}, seeds=3)
    verdict = Comparison(runs).verdict()
    assert verdict.endswith(" tie.")
    assert [f"norm={norm}" in verdict for norm in "abc"] == [True, True, False]


def test_one_seed_names_no_least_sensitive_setting():
    said = Comparison(runs_of({"a": (2.4, 2.2, 2.3), "b": (2.4, 2.21, 2.35)})).brief()[-2]
    assert said.startswith("No setting is clearly the least sensitive")
    assert "most sensitive" not in said


def test_a_setting_that_learns_at_no_rate_is_not_praised_for_its_flat_curve():
    runs = runs_of({"good": (2.4, 2.2, 2.3), "stuck": (4.5, 4.5, 4.5)}, seeds=3)
    assert "Even at its best, norm=stuck is worse than norm=good is on average." in Comparison(runs).brief()[-2]


def test_a_stray_run_with_no_config_is_left_out_by_name():
    stray = Run(Path("runs/stray"), Scored([START, 2.0], "val/loss"))
    comparison = Comparison([*runs_of({"a": (2.4, 2.2, 2.3), "b": (2.5, 2.4, 2.5)}), stray])
    assert [own.setting for own in comparison.tuned] == [{"norm": "a"}, {"norm": "b"}]
    assert comparison.verdict().endswith("Left out: runs/stray (no config).")


def test_effects_compare_only_settings_that_differ_in_one_factor():
    runs = runs_of({"pre": (2.4, 2.2, 2.3), "post": (2.5, 2.6, 2.7)}, seeds=3, qk=False)
    runs += runs_of({"post": (2.6, 2.5, 2.4)}, seeds=3, qk=True)
    effects = {effect.factor: effect.difference for effect in Comparison(runs).design.effects}
    assert effects == pytest.approx({"norm": -0.3, "qk": -0.1}, abs=0.01)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (lambda lr: {"learning_rate": lr}, "learning_rate"),
        (lambda lr: {"min_lr": lr / 10, "optim": {"lr": lr}, "out": f"runs/{lr}"}, "optim.lr"),
        (lambda lr: {"eta": lr}, "eta"),
        (lambda lr: {}, "optimizer_settings.0.lr"),
    ],
)
def test_the_rate_is_found_under_any_key_and_counted_once(config, key):
    runs = []
    for norm, lr in itertools.product("ab", RATES):
        runs.append(run_of([START, 2 + lr], 0, "loss", norm=norm, **config(lr), optimizer_settings={"0": {"lr": lr}}))
        runs[-1].record.meta = {"optimizers": {"0": {"lr": lr}}, "status": "finished"}
    comparison = Comparison(runs)
    assert comparison.tuned_key == key
    assert [own.setting for own in comparison.tuned] == [{"norm": "a"}, {"norm": "b"}]


def test_runs_that_differ_in_the_rate_alone_are_tuned_only_on_request():
    runs = runs_of({"a": (2.4, 2.2, 2.3)})
    assert not Comparison(runs).tuned
    assert Comparison(runs, tune="lr").verdict() == "The best val/loss is 2.2 at lr=0.01."


@pytest.mark.parametrize(("metric", "best"), [("skill", 0.01), ("skill:max", 0.01), ("skill:min", 0.1)])
def test_the_direction_of_a_metric_is_told_or_follows_training(metric, best):
    runs = runs_of({"a": (5, 7, 3), "b": (5, 7, 3)}, "skill", start=4)
    runs += runs_of({"c": (5, 7, 6)}, "skill", start=4)
    assert by_norm(runs, metric=metric)["a"]["best"] == best


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"metric": "accuracy"}, "They logged val/loss"),
        ({"tune": "decay"}, "the runs differ, norm, lr"),
        ({"tune": "norm"}, "must be numbers"),
        ({"across": "lr"}, "not the tuned key"),
    ],
)
def test_a_wrong_option_is_refused_with_its_cause(options, said):
    with pytest.raises(InputError, match=said):
        Comparison(runs_of({"a": (2.4, 2.2, 2.3), "b": (2.4, 2.2, 2.3)}), **options)


def test_runs_with_no_seed_are_not_said_to_differ_by_it():
    assert "have the same config" in Comparison([run_of(score, None, a=1) for score in (0.5, 0.6)]).verdict()


def test_an_interval_that_says_nothing_is_not_printed():
    scores = {"a": (0.5, 0.7), "b": (0.6, 0.65)}
    comparison = Comparison([run_of(own[seed], seed, norm=norm) for norm, own in scores.items() for seed in (0, 1)])
    assert "interval" not in " ".join(comparison.summary())


@pytest.mark.parametrize("sign", [1, -1])
def test_the_first_chart_marks_the_best_and_is_not_flattened_by_lost_runs(sign):
    table = {"a": sign * np.array([2.4, 2.2, NAN]), "b": sign * np.array([2.3, 2.35, 4.0])}
    sweep = SweepSource(Comparison(runs_of(table, "val/loss" if sign > 0 else "episode/return", start=sign * START)))
    rows = sweeps.sweep_panels(sweep)[0].plot(sweep).rows
    marks = {(row["series"], row["x"]): row["state"] for row in rows if row["state"] not in ("finite", "limit")}
    assert marks == {
        ("norm=a", 0.01): "best",
        ("norm=a", 0.1): "diverged",
        ("norm=b", 0.001): "best",
        ("norm=b", 0.1): "off the scale",
    }
    assert max(abs(row["value"]) for row in rows) < 2.8


@given(st.integers(0, 1000), st.integers(3, 6))
def test_with_one_rate_that_trains_the_interval_is_that_of_a_paired_t_test(seed, seeds):
    ends = np.random.default_rng(seed).uniform(2, 3, size=(2, seeds))
    runs = [
        run_of([START, end if lr < 1 else NAN], seed, "val/loss", norm=norm, lr=lr)
        for (norm, seed), end in np.ndenumerate(ends)
        for lr in (0.1, 1)
    ]
    first, second = Comparison(runs).tuned
    peer = stats.ttest_rel(*sorted(ends, key=np.mean)).confidence_interval(0.95)
    assert leads.contrast([(1, first), (-1, second)], False, float, 0.05).interval == pytest.approx(tuple(peer))


@pytest.mark.slow
@pytest.mark.parametrize("grid", [simulation.Grid(), simulation.Grid(noise=3, curvature=(0, 4), ragged=True)])
def test_equal_tuned_scores_rarely_have_a_winner(grid):
    assert simulation.winners(grid, 600) <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("grid", [simulation.Grid(seeds=3), simulation.Grid(seeds=8, growth=1.5, ragged=True)])
def test_equal_curves_rarely_have_a_least_sensitive_one(grid):
    assert simulation.least_sensitives(grid, 300) <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "seeds"), [(2, 6), (6, 8)])
def test_a_lead_of_two_seed_deviations_is_found(settings, seeds):
    grid = simulation.Grid(settings, seeds, ragged=True)
    assert simulation.winners(dataclasses.replace(grid, lead=2), 200) >= 0.8
