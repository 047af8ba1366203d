"""Runs each check when its event has been traced, and passes on what it finds. It runs on the training thread."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path

from torch import nn

from trackdiag.core.listings import Listing
from trackdiag.core.notices import Notices
from trackdiag.core.observations import DATA, SINGULAR, UNUSED, Level, Observation
from trackdiag.core.records import Finding, evaluation_key, loss_key, score_key
from trackdiag.observer import shards, sources, torch_private
from trackdiag.rules.checking import baseline, first_nonfinite, structure
from trackdiag.rules.checking.bad_steps import BadSteps
from trackdiag.rules.checking.data_counts import data_counts
from trackdiag.rules.checking.lost_gradients import lost_gradients
from trackdiag.rules.checking.subjects import Subjects
from trackdiag.rules.mistake import Mistake, When
from trackdiag.rules.mistakes.loss_input.ratio_not_one import policy_moves
from trackdiag.rules.rule import MOST_IN_FULL, evidence_of
from trackdiag.tracing.lister import Lister
from trackdiag.tracing.replay import NotChecked
from trackdiag.tracing.trace import Model, Trace, is_always_hidden
from trackdiag.tracing.tracer import Event, Tracer

_LEVELS: dict[str, Level] = {"warning": "certain", "error": "error", "suspected": "suspected", "info": "info"}
_MOST_SEARCHES = 4  # of the kept operands, once a loss has been NaN or inf
Facts = Callable[[Trace], Iterable[Observation]]
_FACTS: dict[When, tuple[Facts, ...]] = {
    "backward": (
        baseline.baseline,
        baseline.loss_functions,
        baseline.moving_targets,
        baseline.networks_that_score,
        baseline.backpropagated,
        first_nonfinite.in_the_trace,
        lost_gradients,
        policy_moves,
        structure.structure,
        structure.unused,
        data_counts,
    ),
    "step": (baseline.loop_lines, baseline.networks_that_score),
    "phase": (baseline.targets_from_a_network, baseline.in_eval_mode, data_counts),
    "loader": (data_counts,),
}


class Checker:
    """A check stops once it has found its mistake. One that raises gives one warning, and is dropped.

    Args:
        wrapped: The model as the user gave it.
        is_sampled: Whether a step is sampled. After the first steps, only such steps are traced.
        send: Gets what the checks see.
        batches_folder: Gives the record's folder, if the batch of a step that went wrong is to be saved there.
    """

    def __init__(
        self,
        wrapped: nn.Module,
        model: Model,
        mistakes: Iterable[Mistake],
        is_sampled: Callable[[int], bool],
        send: Callable[[list[Observation]], None],
        batches_folder: Callable[[], Path | None],
        notices: Notices,
    ) -> None:
        self._mistakes = [mistake for mistake in mistakes if "logged" not in mistake.when]
        self._facts = {when: list(facts) for when, facts in _FACTS.items()}
        self._send, self._notices = send, notices
        self._sent: set[Hashable] = set()
        self._lister: Lister | None = None
        self._found_a_fault = False  # since the lister was last told
        self._counts: dict[str, str] = {}  # the latest that was sent of each set of data
        self._searches = self._skips = 0
        self._replay_failures: set[str] = set()
        self._subjects = Subjects(self._mistakes)
        self._tracer = Tracer(wrapped, model, is_sampled, self._traced, notices)
        self._trace = self._tracer.trace
        self._bad_steps = BadSteps(self._tracer.batches, batches_folder)
        self.resume, self.stepped = self._tracer.resume, self._tracer.stepped
        self.trace_next_step = self._tracer.trace_next_step

    def hidden_by(self) -> str:
        """What kept the traced passes from being replayed for the experiments, or ""."""
        if shards.is_a_sharded_model(self._trace.model.root):
            return "the model is sharded"
        if not (passes := self._trace.backwards):
            return "no call of backward() was traced"
        spots = (one.blind_spot for one in passes if is_always_hidden(self._trace, one))
        failures = (one.message for one in self._subjects.skipped() if one.message in self._replay_failures)
        return next(filter(None, (*spots, *failures)), "")

    def list_lines(self, scrubbed: Callable[[str], str], send: Callable[[Listing], None]) -> None:
        """Make listings of the user's source too. The arguments are those of `Lister`."""
        self._lister = Lister(self._trace, scrubbed, send)
        self._list("begin")

    def _list(self, event: str) -> None:
        found, self._found_a_fault = self._found_a_fault, False
        try:
            if self._lister is not None:
                self._lister.traced(event, found)
        except Exception as error:
            self._lister = None
            self._notices.fault("listing the step line by line", error)

    def close(self, is_complete: bool) -> None:
        self._conclude(self._tracer.close, is_complete)

    def conclude(self, is_complete: bool) -> None:
        """Judge the run as `close` does, but stay on in case training goes on."""
        self._conclude(self._tracer.end_phases, is_complete)

    def _conclude(self, end_tracing: Callable[[], None], is_complete: bool) -> None:
        """What only a whole run can show is not judged of one that an error has ended."""
        try:
            self._tracer.guarded(self._search_kept_operands)()
            end_tracing()
            if is_complete:
                self._trace.has_ended = True
                with torch_private.unobserved():
                    self._run("end", self._trace.step)
        finally:
            self._trace.has_ended = False
            with torch_private.unobserved():
                counts = self._read_facts("loader")
            self._pass_on([*counts, *self._subjects.skipped()], self._trace.step)

    def logged(self, keys: frozenset[str]) -> None:
        """A logged validation metric shows that the calls since the last step were an evaluation."""
        if (metric := evaluation_key(keys)) is not None:
            self._tracer.guarded(self._tracer.evaluated)(metric, loss_key(keys) is not None)
        elif (metric := score_key(keys)) is not None:
            self._tracer.guarded(self._tracer.scored)(metric)

    def loss_logged(self, step: int, loss: float, is_bad: bool) -> None:
        if (optimizer := self._tracer.first_optimizer()) is not None:
            self._bad_steps.rates.append(optimizer.param_groups[0].get("lr"))
        if is_bad:
            self._tracer.guarded(self._went_wrong)(step, loss)

    def step_skipped(self, step: int, is_finite: bool) -> None:
        """The guard is skipping `step`. Its batch is examined for as long as each skip gets a finding."""
        self._skips += 1
        for backward in self._trace.backwards:
            backward.is_skipped |= backward.step == step
        self._bad_steps.odd.append(step)
        if self._skips <= MOST_IN_FULL:
            self._tracer.guarded(self._explain)(step, is_finite)

    def _went_wrong(self, step: int, loss: float) -> None:
        self._explain(step, math.isfinite(loss))
        if not math.isfinite(loss):
            self._tracer.trace_next_step()  # if the weights are still finite, it may well happen again

    def _explain(self, step: int, is_finite: bool) -> None:
        has_a_new_optimizer = bool(self._trace.updates) and self._tracer.first_optimizer() is None
        with torch_private.unobserved():
            self._send([self._bad_steps.explain(step, is_finite, has_a_new_optimizer)])
        if not is_finite:
            self._search_kept_operands()

    def _search_kept_operands(self) -> None:
        """Look for the origin of a NaN on a step that was not traced."""
        if self._searches < _MOST_SEARCHES:
            with torch_private.unobserved():
                first = self._tracer.operands.first_bad()
                found = list(first_nonfinite.among_the_kept(self._trace.model, self._tracer.operands, first))
            self._searches += first is not None
            for step, fact in found:
                self._pass_on([fact], step)

    def _traced(self, event: Event) -> None:
        if event == "kept":
            self._search_kept_operands()
            return
        step = max(1, self._trace.step) if event in ("phase", "copy") else self._trace.step + 1
        self._run(event, step)
        if event == "backward" and self._trace.backwards:
            self._replay_failures.add(self._trace.backward.tape.refusal or self._trace.backward.tape.failure)
        if event == "phase" and self._trace.phases[-1].is_evaluation:
            self._run("evaluation", step)
        self._list(event)

    def _run(self, when: When, step: int) -> None:
        seen: list[Observation] = []
        for mistake in [mistake for mistake in self._mistakes if when in mistake.when]:
            seen += self._check(mistake, when, step)
        self._pass_on([*seen, *self._read_facts(when), *self._subjects.newly_checked()], step)

    def _read_facts(self, when: When) -> list[Observation]:
        seen: list[Observation] = []
        for facts in list(self._facts.get(when, ())):
            try:
                seen += facts(self._trace)
            except Exception as error:
                self._facts[when].remove(facts)
                self._notices.fault(f"reading the {facts.__name__.replace('_', ' ')} from the trace", error)
        return seen

    def _check(self, mistake: Mistake, when: When, step: int) -> list[Observation]:
        seen = []
        try:
            for finding in mistake.check(self._trace) or ():
                seen.append(_observed(mistake, finding))
                if finding.severity in ("warning", "error"):
                    self._mistakes.remove(mistake)
                    self._subjects.counts(mistake)
                    return seen
            self._subjects.ran(mistake, self._trace, when, step)
        except NotChecked as reason:
            self._subjects.refused(mistake, str(reason))
        except Exception as error:
            self._mistakes.remove(mistake)
            fault = self._notices.fault(
                f"the check {mistake.id}", error, sources.failed_at(mistake.check, error).strip()
            )
            self._subjects.refused(mistake, fault.text, is_final=True)
        return seen

    def _pass_on(self, seen: Iterable[Observation], step: int) -> None:
        new = []
        for one in seen:
            key: tuple[Hashable, ...] = one.topic, one.mistake, one.level, one.where if one.level == "fact" else ""
            key += (one.message, one.source, one.evidence["seen"]) if one.topic == SINGULAR else ()
            key += tuple(one.evidence) if one.topic == UNUSED else ()
            if one.topic == DATA and self._counts.get(one.where) != one.message:
                self._counts[one.where] = one.message
                self._sent.discard(key)
            if key not in self._sent:
                self._sent.add(key)
                self._found_a_fault |= one.level != "fact"
                new.append(dataclasses.replace(one, step=step))
        if new:
            self._send(new)


def _observed(mistake: Mistake, finding: Finding) -> Observation:
    evidence = evidence_of(finding, _LEVELS)
    text = finding.message, finding.advice, finding.where, evidence, finding.source
    return Observation(mistake.family, *text, level=_LEVELS[finding.severity], mistake=mistake.id)
