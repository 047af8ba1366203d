"""The watched model's parameters and modules, under the names that its author gave them."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import nn

from trackdiag.core.notices import InputError, near
from trackdiag.observer import torch_private
from trackdiag.observer.wrapped_modules import unwrap, wrapped_by
from trackdiag.sampling.padding.selections import CONVOLUTIONS

MOST_NAMES = 200_000
_CHANNELS_LAST = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.RNNBase)
T = TypeVar("T")


def parent(name: str) -> str:
    return name.rpartition(".")[0]


@dataclass(eq=False, slots=True)
class Site:
    """What is known of one of the model's modules before it is called."""

    name: str
    parents: tuple[nn.Module, ...]  # from the model down
    is_selected: bool
    is_leaf: bool
    channel_dim: int | None  # of its output, if its class tells
    plans: dict[Any, Any] = field(default_factory=dict)  # the measurements that apply, as `Measurer` finds them


@dataclass(eq=False)
class _Listing:
    """One walk over the model. It replaces the last one whole, so that no thread sees half of it."""

    modules: dict[str, nn.Module] = field(default_factory=dict)
    parameters: dict[str, nn.Parameter] = field(default_factory=dict)
    parents: dict[str, tuple[nn.Module, ...]] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    children: dict[int, tuple[nn.Module, dict[str, nn.Module | None]]] = field(default_factory=dict)
    keys: dict[int, tuple[nn.Module, str]] = field(default_factory=dict)  # what holds each module, under which name
    walked: list[nn.Module] = field(default_factory=list)  # wrappers too
    members: list[object] | None = None  # of those, unless only a walk can tell
    planned: dict[Callable[[Layers], Any], Any] = field(default_factory=dict)

    @property
    def is_current(self) -> bool:
        """Whether a new walk would find the same, which is quicker to tell than to walk."""
        return self.members is not None and self.members == torch_private.members(self.walked)

    def is_in_place(self, module: nn.Module) -> bool:
        """Whether it is still held under its name, beside as many others."""
        if id(module) not in self.keys:
            return True
        holder, name = self.keys[id(module)]
        now = torch_private.children(holder)
        return not isinstance(now, dict) or (now.get(name) is module and len(now) == len(self.children[id(holder)][1]))

    def inside(self, module: nn.Module) -> Iterable[int]:
        """The ids of a module and of all that were in it, but for wrappers."""
        found, waiting = dict[int, None](), [module]
        while waiting:
            if id(own := waiting.pop()) not in self.children:
                own = unwrap(own)
            if id(own) in self.children and id(own) not in found:
                found[id(own)] = None
                waiting += (child for child in self.children[id(own)][1].values() if child is not None)
        return found

    def has_changed(self, holders: Iterable[int]) -> bool:
        """Whether any of the modules with those ids has other children now. A scripted module's cannot change."""
        for holder, then in map(self.children.__getitem__, holders):
            if isinstance(now := torch_private.children(holder), dict) and now != then:
                return True
        return False

    def walk(self, module: nn.Module, prefix: str, parents: tuple[nn.Module, ...], seen: set[int]) -> None:
        self.walked.append(module)
        if (inner := wrapped_by(module)) is not None:
            self.walk(inner, prefix, parents, seen)
            return
        parents = (*parents, module)
        self.children[id(module)] = module, dict(torch_private.children(module).items())
        for name, parameter in module.named_parameters(recurse=False):
            if id(parameter) not in seen:
                seen.add(id(parameter))
                self.parameters[prefix + name] = parameter
        for name, child in module.named_children():
            if id(child) not in seen:
                seen.add(id(child))
                self.keys[id(child)] = module, name
                if ".parametrizations." not in f".{prefix}{name}.":  # these return weights, not activations
                    self.modules[prefix + name], self.parents[prefix + name] = child, parents
                    self.names[id(child)] = prefix + name
                self.walk(child, f"{prefix}{name}.", parents, seen)


class Layers:
    """The model's modules and parameters by name, and which of them `include` and `exclude` select.

    `refresh` lists them again, since layers get unfrozen, replaced and sharded after a watch begins.

    Attributes:
        sites: By the id of each module but the model itself.
    """

    def __init__(
        self, model: nn.Module, include: str | Iterable[str] | None = None, exclude: str | Iterable[str] | None = None
    ) -> None:
        self.root = unwrap(model)
        self._selected: dict[str, bool] = {}
        self._order: dict[str, int] = {}
        self._listing = self._walked()
        if len(self.parameters) + len(self.modules) > MOST_NAMES:
            raise InputError(f"the model has over {MOST_NAMES:,} parameters and modules; watch a part of it")
        self._include = None if include is None else checked_globs("include", include, self.names)
        self._exclude = [] if exclude is None else checked_globs("exclude", exclude, self.names)
        if not any(map(self.selected, [*self.parameters, *self.modules])):
            raise InputError("include and exclude leave nothing to watch")
        self.sites = self._sites_of(self._listing)

    @property
    def modules(self) -> dict[str, nn.Module]:
        return self._listing.modules

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        return self._listing.parameters

    @property
    def selected_parameters(self) -> dict[str, nn.Parameter]:
        return self.planned(_selected_parameters)

    def planned(self, plan: Callable[[Layers], T]) -> T:
        """What `plan` makes of the model's structure. It is called again only once that has changed."""
        planned = self._listing.planned
        if plan not in planned:
            planned[plan] = plan(self)
        return planned[plan]

    def refresh(self) -> None:
        if self._listing.is_current:
            return
        listing = self._walked()
        if listing.names != self._listing.names:
            self._order = {}
        self._listing, self.sites = listing, self._sites_of(listing)

    def _walked(self) -> _Listing:
        listing = _Listing()
        listing.walk(self.root, "", (), set())
        if all(map(torch_private.lists_its_members, listing.walked)):
            listing.members = torch_private.members(listing.walked)
        return listing

    def _sites_of(self, listing: _Listing) -> dict[int, Site]:
        return {
            id(module): Site(
                name,
                listing.parents[name],
                self.selected(name),
                next(module.children(), None) is None,
                1 if isinstance(module, CONVOLUTIONS) else -1 if isinstance(module, _CHANNELS_LAST) else None,
            )
            for name, module in listing.modules.items()
        }

    def refresh_if_moved(self, module: nn.Module) -> bool:
        """Refresh if modules were added, replaced or removed in a way that may concern a call of `module`.

        It compares one dict for each module inside it, which is far quicker than a walk, and one item for each above.
        """
        listing = self._listing
        if (name := listing.names.get(id(module))) is None:
            is_moved = listing.has_changed(listing.children)
        else:
            above = (*listing.parents[name], module)
            is_moved = not all(map(listing.is_in_place, above)) or listing.has_changed(listing.inside(module))
        if is_moved:
            self.refresh()
        return is_moved

    def name_of(self, module: nn.Module) -> str | None:
        """None for the model itself, and for a module that is no part of it."""
        return self._listing.names.get(id(module))

    @property
    def names(self) -> list[str]:
        return [*self.modules, *self.parameters]

    def selected(self, name: str) -> bool:
        if name not in self._selected:
            included = self._include is None or matches(name, self._include)
            self._selected[name] = included and not matches(name, self._exclude)
        return self._selected[name]

    @property
    def any_ran(self) -> bool:
        return bool(self._order)

    def ran(self, modules: Iterable[nn.Module]) -> None:
        """Note the order in which modules returned in a pass that was trained on, which is the forward order."""
        for name in map(self._listing.names.get, map(id, modules)):
            if name is not None:
                self._order.setdefault(name, len(self._order))

    def in_forward_order(self, names: Iterable[str]) -> list[str]:
        """Sort module or parameter names. One that was never seen to run stays after its declared neighbour."""
        places, last = dict(self._order), -1
        for name, holder in self.planned(_holders).items():
            last = places[name] = self._order.get(holder, last)
        names = list(names)
        return sorted(names, key=(dict.fromkeys(names, -1) | places).__getitem__)


def _selected_parameters(layers: Layers) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in layers.parameters.items() if layers.selected(name)}


def _holders(layers: Layers) -> dict[str, str]:
    return {name: parent(name) for name in layers.parameters}


def checked_globs(argument: str, patterns: str | Iterable[str], names: Sequence[str]) -> list[str]:
    """The globs that were given as `argument`, each of which must match one of `names`."""
    globs = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    for glob in globs:
        if not isinstance(glob, str):
            raise TypeError(f"{argument} takes globs on dotted names, such as 'blocks.*', not {glob!r}")
        if not any(matches(name, [glob]) for name in names):
            raise InputError(
                f"{argument}={glob!r} matches no module or parameter. The nearest names are: {near(glob, names)}"
            )
    return globs


def matches(name: str, globs: Sequence[str]) -> bool:
    """A glob that names a module also takes in all that the module contains."""
    while name and globs:
        if any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in globs):
            return True
        name = parent(name)
    return False
