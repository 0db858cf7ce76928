"""Runs plain modules through the executor, beside Python."""

import copy
import inspect

import torch
from torch import nn

from fxq.executor.replay import Replay
from fxq.runtime.executor import python_call


class Replayed:
    """Calls a module as a converted model's block is called, and notes how each call went."""

    def __init__(self, module):
        self.module, self.replay, self.hits = module, Replay(python_call, object()), []

    def __call__(self, *args, **kwargs):
        result = self.replay(self.module, args, kwargs)
        self.hits.append(result is not None)
        return result[0] if result else self.module(*args, **kwargs)

    @property
    def recording(self):
        return self.replay.bound[0].recording

    @property
    def ops(self):
        return [op.split(".")[1] for op in self.recording.ops]


def holding(forward, **attributes):
    model = type("Model", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model.eval().requires_grad_(False)


def replayed(function):
    return Replayed(holding(lambda _, *args, **kwargs: function(*args, **kwargs)))


def without_executor(model):
    """A copy that runs in Python throughout, since it is always under a mode."""
    twin = copy.deepcopy(model)
    forward = twin.forward

    def in_python(*args, **kwargs):
        with torch.device("cpu"):
            return forward(*args, **kwargs)

    in_python.__signature__ = inspect.signature(forward)
    twin.forward = in_python
    return twin


def native_calls(function, *args, **kwargs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*args, **kwargs)
    return sum(event.name == "fxq_private::executor" for event in profile.events())
