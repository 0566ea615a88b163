"""Prints the seconds that a message of 64 bytes takes in a stream through three Holoscan operators.

Usage: python holoscan_chain.py COUNT

It uses Holoscan's default, greedy scheduler.
"""

import itertools
import sys
import time
from typing import Any

import numpy as np
from holoscan.conditions import CountCondition
from holoscan.core import Application, Operator

ITEM = np.arange(16, dtype=np.float32)
COUNT = int(sys.argv[1])
arrivals: list[float] = []


class Source(Operator):
    def setup(self, spec: Any) -> None:
        spec.output("out")

    def compute(self, inputs: Any, outputs: Any, context: Any) -> None:
        # By reference, and not converted to a Holoscan tensor.
        outputs.emit(ITEM, "out", emitter_name="PyObject")


class Relay(Operator):
    def setup(self, spec: Any) -> None:
        spec.input("in")
        spec.output("out")

    def compute(self, inputs: Any, outputs: Any, context: Any) -> None:
        outputs.emit(inputs.receive("in"), "out", emitter_name="PyObject")


class Sink(Operator):
    def setup(self, spec: Any) -> None:
        spec.input("in")

    def compute(self, inputs: Any, outputs: Any, context: Any) -> None:
        inputs.receive("in")
        arrivals.append(time.perf_counter())


class Chain(Application):
    def compose(self) -> None:
        relays = [Relay(self, name=f"relay{number}") for number in range(3)]
        operators = [
            Source(self, CountCondition(self, COUNT), name="source"),
            *relays,
            Sink(self, name="sink"),
        ]
        for sender, reader in itertools.pairwise(operators):
            self.add_flow(sender, reader)


Chain().run()
assert len(arrivals) == COUNT
print((arrivals[-1] - arrivals[0]) / (COUNT - 1))
