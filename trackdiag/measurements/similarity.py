"""How alike the vectors of different tokens and examples are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trackdiag.core.metrics import Metric
from trackdiag.measurements.arguments import ModuleCall, Place
from trackdiag.measurements.base import Measurement, Values
from trackdiag.measurements.nonlinearities import kind_of
from trackdiag.measurements.stacking import Deferred, Later, Stacked, added

_MOST_EXAMPLES, _MOST_TOKENS, _MOST_WIDTH = 8, 16, 4096
_STACKS = (nn.Sequential, nn.ModuleList)


class Similarity(Measurement):
    """Takes the mean cosine over pairs of vectors, in the output of each block and each top-level layer.

    It reads up to 8 examples, 16 tokens of each and 4,096 values of a vector, evenly spaced, and takes the batch to
    be the first dimension. A cosine near 1 means that the layer's output no longer depends on its input. Healthy
    language models have a few huge channels that push the plain cosine to 1 as well, so the scaled forms first divide
    each coordinate by its RMS over the vectors that are compared.
    """

    metrics = (
        Metric(
            "scaled_token_similarity",
            "The mean cosine between the tokens of one example, with all channels scaled alike. Near 1, every token "
            "has the same vector.",
            bounds=(0, 1),
            title="Similarity between tokens, channels scaled",
            unit="mean cosine",
        ),
        Metric(
            "scaled_sample_similarity",
            "The mean cosine between different examples, with all channels scaled alike. Near 1, the output no longer "
            "depends on the input.",
            bounds=(0, 1),
            title="Similarity between examples, channels scaled",
            unit="mean cosine",
        ),
        Metric(
            "token_similarity",
            "The mean cosine between the tokens of one example. A few huge channels can push it to 1.",
            bounds=(0, 1),
            title="Similarity between tokens",
            unit="mean cosine",
        ),
        Metric(
            "sample_similarity",
            "The mean cosine between different examples. A few huge channels can push it to 1.",
            bounds=(0, 1),
            title="Similarity between examples",
            unit="mean cosine",
        ),
    )
    pure = True

    def __init__(self) -> None:
        self._cosines = Stacked(_mean_cosines)

    def _applies_to(self, place: Place) -> bool:
        return _is_on_the_main_path(place)

    def on_forward(self, call: ModuleCall) -> Deferred | None:
        values = call.output
        if not (_is_on_the_main_path(call) and call.is_dense) or values.ndim < 2:
            return None
        groups = _examples(call)
        parts = []
        if max(group.numel() // group.shape[0] for group in groups) < 8:
            return None
        if values.ndim == 3 and call.channel_dim == -1:
            tokens = [_spaced(_spaced(group, 1, _MOST_TOKENS), 2, _MOST_WIDTH) for group in groups]
            parts = [self._compared(group) for group in tokens if group.shape[1] > 1]
        of_tokens = len(parts)
        if len(groups) > 1:  # examples are compared over as many real tokens as the shortest has
            shortest = min(group.shape[call.token_dim] for group in groups)
            groups = [torch.cat([group.narrow(call.token_dim, 0, shortest) for group in groups])]
        if (some := groups[0]).shape[0] > 1:
            parts.append(self._compared(_spaced(some.flatten(1), 1, _MOST_WIDTH)))
        return Deferred(_averaged, parts, of_tokens)

    def _compared(self, vectors: Tensor) -> Later:
        return self._cosines([vectors.to(torch.float32, copy=True)])  # a later layer may write over them


def _averaged(results: Sequence[Any], of_tokens: int) -> Values:
    """The first results are between the tokens of some examples, and any further one is between examples."""
    found = {"token_similarity": results[:of_tokens], "sample_similarity": results[of_tokens:]}
    return {
        name: total / len(own)
        for plain, own in found.items()
        if own
        for name, total in zip((plain, f"scaled_{plain}"), added(own), strict=True)
    }


def _examples(call: ModuleCall) -> list[Tensor]:
    """The examples to read: as one batch, or where their lengths differ as a batch for each."""
    if call.lengths is None:
        return [_spaced(call.output, 0, _MOST_EXAMPLES)]
    each = [example for example in call.output.split(call.lengths, call.token_dim) if example.numel()]
    return each[:: _stride(len(each), _MOST_EXAMPLES)]


def _is_on_the_main_path(call: ModuleCall | Place) -> bool:
    """Whether all that the model knows is likely to pass through this output: a block of a stack, not a branch."""
    parents = call.parents
    if len(parents) == 1:
        return True
    if not isinstance(parents[-1], _STACKS):
        return False
    is_in_a_branch = len(parents) > 3 and not isinstance(parents[-2], _STACKS)
    return next(call.module.children(), None) is not None or (kind_of(call.module) is not None and not is_in_a_branch)


def _stride(size: int, most: int) -> int:
    return -(-size // most) | 1  # odd, so as not to fall in step with a width that is a power of two


def _spaced(values: Tensor, dim: int, most: int) -> Tensor:
    stride = _stride(values.shape[dim], most)
    return values if stride == 1 else values[(slice(None),) * dim + (slice(None, None, stride),)]


def _mean_cosines(vectors: Tensor) -> tuple[Tensor, ...]:
    """The plain and the scaled one, over the pairs along the last dimension but one. A zero vector counts as 0."""
    count = vectors.shape[-2]
    scales = vectors.square().sum(-2, True).clamp_(min=1e-37).rsqrt_()
    both = torch.stack([vectors, vectors * scales])
    directions = both.div_(torch.linalg.vector_norm(both, dim=-1, keepdim=True).clamp_(min=1e-30))
    # Each one times the sum of the others. A matrix product would be rounded to three digits under TF32.
    pairs = (directions.sum(-2, True) - directions).mul_(directions)
    return (pairs.flatten(2).sum(2) / (vectors[0].numel() // vectors.shape[-1] * (count - 1))).unbind()
