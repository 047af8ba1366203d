"""python -m benchmarks.zoo [--half tuning|held-out]: how many planted faults are named, and how many false alarms."""

import argparse
import multiprocessing
import re

from benchmarks.zoo.cases import FAULTS, HEALTHY, half
from benchmarks.zoo.judge import judge


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=["tuning", "held-out"], default="held-out")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", default="", help="a regex on the cases' names")
    options = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        for label, cases in (("faults named and placed", FAULTS), ("healthy runs with no finding", HEALTHY)):
            names = [name for name in half(cases, options.half == "held-out") if re.search(options.only, name)]
            results = pool.starmap(judge, [(name, seed) for name in names for seed in options.seeds], chunksize=1)
            print(*(line for *_, line in results), sep="\n", flush=True)
            counted = [right for confirmed, right, _ in results if confirmed]
            print(
                f"{label}: {sum(counted)} of {len(counted)}; {len(results) - len(counted)} more did not train "
                "as labelled\n"
            )


if __name__ == "__main__":
    main()
