"""How often the comparison of a sweep claims an effect that is not there, and how often it finds one that is.

It simulates the 36 runs of `sweep=layer_norm`. A seed deviation is the standard deviation of one setting's score over
seeds. Run it with `python -m benchmarks.effects [SWEEPS]`.
"""

from __future__ import annotations

import itertools
import sys

import numpy as np

from trackdiag.analysis.effects import Design
from trackdiag.analysis.outcomes import Outcome

FACTORS = {"placement": ("none", "pre", "post"), "kind": ("layer", "rms"), "affine": ("true", "false")}
NOISES = ("independent", "shared by a seed", "heavy-tailed", "copies without a norm")


def simulated(random: np.random.Generator, noise: str, planted: tuple[str, str] | None = None) -> Design:
    """A sweep in which the level `planted` scores two seed deviations higher."""
    outcomes, offsets, without_a_norm = [], random.normal(size=3), random.normal(size=3)
    for *values, seed in itertools.product(*FACTORS.values(), range(3)):
        levels = dict(zip(FACTORS, values, strict=True))
        score, course = random.normal(), ""
        if noise == "shared by a seed":
            score = 0.6 * score + 0.8 * offsets[seed]
        elif noise == "heavy-tailed":
            score = random.standard_t(4) / np.sqrt(2)
        if noise == "copies without a norm" and levels["placement"] == "none":
            score, course = without_a_norm[seed], f"none {seed}"
        else:
            score += 2 * (planted in levels.items())
        outcomes.append(Outcome(levels, str(seed), 0.9 + 0.01 * score, course=course))
    return Design(outcomes, higher_is_better=True)


def false_claims(noise: str, sweeps: int) -> float:
    random = np.random.default_rng(0)
    designs = (simulated(random, noise) for _ in range(sweeps))
    return sum(bool(d.interactions) or any(effect.significant for effect in d.effects) for d in designs) / sweeps


def power(noise: str, planted: tuple[str, str], sweeps: int) -> float:
    random = np.random.default_rng(1)
    designs = (simulated(random, noise, planted) for _ in range(sweeps))
    found = (any(e.significant and (e.factor, e.levels[0]) == planted for e in design.effects) for design in designs)
    return sum(found) / sweeps


def main(sweeps: int) -> None:
    print("| Noise | A false claim | Finds kind=rms | Finds placement=pre |\n|---|---|---|---|")
    for noise in NOISES:
        found = (power(noise, planted, sweeps) for planted in (("kind", "rms"), ("placement", "pre")))
        print(f"| {noise} | {' | '.join(f'{share:.1%}' for share in (false_claims(noise, sweeps), *found))} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)
