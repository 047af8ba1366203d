"""python -m benchmarks.measurements [MODEL ...]: what each measurement adds to the time of a sample.

Every contender has all five signals, the rules, the record and an offline W&B run, and samples every step. A share is
the median of a contender's step less the step with no measurement, over what that one adds to an unwatched step.
"""

import argparse
import gc

import numpy as np
import torch

import trackdiag
from benchmarks.models import MODELS
from benchmarks.overhead import Contender, race
from benchmarks.scratch import scratch
from trackdiag.measurements.catalog import BUILT_IN, DEFAULTS


def contender(names, build, options, batch, asked=()):
    """It runs the default form of each of `names`, and the full form of each of `asked`."""
    one = Contender("none", build, options, batch, torch.optim.AdamW)
    kept = dict(DEFAULTS)
    for name in DEFAULTS.keys() - set(names):  # `watch` has no option that turns off only some of the defaults
        del DEFAULTS[name]
    measure = [BUILT_IN[name]() for name in asked]
    monitor = trackdiag.watch(
        one.model, every=1, run=one.run, commit=True, dir=one.folder, measure=measure, checks=False
    )
    DEFAULTS.update(kept)
    one.after, one.close = monitor.flush, monitor.close
    return one


def compare(model, options):
    build, batch = MODELS[model]
    variants = {"the default set": (list(DEFAULTS), ())}
    if options.each:
        variants |= {name: ([name], ()) for name in DEFAULTS}
        full = (name for name, kind in BUILT_IN.items() if DEFAULTS.get(name) is not kind)
        variants |= {f"{name}, asked for": ((), [name]) for name in full}
    print(f"\n{model}")
    for label, (names, asked) in variants.items():  # three at a time, since a large model's optimizers fill the memory
        contenders = [
            Contender("none", build, options, batch, torch.optim.AdamW),
            contender((), build, options, batch),
        ]
        contenders.append(contender(names, build, options, batch, asked))
        for one in contenders[1:]:  # one set of weights: copies at other addresses differ in speed
            for copy, first in zip(one.model.parameters(), contenders[0].model.parameters(), strict=True):
                copy.data = first.data
        plain, bare, own = race(contenders, options.seconds)
        sample, (median, low, high) = np.median(bare - plain), np.percentile(own - bare, [50, 25, 75])
        peaks = [min(one.peak() for _ in range(2)) for one in contenders[1:]]
        print(
            f"  {label:24} {median / sample:+5.0%} ({low / sample:+.0%} to {high / sample:+.0%}) "
            f"of {1e3 * sample:.0f} ms, peak {(peaks[1] - peaks[0]) / 1e6:+.0f} MB, {len(own)} rounds",
            flush=True,
        )
        for one in contenders:
            one.finish()
        del contenders, one
        gc.collect()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["mlp", "cnn", "encoder-1.2M"], help=", ".join(MODELS))
    parser.add_argument("--each", action="store_true", help="time each measurement too")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    with scratch() as options.scratch:
        for model in options.models:
            compare(model, options)


if __name__ == "__main__":
    main()
