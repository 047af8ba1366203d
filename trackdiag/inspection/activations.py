"""Loads each checkpoint into the user's model, and measures one forward pass of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from trackdiag.api.options import WatchOptions
from trackdiag.core.notices import InputError, Notices
from trackdiag.core.records import Report, is_numbered
from trackdiag.inspection.formats import Stored
from trackdiag.inspection.state_dicts import plain_name
from trackdiag.measurements.catalog import chosen_measurements
from trackdiag.measurements.dead_units import DeadUnits
from trackdiag.measurements.saturation import Saturation
from trackdiag.measurements.similarity import Similarity
from trackdiag.observer import isolation, nested, torch_private
from trackdiag.rules.dynamics.reading import listed
from trackdiag.sampling.assemble import assemble
from trackdiag.sampling.hooks.replay import ReplayRecorder
from trackdiag.sampling.layers import Layers
from trackdiag.sampling.measurer import Measurer
from trackdiag.sampling.sample import OptimizerSample, Sample
from trackdiag.sampling.transfer import bring_to_host

Build = Callable[[], tuple[nn.Module, Any]]
_IN_EVAL_MODE = "from the one batch that inspect was given, in eval mode"


class Activations:
    """The model and the batch that `build` returns. The model ends with the weights of the last checkpoint."""

    def __init__(self, build: Build) -> None:
        if isinstance(build, nn.Module) or not callable(build):
            raise TypeError(f"build must be a function that returns (model, batch), not a {type(build).__name__}")
        built = build()
        if not (isinstance(built, tuple) and len(built) == 2 and isinstance(built[0], nn.Module)):
            raise InputError(f"build must return (model, batch), and it returned a {type(built).__name__}")
        self._layers, batch = Layers(built[0]), built[1]
        self._args = () if isinstance(batch, Mapping) else batch if isinstance(batch, tuple) else (batch,)
        self._kwargs = dict(batch) if isinstance(batch, Mapping) else {}
        self._options = WatchOptions(signals=["act"])
        kinds = (DeadUnits, Saturation, Similarity)
        chosen = [one for one in chosen_measurements(True, ["act"]) if isinstance(one.measurement, kinds)]
        self._measurer = Measurer(chosen, Notices())
        self.metrics = self._measurer.metrics
        self.model = type(self._layers.root).__name__
        self.layer_types = {name: type(own).__name__ for name, own in self._layers.modules.items() if is_numbered(name)}

    def prefix_in(self, tensors: Mapping[str, Stored]) -> str:
        """What a checkpoint has before the model's names, as when a LightningModule holds it as an attribute."""
        own = list(map(plain_name, self._layers.root.state_dict()))
        prefixes = dict.fromkeys(["", *(f"{name.partition('.')[0]}." for name in tensors)])
        return max(prefixes, key=lambda prefix: sum(prefix + name in tensors for name in own))

    def load(self, tensors: Mapping[str, Stored], prefix: str) -> None:
        """Give the model these weights, or raise an `InputError`."""
        own = self._layers.root.state_dict(keep_vars=True)
        plain = {name: plain_name(name) for name, tensor in own.items() if isinstance(tensor, torch.Tensor)}
        found = {name: tensors[prefix + stored] for name, stored in plain.items() if prefix + stored in tensors}
        filled = {id(own[name]) for name in found}  # which covers a tied tensor that was saved once
        if missing := [name for name in plain if id(own[name]) not in filled]:
            raise InputError(f"the checkpoint lacks the model's {listed(missing, 'tensors')}")
        if extra := [n for n in tensors.keys() - {prefix + n for n in plain.values()} if _is_a_weight(n, prefix)]:
            raise InputError(f"the model lacks the checkpoint's {listed(sorted(extra), 'tensors')}")
        for name, tensor in found.items():
            if not nn.parameter.is_lazy(own[name]) and tensor.shape != own[name].shape:
                raise InputError(
                    f"{name} is {tensor.shape} in the checkpoint and {tuple(own[name].shape)} in the model"
                )
        self._layers.root.load_state_dict({name: tensor.read() for name, tensor in found.items()}, strict=False)

    def measure(self, step: int) -> Report:
        layers, part = self._layers, OptimizerSample(step, 0, step)
        recorder = ReplayRecorder(layers, self._measurer, self._options)
        args, kwargs = nested.replace((self._args, self._kwargs), lambda _, tensor: tensor.clone())  # for inplace=True
        # With gradients on, since the measurements find a functional ReLU in autograd's graph.
        with isolation.isolated(layers.root), torch.enable_grad(), recorder.recording():
            try:
                layers.root(*args, **kwargs)
            except Exception as error:
                raise InputError(
                    f"the model that was built fails on its batch ({type(error).__name__}: {error}). The batch holds "
                    "only what forward takes: its one argument, a tuple of its arguments, or a dict of them by name"
                ) from error
        recorder.read(lambda _: True, part)
        with torch_private.unobserved():
            self._measurer.settle(part.results)
        self._measurer.step_ended()
        bring_to_host(part)
        self._measurer.complete(part)
        part.shown = layers.in_forward_order(layers.modules)
        part.estimate("act", _IN_EVAL_MODE)
        return assemble(Sample(step, [part], late=False, whole=True), self._measurer, histograms=True)[0]


def _is_a_weight(name: str, prefix: str) -> bool:
    """Other entries may be buffers that an earlier version of the model's class saved."""
    return name.startswith(prefix) and name.endswith("weight")
