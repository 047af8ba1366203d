"""The normaliser of the softmax in a cross-entropy."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trackdiag.core.metrics import Metric
from trackdiag.measurements.arguments import LossCall, is_dense
from trackdiag.measurements.base import Estimated, Measurement, Values, Withheld
from trackdiag.measurements.subsampling import widened

_MOST_LOGITS = 1 << 21  # read at once, or by default in all
_MASKED = -1e4  # a logit under this stands for a class that is ruled out


class Logits(Measurement):
    """Takes log Z, the logsumexp of the logits, at each position that a cross-entropy scores.

    A softmax does not change when all logits move together, so nothing holds log Z in place, and its drift comes before
    one kind of divergence (Wortsman et al. 2023, arXiv 2309.14322). It sees `nn.CrossEntropyLoss`, `F.cross_entropy`,
    and `F.log_softmax` followed by `F.nll_loss`, unless they were imported by name before the watch or are compiled.
    Unless you ask for this measurement, it reads evenly spaced positions with about two million logits in all.
    """

    metrics = (
        Metric(
            "global/log_z",
            "The mean logsumexp of the logits that go into a cross-entropy. A steady drift can end in divergence.",
            title="log Z of the logits",
            section="Logits",
        ),
        Metric(
            "global/logit_mean",
            "The mean of those logits. It follows log Z when all logits drift, but not when the model grows confident.",
            title="Mean logit",
            section="Logits",
        ),
    )
    losses = ("cross_entropy", "log_softmax", "nll_loss")
    if_empty = ""
    pure = True

    def __init__(self, exact: bool = True) -> None:
        self._exact = exact

    def on_loss(self, call: LossCall) -> Values:
        given = call.arguments["input"]
        if not is_dense(given):
            return {"global/log_z": Withheld("the logits are sharded over ranks")} if given.numel() else None
        if call.function == "log_softmax":
            node: Any = call.output.grad_fn
            if given.ndim > 1 and call.arguments.get("dim") in (None, 1, 1 - given.ndim):
                node.metadata[id(self)] = self._by_position(given.detach())
            return None
        if call.function == "cross_entropy":
            found = self._by_position(given.detach()[None] if given.ndim == 1 else given.detach())
        elif given.grad_fn is None or (found := given.grad_fn.metadata.get(id(self))) is None:
            return None
        (both, stride), target = found, call.arguments["target"]
        if target.is_floating_point():  # probabilities, of which none is ignored
            counts = torch.ones_like(both[0], dtype=torch.bool)
        else:
            counts = target.reshape(-1)[::stride] != call.arguments.get("ignore_index", -100)
        count = counts.sum()
        log_z, mean = torch.where(counts, both, 0).sum(1) / count
        values = {"global/log_z": (log_z, count), "global/logit_mean": (mean, count)}
        how = f"from one position in {stride}"
        return values if stride == 1 else {name: Estimated(how, value) for name, value in values.items()}

    def _by_position(self, logits: Tensor) -> tuple[Tensor, int]:
        """log Z and the mean logit of every `stride`-th position, and that stride."""
        rows = logits.movedim(1, -1).reshape(-1, logits.shape[1])
        stride = 1 if self._exact or len(rows) == 1 else -(-rows.numel() // _MOST_LOGITS) | 1
        parts = []
        for part in map(widened, rows[::stride].split(max(1, _MOST_LOGITS // rows.shape[1]))):
            possible = part > _MASKED
            parts.append(torch.stack([part.logsumexp(1), torch.where(possible, part, 0).sum(1) / possible.sum(1)]))
        return torch.cat(parts, 1), stride
