"""Counts the labels and the texts in the traced batches, and the examples that an evaluation shares with training."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from trackdiag.rules.mistakes._critics import critics
from trackdiag.rules.mistakes._sequences import alignments
from trackdiag.tracing.events import Backward, NetworkCall, Phase
from trackdiag.tracing.examples import fingerprints
from trackdiag.tracing.ops import BINARY, REGRESSION, Loss
from trackdiag.tracing.trace import Trace
from trackdiag.tracing.values import Summary

_MOST_SPECIAL, _LEAST_TEXTS, _BEYOND_CHANCE = 4, 16, 5


@dataclass
class Sample:
    """What some batches held.

    Attributes:
        shape: That of the first batch.
        labels: How many class labels were read, with those that are ignored.
        counts: How often each of the others was.
        targets: A regression's, in each batch.
        texts: How many sequences had a label for each position.
        untargeted: How many of those had only labels that are ignored.
        common: In how many of the texts each token was, if they are a language model's and it was in half of a batch's.
        masked: How many sequences came with an attention mask.
        full: How many of those had no padding.
        widths: The lengths to which they were padded.
    """

    line: str = ""
    batches: int = 0
    shape: tuple[int, ...] = ()
    classes: int = 0
    labels: int = 0
    counts: Counter[int] = field(default_factory=Counter)
    targets: list[Summary] = field(default_factory=list)
    texts: int = 0
    untargeted: int = 0
    common: Counter[int] = field(default_factory=Counter)
    masked: int = 0
    full: int = 0
    widths: list[int] = field(default_factory=list)

    @property
    def cut_off(self) -> float | None:
        """The share of the sequences that reach a length which no batch goes beyond."""
        return self.full / self.masked if len(self.widths) > 1 and len(set(self.widths)) == 1 and self.full else None

    @property
    def never_targets(self) -> list[int]:
        """The tokens that are in most texts, as special tokens are, and are never a target."""
        usual = (token for token, texts in self.common.most_common() if 2 * texts > self.texts >= _LEAST_TEXTS)
        return sorted([token for token in usual if token not in self.counts][:_MOST_SPECIAL])

    def add(self, other: Sample) -> None:
        for name in ("batches", "labels", "texts", "untargeted", "masked", "full", "targets", "widths"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.counts.update(other.counts)
        self.common.update(other.common)
        self.shape = self.shape or other.shape
        self.line, self.classes = self.line or other.line, self.classes or other.classes


def training_sample(trace: Trace) -> Sample:
    """Of the traced passes that have the same line and number of classes as the first with data."""
    total = Sample()
    for backward in trace.backwards:
        one = backward.once(sample_of_a_pass)
        if not total.batches or (one.line, one.classes) == (total.line, total.classes):
            total.add(one)
    # With a critic, the first input may be a generator's noise, and the labels may only say real and fake.
    return Sample(total.line, total.batches) if critics(trace) else total


def sample_of_a_pass(backward: Backward) -> Sample:
    call = next((call for call in backward.calls if not call.input_has_graph and call.batch is not None), None)
    if call is None and not backward.losses:
        return Sample()
    sample = _of_losses(backward.losses, (call or backward).line, 1, call.batch.shape if call and call.batch else ())
    if call is not None:
        _count_texts(sample, backward, call)
    return sample


def sample_of(phase: Phase) -> Sample:
    first = phase.calls[0]
    return _of_losses(phase.losses, first.line, phase.count, first.batch.shape if first.batch else ())


def _of_losses(losses: list[Loss], line: str, batches: int, shape: tuple[int, ...]) -> Sample:
    """It reads the calls of one loss function from one line: a classification's, if there is one."""
    sample = Sample(line, batches, shape)
    first = next((loss for loss in losses if loss.labels is not None), losses[0] if losses else None)
    for loss in losses:
        if first is None or (loss.name, loss.site, loss.classes) != (first.name, first.site, first.classes):
            continue
        rows = loss.target.rows
        is_binary = loss.name in BINARY and rows is not None and bool(((rows == 0) | (rows == 1)).all())
        if rows is not None and (loss.labels is not None or is_binary):
            sample.labels, sample.classes = sample.labels + rows.numel(), 2 if is_binary else loss.classes
            sample.counts.update(_tally(rows[rows != loss.ignore_index].long()))
        elif loss.name in REGRESSION and (summary := loss.operands[first.wanted is first.target].summary) is not None:
            sample.targets.append(summary)  # in an evaluation, only the first loss is linked to the model
    if first is not None and first.call is not None:  # inside the model, where only an evaluation's first call is seen
        sample.batches = min(batches, len({loss.call for loss in losses}))
    return sample


def _tally(labels: Tensor) -> dict[int, int]:
    values, counts = labels.unique(return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))


def _count_texts(sample: Sample, backward: Backward, call: NetworkCall) -> None:
    given = call.arguments.get(("attention_mask",))
    mask = given.whole if given is not None and given.ndim == 2 else None
    if mask is not None:
        sample.masked, sample.full, sample.widths = len(mask), int(mask.bool().all(1).sum()), [mask.shape[1]]
        ids = call.batch.whole if call.batch is not None and call.batch.shape == mask.shape else None
        if ids is not None and sample.full == len(mask) > 1 and bool((ids[:, -1] == ids[0, -1]).all()):
            sample.full = 0  # they are all of one length, and have their end token
    aligned = next((one for one in backward.once(alignments) if one.offset == 1 and one.loss in backward.losses), None)
    if aligned is None or (tokens := aligned.tokens.whole) is None:
        return
    tokens, is_ignored = tokens if aligned.axis else tokens.T, aligned.targets == aligned.loss.ignore_index
    sample.texts, sample.untargeted = len(tokens), int(is_ignored.all(1).sum())
    if mask is not None and mask.shape == tokens.shape:
        tokens = tokens.long().masked_fill(~mask.bool(), -1)
    ordered = tokens[:, 1:].sort(1).values  # the first token cannot be a target
    in_texts = _tally(torch.cat([ordered[:, 0], ordered[:, 1:][ordered.diff(dim=1) != 0]]))
    sample.common.update({token: n for token, n in in_texts.items() if token >= 0 and 2 * n >= len(tokens)})


class Overlap(NamedTuple):
    """Of the distinct examples that were compared.

    Attributes:
        scored: How many are the evaluation's.
        trained: How many are training's.
        both: How many are in both.
        by_chance: How many would be if the two were drawn apart, given how often examples repeat within each.
        at_both_ends: Whether the first and the last batch that was read of the evaluation have one.
    """

    scored: int
    trained: int
    both: int
    by_chance: float
    at_both_ends: bool

    @property
    def is_beyond_chance(self) -> bool:
        return self.both >= _BEYOND_CHANCE * self.by_chance


def overlap(trace: Trace, phase: Phase) -> Overlap | None:
    """None unless both have fingerprints. It is first asked while the evaluation has its inputs."""
    return phase.once(lambda _: _overlap(trace, phase), key=overlap)


def fingerprints_of_a_pass(backward: Backward) -> list[int]:
    call = backward.given_data
    return [] if call is None else fingerprints(call.inputs)


def is_time_major(trace: Trace) -> bool:
    """Whether the latest pass's batch has its positions first, so that its rows are no examples."""
    call = trace.backward.given_data
    return call is not None and call.batch is not None and trace.axes(call.batch)[0].role == "positions"


def _overlap(trace: Trace, phase: Phase) -> Overlap | None:
    if not trace.backwards or trace.once(is_time_major):
        return None
    traced = [backward for backward in trace.backwards if backward.step not in phase.trained_on]
    batches = [*(backward.once(fingerprints_of_a_pass) for backward in traced), *phase.trained_on.values()]
    calls = [fingerprints(inputs) for inputs in phase.inputs]
    trained, scored = {one for batch in batches for one in batch}, [one for call in calls for one in call]
    if not (trained and scored):
        return None
    # An epoch repeats its examples, so in training only those of one batch are compared with each other.
    equal, pairs = _pairs([*batches, scored])
    by_chance = len(trained) * len(set(scored)) * (equal + 1) / max(1, pairs)
    at_both_ends = not (trained.isdisjoint(calls[0]) or trained.isdisjoint(calls[-1]))
    return Overlap(len(set(scored)), len(trained), len(trained.intersection(scored)), by_chance, at_both_ends)


def _pairs(groups: Iterable[list[int]]) -> tuple[int, int]:
    """How many pairs within the groups are equal, and how many there are. A group that is repeated counts once."""
    distinct = {tuple(sorted(group)) for group in groups}
    equal = sum(n * (n - 1) // 2 for group in distinct for n in Counter(group).values())
    return equal, sum(len(group) * (len(group) - 1) // 2 for group in distinct)
