"""Locks that a forked child finds free, since the thread that held one is not there."""

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")


class Lock:
    """A reentrant lock for the life of the process."""

    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self._lock = threading.RLock()

    def held(self) -> threading.RLock:
        """For a `with` block, which so releases what it took even if it forks."""
        return self._lock


class cached_property(Generic[Result]):
    """That of `functools`, without the lock that it shares among all instances in Python 3.11."""

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> Result:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
