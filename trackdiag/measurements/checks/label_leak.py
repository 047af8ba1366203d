"""Checks that the targets are the right ones, and that the model cannot read them from its input."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from trackdiag.core.observations import Observation
from trackdiag.measurements.checks.base import (
    BackwardCall,
    Check,
    Found,
    Model,
    NetworkCall,
    NotChecked,
    is_plain,
)
from trackdiag.measurements.checks.losses import Loss
from trackdiag.measurements.checks.probing import Probe, distance
from trackdiag.measurements.checks.sequences import Alignment, alignments
from trackdiag.torch_access import nested, torch_private

_MOST_ATTEMPTS = 3
_MOST_FEATURES = 4096


class LabelLeak(Check):
    subject = "leaks of the targets"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._attempts = 0
        self._aligned: list[tuple[NetworkCall, Tensor, Loss, Alignment]] = []
        self._copied_columns: list[int] = []

    def on_backward(self, backward: BackwardCall) -> Found:
        self._aligned = []
        for call in backward.calls[:4]:
            for tokens, loss in itertools.product(_inputs_but_labels(call), backward.losses):
                self._aligned += [(call, tokens, loss, found) for found in alignments(tokens, loss)]
            for loss in backward.losses:
                yield from self._target_is_a_column(call, loss)
        offsets = {found.offset for *_, found in self._aligned}
        for call, tokens, loss, found in self._aligned[:1]:
            if offsets == {2}:
                message = "Each position's target is the token two ahead, not the next: the labels are shifted twice."
                advice = "Shift them once. A Hugging Face model shifts them itself, so give it labels=input_ids."
                yield Observation("label_leak", message, advice, source=loss.source or call.source)
            elif 1 in offsets:
                yield from _end_token_ignored(call, tokens, loss, found)

    def after_backward(self, backward: BackwardCall) -> Found:
        aligned, self._aligned = self._aligned, []
        offsets = {found.offset for *_, found in aligned}
        if self._attempts >= _MOST_ATTEMPTS or not offsets & {0, 1}:
            return
        self._attempts += 1
        offset = 1 if 1 in offsets else 0
        # An input that is the targets by nature, as a copying task's source is, may be read ahead. One must not be.
        ahead: dict[int, bool] = {}
        for call, tokens, loss, found in aligned:
            if found.offset == offset and not ahead.get(id(tokens)):
                ahead[id(tokens)] = _looks_ahead(call, tokens, loss, found)
        self._attempts = _MOST_ATTEMPTS
        call, _, loss, _ = next(one for one in aligned if one[3].offset == offset)
        recurrent = [module for module in call.module.modules() if isinstance(module, nn.RNNBase)]
        both_ways = recurrent[-1] if recurrent and recurrent[-1].bidirectional else None
        if offset == 1 and all(ahead.values()) and (both_ways or not _is_an_autoencoder(call)):
            message = (
                "Each position's output depends on the token after it, which is its own target, so the model learns "
                "to copy."
            )
            advice = (
                f"Make {self.model.named(both_ways)} unidirectional."
                if both_ways
                else "Give the attention a causal mask. A float mask is added to the scores, so it needs -inf above "
                "the diagonal, not 0 and 1."
            )
            yield Observation(
                "label_leak", message, advice, self.model.where(both_ways or call.module), source=call.source
            )
        elif offset == 0 and not all(ahead.values()):
            message = (
                "Each position's target is the very token that it is given: the labels are not shifted, so the model "
                "learns to copy."
            )
            advice = "Feed tokens[:, :-1], and score against tokens[:, 1:]."
            yield Observation("label_leak", message, advice, source=loss.source or call.source)

    def _target_is_a_column(self, call: NetworkCall, loss: Loss) -> Iterator[Observation]:
        batch, target = call.batch, loss.target
        if batch is None or target is None or not batch.is_floating_point() or not 16 <= len(batch) == target.numel():
            return
        if not 1 < batch[0].numel() <= _MOST_FEATURES or call.input_has_graph:
            return
        columns, wanted = batch.flatten(1).cpu().double(), target.flatten().cpu().double()
        columns, wanted = columns - columns.mean(0), wanted - wanted.mean()
        correlation = (wanted @ columns / (columns.norm(dim=0) * wanted.norm())).nan_to_num(0).abs()
        if float(correlation.max()) > 1 - 1e-6:
            self._copied_columns.append(column := int(correlation.argmax()))
            if self._copied_columns.count(column) == 3:
                place = tuple(int(i) for i in torch.unravel_index(torch.tensor(column), batch.shape[1:]))
                message = (
                    f"The target is in the input: input[:, {', '.join(map(str, place))}] equals it, up to scale, in "
                    "every example."
                )
                yield Observation(
                    "label_leak",
                    message,
                    "Take that value out of the input, or predict the step after it.",
                    source=loss.source or call.source,
                )


def _inputs_but_labels(call: NetworkCall) -> list[Tensor]:
    given = nested.tensors((call.args, call.kwargs)) if call.is_intact else ()
    return [tensor for path, tensor in given if is_plain(tensor) and not re.search("label|target|mask", str(path[-1]))]


def _is_an_autoencoder(call: NetworkCall) -> bool:
    """Whether one text goes to an encoder, which is meant to read all of it, and to a decoder."""
    kinds = nn.RNNBase | nn.TransformerEncoder | nn.TransformerDecoder
    stacks = [part for part in call.module.modules() if isinstance(part, kinds)]
    names = {name.rpartition(".")[2] for name, part in call.module.named_modules() if list(part.children())}
    texts = [tensor for tensor in _inputs_but_labels(call) if tensor.ndim == 2 and tensor.dtype is torch.long]
    return len(texts) == 1 and (len(stacks) > 1 or {"encoder", "decoder"} <= names)


def _looks_ahead(call: NetworkCall, tokens: Tensor, loss: Loss, found: Alignment) -> bool:
    """Whether the output at a scored position depends on the tokens after it."""
    probe = Probe(call, torch_private.uncompiled(call.module))
    if found.axis == 0:  # the examples are along axis 1, so these are the first steps
        probe.examples = min(len(tokens), 8)
    outputs = probe.first_run()
    shape = (probe.examples, tokens.shape[1])
    scored = (found.targets != loss.ignore_index)[:, : shape[found.axis] - 1]
    if not bool(scored[: shape[1 - found.axis]].any()):
        raise NotChecked("the probed examples have no targets")
    row, step = (int(i) for i in scored[: shape[1 - found.axis]].nonzero()[0])
    others = tokens.unique()

    def at(outputs: list[Tensor]) -> Tensor:
        for output in outputs:
            if output.ndim == 3 and output.shape[-1] != loss.classes == output.shape[1]:
                output = output.movedim(1, -1)
            if output.ndim == 3 and output.shape[:2] == shape[::-1] != shape:
                output = output.transpose(0, 1)
            if output.ndim == 2 and len(output) == shape[0] * shape[1]:
                output = output.view(*shape, -1)
            if (
                output.ndim == 3
                and output.shape[1 - found.axis] == shape[1 - found.axis]
                and output.shape[found.axis] > step
            ):
                return output[(row, step) if found.axis else (step, row)]
        raise NotChecked("no output has a vector for each token")

    def changed_at(position: int) -> float:
        def change(part: Tensor, _axis: int) -> Tensor:
            place = (row, position) if found.axis else (position, row)
            part[place] = others[others != part[place]][len(others) // 2 - 1]
            return part

        return distance(at(outputs), at(probe.run(change, only=tokens)))

    own, ahead = changed_at(step), changed_at(step + 1)
    if not own > 0:
        raise NotChecked("the output does not yet depend on the input")
    return ahead > 1e-3 * own


def _end_token_ignored(call: NetworkCall, tokens: Tensor, loss: Loss, found: Alignment) -> Iterator[Observation]:
    """Texts end in a token that the attention mask counts as real, and that the labels leave out as padding."""
    mask = call.kwargs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.shape != tokens.shape or found.axis != 1 or len(tokens) < 2:
        return
    last = (mask.long() * torch.arange(mask.shape[1], device=mask.device)).argmax(1, keepdim=True)
    ends = tokens.gather(1, last).unique()
    if (
        len(ends) == 1
        and int(last.min()) > 0
        and not bool(((found.targets == ends[0]) & (found.targets != loss.ignore_index)).any())
    ):
        message = (
            f"Every text ends in token {int(ends[0])}, and that token is never a target, so the model cannot learn to "
            "stop."
        )
        advice = "Mask the labels by the attention mask and not by the token's id, or pad with a token of its own."
        yield Observation("label_leak", message, advice, source=call.source)
