"""python -m benchmarks.measurements [MODEL ...]: what the measurements add to the time of a sample.

Every contender has all five signals, the rules, the record and an offline W&B run, and samples every step. Shares are
of what a sample with no measurement adds to an unwatched step. The default set's is the difference between whole steps.
One measurement adds less than steps vary, so its share is the time spent inside its own hooks.
"""

import argparse
import collections
import gc
import time

import numpy as np
import torch

import trackdiag
from benchmarks.models import MODELS
from benchmarks.operations import device_argument
from benchmarks.overhead import Contender, race
from benchmarks.scratch import scratch
from trackdiag.measurements.catalog import BUILT_IN, DEFAULTS, HOOKS


def contender(build, options, batch, measure):
    one = Contender("none", build, options, batch, torch.optim.AdamW)
    monitor = trackdiag.watch(
        one.model, every=1, run=one.run, commit=True, dir=one.folder, measure=measure, checks=False
    )
    one.after, one.close = monitor.flush, monitor.close
    return one


def default_set(build, batch, options):
    """Prints the default set's share, and returns the seconds that a sample with no measurement takes."""
    contenders = [Contender("none", build, options, batch, torch.optim.AdamW)]
    contenders += [contender(build, options, batch, measure) for measure in (False, ())]
    for one in contenders[1:]:  # one set of weights: copies at other addresses differ in speed
        for copy, first in zip(one.model.parameters(), contenders[0].model.parameters(), strict=True):
            copy.data = first.data
    plain, bare, own = race(contenders, options.seconds)
    sample, (median, low, high) = np.median(bare - plain), np.percentile(own - bare, [50, 25, 75])
    peaks = [min(one.peak() for _ in range(2)) for one in contenders[1:]]
    print(
        f"  the default set adds {median / sample:.0%} ({low / sample:.0%} to {high / sample:.0%}) "
        f"to {1e3 * sample:.0f} ms, and {(peaks[1] - peaks[0]) / 1e6:.0f} MB; {len(own)} rounds",
        flush=True,
    )
    for one in contenders:
        one.finish()
    return sample


def time_the_hooks(spent):
    """From now on, each built-in measurement adds its time to `spent`, under its name."""

    def timed(name, function):
        def call(*args, **kwargs):
            began = time.perf_counter()
            result = function(*args, **kwargs)
            spent[name] += time.perf_counter() - began
            return timed(name, result) if callable(result) else result  # some leave their work for later

        return call

    for name, kind in BUILT_IN.items():
        for hook in (*HOOKS, "derive", "combine"):
            if getattr(kind, hook) is not getattr(trackdiag.Measurement, hook):
                setattr(kind, hook, timed(name, getattr(kind, hook)))


def seconds_in_each(build, batch, options, measure, spent):
    one, samples = contender(build, options, batch, measure), []
    for _ in range(9):
        spent.clear()
        one.step()
        samples.append(dict(spent))
    one.finish()
    return {name: np.median([sample.get(name, 0) for sample in samples[2:]]) for name in BUILT_IN}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["mlp", "cnn", "encoder-1.2M"], help=", ".join(MODELS))
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--device", default="cpu", type=device_argument)
    options, spent = parser.parse_args(), collections.Counter()
    time_the_hooks(spent)
    with scratch() as options.scratch:
        for model in options.models:
            print(f"\n{model}")
            sample = default_set(*MODELS[model], options)
            gc.collect()  # a large model's optimizers fill the memory
            default, named = (seconds_in_each(*MODELS[model], options, measure, spent) for measure in ((), "all"))
            for name in BUILT_IN:
                by_default = f"{default[name] / sample:6.1%}" if name in DEFAULTS else "   off"
                print(f"  {name:14} by default {by_default}, named {named[name] / sample:6.1%}", flush=True)


if __name__ == "__main__":
    main()
