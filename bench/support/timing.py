"""Times rivals in turns, so that a noisy machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Timings:
    rounds: dict[str, list[float]]  # milliseconds

    def ms(self, name: str) -> str:
        median = statistics.median(self.rounds[name])
        return f"{median:.3g} ms" if median < 100 else f"{median:.0f} ms"

    def ratio(self, name: str, to: str) -> float:
        """The median over the rounds of the ratio within each."""
        pairs = zip(self.rounds[name], self.rounds[to], strict=True)
        return statistics.median(a / b for a, b in pairs)


def _now(device: str) -> float:
    if device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def in_turns(
    rivals: Mapping[str, Callable[[], object]],
    rounds: int,
    repeats: int = 1,
    device: str = "cpu",
    warm_up: bool = True,
    pause: float = 0,
) -> Timings:
    """In each round, each rival runs once to warm up and then `repeats` times.

    A `pause`, in seconds, lets the threads that one runtime leaves spinning go to sleep.
    """
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for number in range(rounds):
        # Reversed every other round, so that no rival always inherits another's heap and caches.
        for name in list(rivals)[:: -1 if number % 2 else 1]:
            time.sleep(pause)
            if warm_up:
                rivals[name]()
            start = _now(device)
            for _ in range(repeats):
                rivals[name]()
            times[name].append((_now(device) - start) / repeats * 1e3)
    return Timings(times)
