"""The forward and backward hooks of one sample, and what an optimizer's step reads from them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn

from trackdiag.core.notices import InputError, Notices, Reason
from trackdiag.measurements.catalog import BACKWARD_HOOKS
from trackdiag.observer import isolation, torch_private
from trackdiag.observer.wrapped_modules import unwrap
from trackdiag.reduce import Partial
from trackdiag.sampling.clock.scaling import LossScale
from trackdiag.sampling.distributed.stages import Stages
from trackdiag.sampling.hooks.activations import Activations
from trackdiag.sampling.hooks.backward import MOST_PASSES, Backward, BackwardPass
from trackdiag.sampling.hooks.backward_measurer import BackwardMeasurer
from trackdiag.sampling.hooks.clipping import read_again
from trackdiag.sampling.hooks.model_calls import ModelCalls
from trackdiag.sampling.hooks.output_reader import OutputReader
from trackdiag.sampling.hooks.replay import ReplayRecorder
from trackdiag.sampling.hooks.trained_calls import trained_calls
from trackdiag.sampling.layers import Layers, parent
from trackdiag.sampling.measurer import Measurer
from trackdiag.sampling.reducing import reduce_named
from trackdiag.sampling.sample import ALONGSIDE, AT_STEP, OptimizerSample
from trackdiag.sampling.settings import Settings

_COMPILED = Reason(
    "activations inside compiled or scripted code cannot be seen. Parameters, gradients and updates are whole. "
    "For torch.compile(model), watch(..., replay=True) measures them in a separate eager pass"
)
_REPLAYED = "from an eager rerun of the compiled pass: rounding differs, and so may dropout's draws"
_NO_BACKWARD = Reason("this step's gradients were not left by backward(), so no forward pass is known to be its own")
_NOT_CALLED = Reason("no watched submodule was called in this step (torch.nn.DataParallel calls copies of them)")
_SPLIT_BACKWARD = Reason(
    "this pipeline schedule takes the gradients of inputs and of weights in separate passes, which cannot be followed"
)
_COMPILED_AND_SPLIT = Reason(
    "activations inside compiled code cannot be seen, and under tensor parallelism a replay would make collective calls"
)


class PassHooks:
    """Watches every forward and backward pass, from the step before a sample until the sample has been read."""

    def __init__(
        self, layers: Layers, options: Settings, measurer: Measurer, loss_scale: LossScale, notices: Notices
    ) -> None:
        self._layers, self._options, self._measurer, self._notices = layers, options, measurer, notices
        self._failure: Reason | None = None
        measure = self._reduce_gradients if "grad" in options.signals else None
        self.backward = Backward(layers, measure, self._guarded, may_skip=loss_scale.is_on)
        self.backward.on_begin.append(loss_scale.begin)
        self.stages = Stages(layers, self.backward, self._guarded)
        self.backward.on_begin.append(self.stages.listen)  # in case pipelining was imported after `watch`
        self._model_calls = ModelCalls(layers, self.backward, options.replay)
        self._backward_measurer = BackwardMeasurer(layers, self.backward, measurer, options.scaler, self._guarded)
        self._outputs = OutputReader(layers, self.backward, measurer, options, notices)
        self._subjects = self._outputs.subjects
        self._activations: Activations | None = None
        if (self._subjects or options.saliency) and torch_private.can_follow_backward():
            model_calls = self._model_calls if options.saliency or options.replay else None
            self._activations = Activations(layers, self.backward, model_calls, self._outputs, options, notices)
            self.stages.on_forward.append(self._activations.mark_pass)

    def hook_new_parameters(self) -> None:
        self.stages.listen()
        is_needed = self._subjects or "grad" in self._options.signals or self._measurer.subjects(BACKWARD_HOOKS)
        if is_needed and torch_private.can_follow_backward():
            self.backward.hook_new_parameters()
            self._backward_measurer.hook_new_parameters()

    def trace_nonfinite(self) -> None:
        self._outputs.traces_nonfinite = True

    def close(self) -> None:
        self._backward_measurer.close()
        self.backward.close()
        self.stages.close()
        self._model_calls.close()
        self._outputs.close()
        if self._activations is not None:
            self._activations.close()

    def _guarded(self, hook: Callable[..., object]) -> Callable[..., None]:
        def guarded(*args: Any) -> None:
            try:
                if not isolation.paused():
                    self._notices.stopwatches.sampling.run(hook, *args)
            except Exception as error:
                self._failure = self._notices.fault("measuring gradients", error)

        return guarded

    def _reduce_gradients(self, gradients: dict[str, Tensor]) -> dict[str, Partial]:
        # Those that include and exclude leave out still count toward the global norm, but need no bins.
        watched = self._layers.selected_parameters
        binned = {name: g for name, g in gradients.items() if name in watched}
        others = {name: g for name, g in gradients.items() if name not in binned}
        return reduce_named(binned, self._options.histograms) | reduce_named(others, False)

    def read_gradients(self, sample: OptimizerSample, parameters: dict[str, nn.Parameter], held: set[int]) -> None:
        """Call just before the optimizer uses them."""
        if "grad" not in self._options.signals:
            return
        failure, self._failure = self._failure, None
        if failure is not None:
            sample.withhold("grad", failure)
            return
        gradients = {name: grad for name, p in parameters.items() if (grad := p.grad) is not None}
        passes = self.passes_of(held)
        # An optimizer that steps inside backward gets gradients that nothing has clipped.
        kept = self.backward.gradients if passes and not torch_private.in_backward() else {}
        early = {name: kept[id(parameters[name])] for name in gradients if id(parameters[name]) in kept}
        unseen = {name: g for name, g in gradients.items() if name not in early}
        # Watched all along and never reached by a backward: set by hand, or left over, and whole as it is.
        whole = {name: g for name, g in unseen.items() if self.backward.is_hooked(parameters[name])}
        if len(whole) < len(unseen):
            first = next(name for name in unseen if name not in whole)
            text = f"the backward that gave {first} its gradient was not seen, so clipping is unknown"
            sample.withhold("grad", Reason(text, cause="unseen backward"))
            return
        sample.partials["grad"] = early | self._reduce_gradients(whole)
        # Of its own parameters only, since a scaler unscales no others.
        own = {name: partial for name, partial in sample.partials["grad"].items() if id(parameters[name]) in held}
        sample.partials[AT_STEP] = own | read_again(
            self.backward, {n: p for n, p in early.items() if n in own}, parameters
        )
        sample.partials[ALONGSIDE] = {n: g for one in passes for n, g in one.gradients.items() if n not in own}
        sample.shared_passes = {n: one.used for one in passes for n in one.gradients if n not in own}
        if passes and own:
            stale = self.backward.stale_share(sample.optimizer, map(parameters.__getitem__, own))
            sample.scalars["global/stale_gradients"] = stale
            sample.scalars |= {f"stale_gradients/{network}": stale for network in sample.networks if stale}
        if not early and sample.loss_scale is not None:
            sample.loss_scale = sample.scale_at_step

    def saw_whole_pass(self, held: set[int]) -> bool:
        if not self.backward.hooks_any:  # nothing is measured of the passes
            return True
        return torch_private.in_backward() or any(not self._subjects or p.forwards for p in self.passes_of(held))

    def passes_of(self, held: set[int]) -> list[BackwardPass]:
        """The passes that made the gradients which an optimizer is about to use."""
        if self.backward.combined_by_hand(p for p in self._layers.parameters.values() if id(p) in held):
            return []
        return self.backward.passes_into(held)

    def read_results(self, sample: OptimizerSample, passes: list[BackwardPass], parameters: Collection[str]) -> None:
        """Of the measurements of the losses, and of each pass's gradients for `parameters`."""
        self._backward_measurer.read(passes, parameters, sample)

    def read_activations(
        self, sample: OptimizerSample, passes: list[BackwardPass], owns: Callable[[str], bool]
    ) -> None:
        """`owns` says whether a module belongs to this optimizer's step."""
        if self._subjects and any(map(self._layers.selected, self._layers.modules)):
            reason = self._read_calls(sample, passes, owns)
            if reason is not None:  # what was read of other modules stays
                sample.withheld.update(dict.fromkeys(self._subjects, reason))

    def _read_calls(
        self, sample: OptimizerSample, passes: list[BackwardPass], owns: Callable[[str], bool]
    ) -> Reason | None:
        """Returns the reason why some modules are missing, if any are."""
        if self._activations is None or not passes:
            return _NO_BACKWARD
        if self.stages.splits_backward:
            return _SPLIT_BACKWARD
        if any(not backward.reached.isdisjoint(self.backward.incomplete) for backward in passes):
            return Reason(f"the step had more than {MOST_PASSES} backward passes")
        calls, doubtful = trained_calls(passes, self._layers, self._outputs.failed)
        failures = self._outputs.take_failures(owns)
        self._outputs.read([call for call in calls if owns(call.name)], passes, sample)
        seen = {call.name for call in calls} | doubtful | failures.keys()
        if self._hidden_code(seen, passes):
            if sample.share.peers:
                return _COMPILED_AND_SPLIT
            if not (self._options.replay and self._replay(sample, passes, owns)):
                return _COMPILED
        elif not seen and self._expects_a_call(owns):
            return _NOT_CALLED
        if failures or not any(map(owns, doubtful)):
            return next(iter(failures.values()), None)
        return Reason(
            f"{min(filter(owns, doubtful))} gets no gradient, and also ran in a pass that was not trained on. "
            "Evaluate under torch.no_grad(), or call the model itself",
            cause="untrained pass",
        )

    def _expects_a_call(self, owns: Callable[[str], bool]) -> bool:
        """One of several optimizers may train weights that are used without a call, as a prompt or a temperature is."""
        layers = self._layers
        callable_ones = [owns(name) for name in layers.modules if not _never_called(layers, name)]
        return any(callable_ones) and (all(callable_ones) or not layers.any_ran)

    def _replay(self, sample: OptimizerSample, passes: list[BackwardPass], owns: Callable[[str], bool]) -> bool:
        recorder = ReplayRecorder(self._layers, self._measurer, self._options)
        self._model_calls.replay(passes, recorder)
        if recorder.saw_a_call:
            recorder.read(owns, sample)
            for subject in self._subjects:
                sample.estimate(subject, _REPLAYED)
        return recorder.saw_a_call

    def _hidden_code(self, seen: set[str], passes: list[BackwardPass]) -> bool:
        """Whether a layer ran where we could not see it: inside a compiled module, or trained while any code is."""
        layers = self._layers
        unseen = [name for name in layers.modules.keys() - seen if not _never_called(layers, name)]
        if not unseen:
            return False
        if not (torch_private.anything_compiled() or any(map(torch_private.is_opaque, layers.modules.values()))):
            return False
        reached = set().union(*(backward.reached for backward in passes))
        trained = {parent(name) for name, parameter in layers.parameters.items() if id(parameter) in reached}
        opaque = {name for name in seen if name and torch_private.is_opaque(layers.modules[name])}
        return any(name in trained or parent(name) in opaque for name in unseen)

    def read_saliency(self, sample: OptimizerSample) -> None:
        if self.stages.seen:
            sample.withheld["saliency"] = Reason("no stage of a pipeline has both the model's input and its output")
            return
        try:
            scores = self._model_calls.saliency(self._options.feature_names)
        except InputError as error:
            sample.withheld["saliency"] = Reason(f"{error}. A probe can say more exactly what to measure", "saliency")
            return
        if scores is None:
            sample.withheld["saliency"] = Reason(
                "the model itself was not called in this step, or only inside compiled code. "
                "Watch the module that takes the input, or pass a probe"
            )
        else:
            sample.attributions["saliency"] = scores
            if self._model_calls.skipped_hooks:
                sample.estimated["saliency"] = "the model's own forward hooks were not run, lest they affect training"

    def stepped(self, optimizer: int, held: set[int]) -> None:
        self.backward.stepped(optimizer, held)
        self.stages.stepped()
        self._outputs.budget.renew()
        if not self.backward.passes:
            self._model_calls.close()


def _never_called(layers: Layers, name: str) -> bool:
    """Whether no activation is to be expected of a module."""
    return (
        not layers.selected(name)
        or getattr(layers.modules[name].forward, "__func__", None) is nn.Module.forward  # it only holds things
        or isinstance(unwrap(layers.modules.get(parent(name), layers.root)), nn.MultiheadAttention)
    )
