"""Runs us and our peers in turn against a server in another process, and prints the results."""

import argparse
import logging

from benchmarks import buffer, sb3, sections, steps, weights, workloads
from benchmarks.harness import Bench

SECTIONS = {
    name: getattr(module, name)
    for module, names in (
        (buffer, "buffer_adding buffer_sampling buffer_memory buffer_scale"),
        (sb3, "sb3_memory sb3_training"),
        (steps, "step_adding step_sampling step_following step_limits step_crowd"),
        (sections, "adding queues sampling memory paced latency waiting crowd scale importing"),
        (weights, "weights"),
    )
    for name in names.split()
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--rounds", type=int, default=3, help="for each median")
    parser.add_argument("--seconds", type=float, default=1.0, help="of each measurement")
    parser.add_argument("--chart", metavar="SVG", help="draw the ratios of adding and sampling")
    arguments = parser.parse_args()
    # The server warns that its many tables could not all be full at once.
    logging.getLogger("replaysvc.server").setLevel(logging.ERROR)
    workloads.atari_frames()
    ratios = {}
    with Bench(arguments.rounds, arguments.seconds) as bench:
        for name in arguments.only:
            ratios |= SECTIONS[name](bench) or {}
    if arguments.chart and ratios:
        from benchmarks import chart

        chart.draw(ratios, arguments.chart)


if __name__ == "__main__":
    main()
