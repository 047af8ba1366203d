"""The verdict on folders of stored runs: what it may name as best, and what it must leave out."""

import collections
import itertools
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import vl_convert
from scipy import stats
from torch import nn

import trackdiag
from tests.support.written_runs import write_run
from trackdiag.analysis import leads, tuning
from trackdiag.analysis.outcomes import Outcome
from trackdiag.core.drawing.specs import COLOURS
from trackdiag.store import run_file
from trackdiag.views import sweeps

START, NAN = 4.6, math.nan
KINDS = ("tied", "apart", "unlike", "crashed", "unfinished", "diverged", "plain", "mixed")


def write(name, end, config=None, **options):
    write_run(f"runs/{name}", {"val_loss": [START, end]}, config, **options)


def sweep(**ends):
    for norm, own in ends.items():
        for seed, end in enumerate(own):
            write(f"{norm}{seed}", end, {"norm": norm, "seed": seed})


def winner_of(comparison):
    found = re.match(r"The best setting on \S+ is (.*?), with", comparison.verdict())
    return found and found[1]


def draw(folder, kind, random):
    """Writes a folder. Returns the scores that count, by setting and seed, and the runs that must be left out."""
    scores, left_out = collections.defaultdict(dict), set()
    gap = 0 if kind == "tied" else random.choice([0, 0.03, 0.1, 0.4])
    luck, seeds = random.normal(0, 0.02 * random.integers(2), 5), random.integers(1, 6)
    for place, norm in enumerate("abcd"[: random.integers(2, 5)]):
        for seed in range(seeds):
            name, config, status = f"{norm}{seed}", {"norm": norm, "seed": seed}, "finished"
            end = 2 + gap * place + luck[seed] + random.normal(0, 0.02)
            mishap = random.choice(KINDS[3:7]) if kind == "mixed" else kind
            if kind == "plain":
                config = None
            elif kind == "unlike":
                config["dataset"] = norm
            elif mishap in ("crashed", "unfinished") and random.random() < 0.3:
                end, status = 0.1, "failed" if mishap == "crashed" else random.choice(["running", "interrupted"])
                left_out.add(name)
            elif mishap == "diverged" and random.random() < 0.2:
                end = NAN
            if kind not in ("plain", "unlike") and name not in left_out:
                scores[f"norm={norm}"][seed] = START if math.isnan(end) else end
            write_run(f"{folder}/{name}", {"val_loss": [START, end]}, config, status, 0.1 + place * (kind == "plain"))
    if kind == "mixed":
        write_run(f"{folder}/stray", {"val_loss": [START, 0.1]}, random.choice([None, {"width": 3}]))
        left_out.add("stray")
    return {name: own for name, own in scores.items() if set(own.values()) != {START}}, left_out


def p_value(ours, theirs):
    """Of a two-sided t-test, which is paired if the seeds are the same."""
    first, second = ([own[seed] for seed in sorted(own)] for own in (ours, theirs))
    if ours.keys() == theirs.keys():
        return stats.ttest_rel(first, second).pvalue
    return stats.ttest_ind(first, second, equal_var=False).pvalue


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 14), marks=pytest.mark.slow)], ids=["few", "many"])
def test_a_winner_is_named_only_if_scipy_finds_it_ahead_of_every_other_setting(seeds):
    winners = 0
    for seed in seeds:
        random = np.random.default_rng(seed)
        for kind in KINDS:
            scores, left_out = draw(folder := f"{kind}{seed}", kind, random)
            comparison = trackdiag.compare(folder)
            if scores:
                assert {run.folder.name for run in comparison.left_out} == left_out, folder
                assert ("Left out: " in comparison.verdict()) == bool(left_out), folder
            if (winner := winner_of(comparison)) is None:
                continue
            winners += 1
            ours = scores.pop(winner)
            assert scores, folder
            for theirs in scores.values():
                assert np.mean([*ours.values()]) < np.mean([*theirs.values()]), folder
                assert p_value(ours, theirs) < 0.05, folder
            assert comparison.settings[0].label == winner, folder
    assert winners >= len(seeds) / 2


def draw_tuned(folder, gap, random):
    """Writes a sweep in which each setting has its own best rate, where it is `gap` behind the one before it.

    Some runs crash with a fine score, and some diverge at the highest rate. Returns the scores that count.
    """
    scores, rates = collections.defaultdict(lambda: collections.defaultdict(list)), (0.01, 0.1, 1.0)
    luck = random.normal(0, 0.02 * random.integers(2), random.integers(2, 5))
    for place, norm in enumerate("abc"[: random.integers(2, 4)]):
        best, steepness = random.integers(2), random.choice([0, 0.3])
        for (at, lr), seed in itertools.product(enumerate(rates), range(len(luck))):
            end = 2 + gap * place + steepness * (at - best) ** 2 + luck[seed] + random.normal(0, 0.02)
            end, status = (NAN if at == 2 and random.random() < 0.3 else end), "finished"
            if random.random() < 0.05:
                end, status = 0.1, "failed"
            else:
                scores[f"norm={norm}"][lr].append(START if math.isnan(end) else end)
            config = {"norm": norm, "lr": lr, "seed": seed}
            write_run(f"{folder}/{norm}{at}{seed}", {"val_loss": [START, end]}, config, status, lr)
    return scores


@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 11), marks=pytest.mark.slow)], ids=["few", "many"])
def test_with_a_tuned_rate_only_the_truly_best_setting_wins_and_a_tie_has_no_winner(seeds):
    winners = collections.Counter()
    for seed, gap in itertools.product(seeds, (0, 0.4)):
        scores = draw_tuned(folder := f"tuned{seed}-{gap}", gap, np.random.default_rng([seed, bool(gap)]))
        comparison = trackdiag.compare(folder)
        assert comparison.tuned_key == "lr", folder
        for own in comparison.tuned:
            assert own.score == pytest.approx(np.mean(scores[own.label][own.best])), folder
        winners[gap, winner_of(comparison)] += 1
    assert {(gap, winner) for gap, winner in winners if winner} == {(0.4, "norm=a")}
    assert winners[0.4, "norm=a"] >= len(seeds) / 2


def test_a_rate_at_which_every_seed_collapses_to_one_loss_is_no_evidence_of_low_noise():
    random = np.random.default_rng(0)

    def has_a_winner():
        outcomes = [
            Outcome({"norm": norm, "lr": lr}, seed, random.normal(mean, noise))
            for norm, seed in itertools.product("ab", "012")
            for lr, mean, noise in (("0.01", 3, 0.01), ("0.1", 2, 0.04), ("1", START, 0))
        ]
        return not leads.rivals(tuning.tune(outcomes, "lr", False), False)

    assert sum(has_a_winner() for _ in range(200)) <= stats.binom.ppf(0.99, 200, 0.05)


def test_a_run_that_blew_up_before_its_first_validation_does_not_stand_for_an_untrained_model():
    for norm, train, val in (("a", 2, [START, 2]), ("b", 2.1, [START, 2.1]), ("c", 900, [800, 90]), ("d", NAN, [NAN])):
        write_run(f"runs/{norm}", {"loss": [START, train], "val_loss": val}, {"norm": norm})
    assert f"Each counts as {START}," in str(trackdiag.compare("runs"))


def test_a_seed_that_the_script_ignores_is_no_evidence():
    sweep(a=[2.0] * 3, b=[2.01] * 3)
    assert "one seed cannot tell a lead from luck" in trackdiag.compare("runs").verdict()


def test_a_run_that_began_well_does_not_keep_that_score_when_it_overfits_or_diverges():
    sweep(steady=[2.0, 2.01, 2.02])
    for norm, end in (("overfits", 3.0), ("diverges", NAN)):
        for seed in range(3):
            write_run(f"runs/{norm}{seed}", {"val_loss": [1.0 + seed / 100, end]}, {"norm": norm, "seed": seed})
    assert winner_of(trackdiag.compare("runs")) == "norm=steady"


def test_one_run_that_logs_no_validation_does_not_let_the_overfitted_run_win():
    write_run("runs/overfitted", {"train_loss": [2, 0.01], "val_loss": [2, 1.5]})
    write_run("runs/good", {"train_loss": [2, 0.4], "val_loss": [2, 0.5]})
    write_run("runs/first_try", {"train_loss": [2, 0.3]})
    assert (
        trackdiag.compare("runs")
        .verdict()
        .endswith("from run=good, but one seed cannot tell a lead from luck. Left out: runs/first_try (no val_loss).")
    )


def test_a_run_with_no_score_is_not_listed_as_best_first():
    sweep(a=[2.0], b=[2.1])
    write_run("runs/silent", {}, {"norm": "silent", "seed": 0})
    ranked, _, unranked = str(trackdiag.compare("runs")).partition("Not ranked")
    assert ("silent" in ranked, "1 with no score" in unranked) == (False, True)


def test_a_policy_loss_is_not_ranked_against_a_classifiers():
    write_run("runs/cartpole", {"loss": [0.1, -0.2], "episode_return": [20, 200]})
    write_run("runs/digits", {"loss": [2.3, 0.2]})
    assert trackdiag.compare("runs").verdict().startswith("These runs cannot be compared: they differ in kind of task")
    assert trackdiag.compare("runs", metric="loss").metric == "loss"


def test_agents_are_ranked_by_their_return():
    write_run("runs/a", {"loss": [0.1, -0.2], "episode_return": [20, 30]})
    write_run("runs/b", {"loss": [0.1, 0.2], "episode_return": [20, 200]})
    assert trackdiag.compare("runs").settings[0].label == "run=b"


def test_two_tasks_of_the_trainer_cannot_be_compared():
    for task in ("cartpole", "digits"):
        write(task, 2.0)
        run_file.update(Path("runs", task), config={"task": {"_target_": task}}, status="finished")
    assert "they differ in task._target_ (digits, cartpole)" in trackdiag.compare("runs").verdict()


def trained(name, loss, classes=3, size=64, logs_accuracy=False):
    """Two steps of a plain run, whose `loss` takes the scores and the labels."""
    optimizer = torch.optim.SGD((model := nn.Linear(6, classes)).parameters(), lr=0.1)
    data = torch.utils.data.TensorDataset(torch.randn(size, 6), torch.arange(size) % classes)
    with trackdiag.watch(model, dir=f"runs/{name}", measure=False) as monitor:
        for x, y in torch.utils.data.DataLoader(data, size // 2):
            optimizer.zero_grad()
            (value := loss(model(x), y)).backward()
            optimizer.step()
            monitor.log({"loss": value} | {"val_acc": 0.5} if logs_accuracy else {"loss": value})


def one_hot(loss):
    return lambda scores, labels: loss(scores, F.one_hot(labels, 3).float())


@pytest.mark.parametrize(
    ("other", "obstacle"),
    [
        ({"loss": one_hot(F.l1_loss)}, "loss function (cross_entropy, l1_loss)"),
        ({"loss": one_hot(F.binary_cross_entropy_with_logits)}, "loss function (cross_entropy, binary_cross_entropy)"),
        ({"loss": F.cross_entropy, "classes": 5}, "number of classes (3, 5)"),
        ({"loss": F.cross_entropy, "size": 32}, "training set size (64, 32)"),
        ({"loss": lambda scores, labels: F.nll_loss(scores.log_softmax(1), labels)}, None),
        ({"loss": one_hot(F.mse_loss), "logs_accuracy": True}, None),
    ],
)
@pytest.mark.mostly_slow
def test_plain_runs_are_not_ranked_by_unlike_losses_or_on_unlike_data(other, obstacle):
    trained("a", F.cross_entropy, logs_accuracy="logs_accuracy" in other)
    trained("b", **other)
    expected = f"These runs cannot be compared: they differ in {obstacle}" if obstacle else "No setting is clearly best"
    assert trackdiag.compare("runs").verdict().startswith(expected)


def test_plain_runs_are_labelled_by_what_differs_and_have_no_effects():
    for name, lr, model in (("1", 0.1, "Net"), ("2", 0.2, "Net"), ("3", 0.1, "Wide"), ("4", 0.1, "Wide")):
        write(name, 2 + int(name) / 10, lr=lr, model=model)
    comparison = trackdiag.compare("runs")
    assert [own.label for own in comparison.settings] == [
        *("model=Net, lr=0.1", "model=Net, lr=0.2", "model=Wide, lr=0.1, run=3", "model=Wide, lr=0.1, run=4")
    ]
    assert comparison.effect_rows() == []


@pytest.mark.parametrize("logged", [{}, {"val_loss": [START, 4.0]}])
def test_the_leader_stays_first_while_its_next_seed_trains(logged):
    sweep(a=[2.0, 2.01], b=[2.5, 2.52])
    write_run("runs/a2", logged, {"norm": "a", "seed": 2}, "running")
    assert [(own.label, len(own.runs)) for own in trackdiag.compare("runs").settings] == [("norm=a", 3), ("norm=b", 2)]


def test_a_tuned_setting_with_no_result_yet_is_still_shown():
    for lr in (0.1, 1.0):
        write(f"a{lr}", 2 + lr, {"norm": "a", "lr": lr}, lr=lr)
    write("b", 3.0, {"norm": "b", "lr": 0.1}, status="running")
    _, unranked = trackdiag.compare("runs").tables()
    assert list(unranked.values()) == [{"norm": "b", "runs": "1 killed", "findings": ""}]


@pytest.mark.parametrize("option", ["metric", "tune", "across", "sweep"])
def test_an_option_of_the_wrong_type_is_named(option):
    sweep(a=[2.0], b=[2.1])
    with pytest.raises(trackdiag.InputError, match=f"{option} must be .*, and not 3"):
        trackdiag.compare("runs", **{option: 3})


def test_a_chart_for_wandb_fits_the_healthy_runs_and_marks_nan_once():
    write_run("runs/healthy", {"loss": np.linspace(2, 1, 20)})
    write_run("runs/diverged", {"loss": [2, 2.2, 1e3, 1e9, *[NAN] * 16]})
    write_run("runs/recovered", {"loss": [2, 1e6, *[1.5] * 18]})
    (chart,) = sweeps.sweep_charts(trackdiag.compare("runs"))
    assert max(row["value"] for row in chart.rows if row["state"] == "finite") == 2.2
    assert [row["x"] for row in chart.rows if row["value"] is None] == [5]
    assert chart.strings["title"] == "loss (2 runs off the scale)"


def colours_in(chart):
    svg = vl_convert.vegalite_to_svg(chart.spec())
    return set(re.findall(r'(norm=\w)[^>]*"line mark"[^>]*stroke="(#\w+)"', svg))


@pytest.mark.slow
@pytest.mark.parametrize("across", [None, "width"])
def test_a_setting_has_one_colour_in_each_picture_though_one_before_it_has_no_line(across):
    for number, (norm, lr, width) in enumerate(itertools.product("abc", (0.1, 1), (8, 16) if across else (8,))):
        values = [NAN, NAN] if norm == "a" else [START, 2 + number / 10]
        write_run(f"runs/{number}", {"loss": values}, {"norm": norm, "lr": lr, "width": width}, lr=lr)
    charts = {chart.key: chart for chart in sweeps.sweep_charts(trackdiag.compare("runs", across=across))}
    for key in ("sweep_tuning", "sweep_growth" if across else "sweep_loss"):
        assert colours_in(charts[key]) == set(zip(("norm=a", "norm=b", "norm=c"), COLOURS, strict=False)), key
