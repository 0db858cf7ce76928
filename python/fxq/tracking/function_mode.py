"""The base of every mode with which fxq watches a model's calls of torch functions."""

import abc

from torch.overrides import TorchFunctionMode

from fxq._torch import Args, Function, Kwargs, redispatch
from fxq.ops.weight_calls import looks_inside


class FunctionMode(TorchFunctionMode, abc.ABC):
    sees_attention = True  # whether it gets the calls inside `multi_head_attention_forward`

    @abc.abstractmethod
    def on_call(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        """Makes the call, or something in its place. The mode is off meanwhile."""

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if self.sees_attention and looks_inside(func):
            with self:
                return redispatch(func, types, args, kwargs or {})
        return self.on_call(func, args, kwargs or {})
