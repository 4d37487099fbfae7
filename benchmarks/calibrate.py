#!/usr/bin/env python3
"""Hold the cost model to the measurements that tuning has exported, and fit its rates to them.

    measure.py kernels --backends fusile+tuning_log=log.jsonl
    calibrate.py log.jsonl

The model agrees with a measurement if it favours the side that was faster. Sides within 5% of each other are left out.
The fit gives the numbers of `Machine`, with which src/fuse/cost.cpp computes what `seconds` does here.
"""

import argparse
import json
import math
import statistics

EXPOSED_SHARE = 0.25
SCATTERED_PENALTY = 3
FIRST_GUESS = {"launch_seconds": 1e-6, "bytes_per_second": 1e11, "additions_per_second": 1e11, "distant_penalty": 8}


def seconds(side, machine):
    total = 0
    for kernel in side["kernels"]:
        traffic = kernel["bytes"] + kernel["scattered_bytes"] * (SCATTERED_PENALTY - 1)
        traffic += kernel["distant_bytes"] * machine["distant_penalty"]
        parts = traffic / machine["bytes_per_second"], kernel["work"] / machine["additions_per_second"]
        total += kernel["launches"] * (machine["launch_seconds"] + max(parts) + EXPOSED_SHARE * min(parts))
    return total


def error(contests, predict):
    """The mean distance between the logarithms of the predicted and the measured times."""
    sides = [side for contest in contests for side in contest]
    return statistics.fmean(abs(math.log(predict(side) / side["measured_seconds"])) for side in sides)


def fit(contests):
    machine = FIRST_GUESS
    for factor in [2] * 8 + [1.25] * 4 + [1.05] * 4:
        for name in FIRST_GUESS:
            trials = [{**machine, name: machine[name] * step} for step in (1, factor, 1 / factor)]
            machine = min(trials, key=lambda trial: error(contests, lambda side: seconds(side, trial)))
    return machine


def summary(contests, predict):
    clear = [(a, b) for a, b in contests if abs(math.log(a["measured_seconds"] / b["measured_seconds"])) > 0.05]
    agreed = sum((predict(a) < predict(b)) == (a["measured_seconds"] < b["measured_seconds"]) for a, b in clear)
    off = math.exp(error(contests, predict))
    return f"agrees with {agreed} of {len(clear)} ({agreed / max(len(clear), 1):.0%}), times are off by {off:.2f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", nargs="+", type=argparse.FileType(), metavar="LOG")
    by_hardware = {}
    for record in (json.loads(line) for log in parser.parse_args().logs for line in log):
        if not record["failure"] and record["challenger"]["choice"] in ("fuse", "split", "recompute", "store"):
            by_hardware.setdefault(record["hardware"], []).append((record["incumbent"], record["challenger"]))
    for hardware, contests in by_hardware.items():
        machine = fit(contests)
        print(f"{hardware}: {len(contests)} measurements of fusion")
        print("  as built:", summary(contests, lambda side: side["predicted_seconds"]))
        print("  fitted:  ", summary(contests, lambda side, machine=machine: seconds(side, machine)))
        print("           ", ", ".join(f"{name} = {value:.3g}" for name, value in machine.items()))


if __name__ == "__main__":
    main()
