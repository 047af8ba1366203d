"""python -m tools.doc_tables: rewrites the reference's tables and lists from the declarations in the code.

A page asks for one with the line `<!-- generated: NAME -->`, followed by the line `<!-- end -->`.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import trackdiag
from trackdiag import cli
from trackdiag.api.options import WatchOptions
from trackdiag.core.keys import SECTIONS
from trackdiag.core.records import SIGNALS
from trackdiag.measurements import catalog
from trackdiag.rules.checkpoints import OF_CHECKPOINTS
from trackdiag.rules.dynamics.catalog import BUILT_IN
from trackdiag.rules.families import Family, built_in_mistakes
from trackdiag.rules.mistake import Mistake
from trackdiag.rules.rule import ALL_BUILT_IN
from trackdiag.rules.selection import chosen_mistakes
from trackdiag.views import panels, sweeps

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
START, END = "<!-- generated: ", "<!-- end -->"

Paragraphs = Iterator[str]


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _line(text: str) -> str:
    """One line, in which a placeholder such as <name> is not taken for HTML."""
    return re.sub(r"(`[^`]*`)|<(?=\w)", lambda found: found[1] or r"\<", " ".join(text.split()))


def _list(items: Iterable[str]) -> str:
    return "\n".join(f"- {_line(item)}" for item in items)


def _table(header: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    rows = (header, ["---"] * len(header), *body)
    return "\n".join("| " + " | ".join(_line(cell).replace("|", r"\|") for cell in row) + " |" for row in rows)


def _docstring(thing: Any, defaults: dict[str, str]) -> Paragraphs:
    """A docstring in Google's style, without its example."""
    for paragraph in (inspect.getdoc(thing) or "").partition("\nExample:")[0].strip().split("\n\n"):
        heading, _, body = paragraph.partition(":\n")
        if heading in ("Args", "Attributes"):
            entries = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", body, re.M)
            yield _list(f"`{name}{defaults.get(name, '')}`: {text}" for name, text in entries)
        else:
            yield _line(paragraph)


def _defaults(parameters: Iterable[tuple[str, Any]]) -> dict[str, str]:
    plain = (bool, int, float, str, tuple, type(None))
    return {name: f"={value!r}".replace("'", '"') for name, value in parameters if isinstance(value, plain)}


def _call(name: str, function: Callable[..., Any]) -> str:
    """The call with the arguments that go by position."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    first = [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY]
    return f"`{name}({', '.join(first + ['...'] * (len(first) < len(parameters)))})`"


def _members(kind: type) -> Iterator[str]:
    for name, member in inspect.getmembers_static(kind):
        is_value = isinstance(member, property | functools.cached_property)
        function = getattr(member, "__func__", member)
        if not name.startswith("_") and (is_value or inspect.isfunction(function)) and function.__doc__:
            yield f"{f'`{name}`' if is_value else _call(name, function)}: {next(_docstring(function, {}))}"


def api() -> Paragraphs:
    # The options are listed under `watch`, and the pages on extending have the trace and the hooks.
    names = set(trackdiag.__all__) - {"WatchOptions", "Trace"}
    for name in sorted(names, key=lambda name: (name != "watch", name[0].isupper(), name)):
        thing = getattr(trackdiag, name)
        yield f"## `{name}`"
        if inspect.isclass(thing):
            yield from _docstring(thing, {})
            if trackdiag.Measurement not in thing.__mro__ and not issubclass(thing, Exception):
                yield _list(_members(thing))
        else:
            fields = dataclasses.fields(WatchOptions) if name == "watch" else ()
            parameters = [*inspect.signature(thing).parameters.values(), *fields]
            yield _call(name, thing)
            yield from _docstring(thing, _defaults((each.name, each.default) for each in parameters))


def commands() -> Paragraphs:
    (group,) = (action for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction))
    options = {field.metadata["doc"] for field in dataclasses.fields(WatchOptions)}
    for entry in group._choices_actions:
        actions = [action for action in group.choices[entry.dest]._actions if action.dest != "help"]
        own = [action for action in actions if (action.help or "").replace("%%", "%") not in options]
        yield f"## `trackdiag {entry.dest}`"
        yield f"{entry.help[0].upper()}{entry.help[1:]}."
        yield _list(_argument(action) for action in own)
        if own != actions:
            yield "It also takes most [options of `watch`](api.md#watch), as in `--every 20`. `--help` lists them."


def _argument(action: argparse.Action) -> str:
    value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
    written = " ".join([*action.option_strings[-1:], value]).strip()
    return f"`{written}`: {action.help % vars(action)}" if action.help else f"`{written}`"


def settings() -> Paragraphs:
    text = (ROOT / "conf/config.yaml").read_text("utf-8")
    yield f"```yaml\n{text[text.index('seed:') : text.index('hydra:')].strip()}\n```"


def rules() -> Paragraphs:
    for id_, rule in BUILT_IN.items():
        if isinstance(rule, Family):
            continue
        when, why, caveat = (
            t.format(**dataclasses.asdict(rule)) for t in (rule.fires_when, rule.rationale, rule.caveat)
        )
        yield f"## `{id_}`"
        yield _line(f"*{rule.severity.capitalize()}.* {when} {why}")
        notes = [f"`{field.name}={field.default:g}`: {field.metadata['doc']}" for field in dataclasses.fields(rule)]
        yield _list([*[f"It can be wrong: {caveat}"] * bool(caveat), *notes])


def checkpoint_rules() -> Paragraphs:
    for id_, rule in OF_CHECKPOINTS.items():
        yield f"### `{id_}` in checkpoints"
        yield _line(f"*{rule.severity.capitalize()}.* {inspect.getdoc(type(rule))}")
        yield _list(f"`{field.name}={field.default:g}`: {field.metadata['doc']}" for field in dataclasses.fields(rule))


def symptoms() -> Paragraphs:
    causes: dict[str, list[str]] = {}
    for id_, rule in BUILT_IN.items():
        if rule.explains:
            silenced = "every built-in rule" if ALL_BUILT_IN in rule.explains else _code(sorted(rule.explains))
            causes.setdefault(silenced, []).append(id_)
    yield _list(f"After {_code(ids)}: {silenced}." for silenced, ids in causes.items())


def entry_of(mistake: Mistake) -> tuple[str, str, str]:
    """What a mistake's docstring says it is, its wrong example, and its right one."""
    found = re.fullmatch(r"(.+?)\s+Wrong: +([^\n]+)\nRight: +([^\n]+)", inspect.getdoc(mistake.check) or "", re.S)
    if found is None:
        raise ValueError(f"the docstring of {mistake.id} must end in a line for `Wrong:` and one for `Right:`")
    return found[1], found[2], found[3]


def mistakes() -> Paragraphs:
    families = {id_ for id_, rule in BUILT_IN.items() if isinstance(rule, Family)}
    for id_ in sorted(families.union(built_in_mistakes().values())):
        yield f"## `{id_}`"
        if id_ in families:
            rule = BUILT_IN[id_]
            thresholds = (f"`{f.name}={f.default:g}`: {f.metadata['doc']}" for f in dataclasses.fields(rule))
            caveat = [f"It can be wrong: {rule.caveat}"] * bool(rule.caveat)
            yield _line(" ".join([rule.fires_when.format(**dataclasses.asdict(rule)), *caveat, *thresholds]))
        entries = ((mistake.id, *entry_of(mistake)) for mistake in chosen_mistakes(True) if mistake.family == id_)
        item = "- `{}`: {}\n  - Wrong: `{}`\n  - Right: `{}`"
        yield "\n".join(item.format(name, _line(what), wrong, right) for name, what, wrong, right in entries)


def measurements() -> Paragraphs:
    for name, kind in catalog.BUILT_IN.items():
        signals = " and ".join(f"`{signal}`" for signal in sorted(catalog.signals_of(kind()), key=SIGNALS.index))
        default = f"It is on by default, with {signals}." if name in catalog.DEFAULTS else "It is off by default."
        brought = f"Asking for it also asks for {_code(catalog.BRINGS[name])}." if name in catalog.BRINGS else ""
        yield f"### `{name}`"
        yield _line(f"{(inspect.getdoc(kind) or '').partition('Args:')[0]} {default} {brought}")
        yield _list(f"`{metric.name}` ({metric.pool}): {metric.doc}" for metric in kind.metrics)


def keys(section: str) -> Paragraphs:
    meanings = ((key, key.meaning if key.always else f"{key.meaning} Only {key.only}.") for key in SECTIONS[section])
    yield _list(f"`{key.pattern}`: {meaning}" for key, meaning in meanings)


def charts() -> Paragraphs:
    every = (
        *panels.PANELS,
        *map(panels.curve_panel, (*panels.MODEL_CURVES, "<key>")),
        *panels.attribution_panels("<name>"),
        sweeps.TUNING_PANEL,
        sweeps.GROWTH_PANEL,
        sweeps.COORDINATES_PANEL,
        sweeps.sweep_curve_panel("<key>"),
        *sweeps.SWEEP_PANELS,
    )
    yield _table(("Chart", "Section", "What it shows"), ((f"`{it.key}`", it.section, it.doc) for it in every))


PARTS: dict[str, Callable[[], Paragraphs]] = {
    **{part.__name__: part for part in (api, commands, settings, rules, symptoms, mistakes, measurements, charts)},
    "checkpoint rules": checkpoint_rules,
    **{f"keys: {section}": functools.partial(keys, section) for section in SECTIONS},
}


def markdown(name: str) -> str:
    if name not in PARTS:
        raise ValueError(f"there is no part {name!r}. The parts are: {', '.join(PARTS)}")
    return "\n\n".join(filter(None, PARTS[name]()))


def refreshed(text: str) -> str:
    """A page's text with each of its generated parts made anew."""
    # A part holds no other marker, so one that lacks its end cannot swallow the next.
    pattern = rf"^{START}(.+) -->\n(?:(?!<!--).*\n)*{END}"
    new, count = re.subn(pattern, lambda m: f"{START}{m[1]} -->\n\n{markdown(m[1])}\n\n{END}", text, flags=re.M)
    if count != len(re.findall(f"^{START}", text, re.M)):
        raise ValueError(f"each `{START}NAME -->` needs an `{END}` after it")
    return new


def main() -> None:
    for page in PAGES:
        text = page.read_text("utf-8")
        if (new := refreshed(text)) != text:
            page.write_text(new, "utf-8")
            print(f"rewrote {page.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
