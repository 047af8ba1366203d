"""Which of a model's parameters and modules are reported with each optimizer's steps."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from torch import nn

from trackdiag.core.clock import ancestry
from trackdiag.sampling.clock.optimizers import TrackedOptimizer
from trackdiag.sampling.layers import Layers, parent

_STATE = operator.attrgetter("__class__", "dtype", "is_meta", "requires_grad")


def ownership_of(tracked: TrackedOptimizer, optimizers: Sequence[TrackedOptimizer], layers: Layers) -> Ownership:
    """An optimizer's `Ownership`, which is kept until the model, a parameter's kind or an optimizer's groups change."""
    holders = [t for t in optimizers if t.active]
    leads = tracked is next((t for t in holders if t.followed), tracked)
    given = tracked.held, set().union(*(t.held for t in holders)), leads
    basis, known = (given, list(map(_STATE, layers.parameters.values()))), layers.planned(_known)
    for gone in known.keys() - {t.number for t in holders}:
        del known[gone]
    if tracked.number not in known or known[tracked.number][0] != basis:
        known[tracked.number] = basis, Ownership(layers, *given)
    return known[tracked.number][1]


def _known(_: Layers) -> dict[int, tuple[object, Ownership]]:
    return {}


class Ownership:
    """One optimizer's part of the model. Samples share it, so its tables must not be written to.

    Attributes:
        held: The ids of the parameters that it holds.
        held_at_all: The ids of those that any optimizer holds.
        parameters: Those that it holds. One that `leads` also gets those that none holds, frozen or forgotten.
        watched: Those of `parameters` that `include` and `exclude` select.
        stepped: Those of `watched` that it holds.
        outside: Those of `watched` that no optimizer holds.
        trained: The whole model's parameters that an optimizer holds, and any others that are watched and trainable.
        watched_and_trained: Those that are in `watched` and in `trained`.
        trainable: Those of `parameters` that it holds, and that require a gradient.
        integers: The watched parameters that hold integers or booleans, such as the codes of a quantised layer.
    """

    def __init__(self, layers: Layers, held: set[int], held_at_all: set[int], leads: bool) -> None:
        self.held, self.held_at_all = held, held_at_all
        self._all, self._modules, selected = layers.parameters, layers.modules, layers.selected_parameters
        valued = {name: p for name, p in self._all.items() if _has_values(p)}
        self.parameters = {n: p for n, p in valued.items() if id(p) in held or (leads and id(p) not in held_at_all)}
        self.watched = {n: p for n, p in self.parameters.items() if n in selected}
        self.stepped = {n: p for n, p in self.watched.items() if id(p) in held}
        self.outside = {n: p for n, p in self.watched.items() if id(p) not in held_at_all}
        self.trained = {n: p for n, p in valued.items() if id(p) in held_at_all or (p.requires_grad and n in selected)}
        self.watched_and_trained = {n: p for n, p in self.trained.items() if n in self.watched}
        self.trainable = {n: p for n, p in self.parameters.items() if id(p) in held and p.requires_grad}
        self.integers = [n for n, p in selected.items() if not (p.is_floating_point() or p.is_complex())]

    @functools.cached_property
    def _first_held(self) -> dict[str, int]:
        """For each module, its first parameter that an optimizer holds."""
        first: dict[str, int] = {}
        for name, parameter in self._all.items():
            while id(parameter) in self.held_at_all and name and parent(name) not in first:
                name = parent(name)
                first[name] = id(parameter)
        return first

    def owns(self, module: str) -> bool:
        """Whether a module's activations are its own. One with no held parameters goes with its nearest parent."""
        if self._holds_all:
            return True
        while module and module not in self._first_held:
            module = parent(module)
        return self._first_held.get(module) in self.held

    @functools.cached_property
    def _holds_all(self) -> bool:
        """Whether it holds some of the model's parameters, and no other optimizer holds any."""
        return self.held_at_all <= self.held and not self.held_at_all.isdisjoint(map(id, self._all.values()))

    @functools.cached_property
    def shared_modules(self) -> set[str]:
        """The modules that contain a parameter of another optimizer. The model itself is the empty name."""
        others = self.held_at_all - self.held
        if not others:
            return set()
        names = (name for name, p in self._all.items() if id(p) in others)
        return {"", *(above for name in names for above in ancestry(name))}

    def networks(self) -> list[str]:
        """The largest modules that only this optimizer trains, such as "actor". Empty if it is the only optimizer."""
        if not self.shared_modules:
            return []
        names = (name for name, p in self.parameters.items() if id(p) in self.held)
        return list(dict.fromkeys(next(n for n in ancestry(name) if n not in self.shared_modules) for name in names))

    def top_names(self) -> list[str]:
        """The modules and parameters of its own whose parent is not. Each other one lies below the nearest of these."""
        own = dict.fromkeys([*filter(self.owns, self._modules), *self.parameters])
        return [name for name in own if parent(name) not in own]


def _has_values(parameter: nn.Parameter) -> bool:
    is_made = not ((type(parameter) is not nn.Parameter and nn.parameter.is_lazy(parameter)) or parameter.is_meta)
    return is_made and (parameter.is_floating_point() or parameter.is_complex())
