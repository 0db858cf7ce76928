"""Where a job computes: a device that holds one block's weights at a time."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fxq._torch import CALL, Function, buffers_of, parameters_of, tree_map_only, without_modes
from fxq.data.calling import around_outermost
from fxq.data.items import on_device
from fxq.io.journal import Journal
from fxq.nn.quantized.weighted import WeightedLayer
from fxq.ops.paging import release
from fxq.paths import PRIVATE
from fxq.ptq.blocks.pager import Pager
from fxq.ptq.blocks.widening import widened_products
from fxq.runtime.graph_module import installed_graph
from fxq.runtime.guards import force_a_call
from fxq.tracking.calls import Call
from fxq.tracking.watching import intercepted, patched

_Slot = tuple[dict[str, Any], str]  # a table of a module's, and a name in it


def _is_weight(module: nn.Module, name: str, tensor: Tensor) -> bool:
    if isinstance(module, WeightedLayer):
        return name.startswith("weight_")
    return isinstance(tensor, nn.Parameter) and tensor.dim() > 1


def _slots(modules: Iterable[nn.Module], are_weights: bool) -> Iterator[_Slot]:
    for module in modules:
        views = filter(None, [installed_graph(module)])
        for table in (parameters_of(module), buffers_of(module), vars(module), *map(vars, views)):
            for name, value in table.items():
                if type(value) in (Tensor, nn.Parameter):
                    yield from [(table, name)] * (_is_weight(module, name, value) == are_weights)


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists that have several, with layers inside them."""

    def is_block(child: nn.Module) -> bool:
        has_parts = any(name != PRIVATE for name, _ in child.named_children())
        return (
            has_parts
            and not isinstance(child, nn.ModuleList)
            and any(_slots(child.modules(), True))
        )

    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    if is_list and len(found := list(filter(is_block, module.children()))) > 1:
        return found
    return list(dict.fromkeys(block for child in module.children() for block in blocks_of(child)))


@contextlib.contextmanager
def around_blocks(blocks: Iterable[nn.Module], call: Callable[..., object]) -> Iterator[None]:
    """Sends each call of a block to `call(block, proceed)`."""
    known = set(blocks)

    def on_call(
        original: Function, module: nn.Module, /, *args: object, **kwargs: object
    ) -> object:
        if module not in known:
            return original(module, *args, **kwargs)
        return call(module, lambda: original(module, *args, **kwargs))

    with contextlib.ExitStack() as stack:
        for block in known:
            stack.enter_context(block.register_forward_pre_hook(force_a_call))
        stack.enter_context(intercepted(nn.Module, CALL, on_call))
        yield


@dataclass
class Workplace:
    device: torch.device | None = None  # if that is not where the model is
    pager: Pager = field(default_factory=Pager)
    is_frugal: bool = False  # rounded weights wait on disk, if they are many
    journal: Journal | None = None
    shows_progress: bool = False  # even if that goes to no terminal
    copies: dict[Tensor, Tensor] = field(default_factory=dict)  # the weights now on the device
    originals: dict[int, Tensor] = field(default_factory=dict)  # by the id of each copy
    _is_running: bool = False

    @property
    def is_streaming(self) -> bool:
        """Whether using a weight means fetching it."""
        return self.pager.is_on or self.device is not None

    def following(self, home: torch.device) -> contextlib.AbstractContextManager[None]:
        """Takes arguments to wherever the model is just then, which `forward=` cannot know."""

        def moved(module: nn.Module, call: Call, run: Function) -> object:
            device = self.device if self._is_running else home
            args, kwargs = tree_map_only(Tensor, lambda x: x.to(device), (call.args, call.kwargs))
            return run(*args, **kwargs)

        return around_outermost(lambda _: True, moved)

    def fetched(self, batch: Any) -> Any:
        return batch if self.device is None else on_device(batch, self.device)

    def _copy(self, tensor: Tensor) -> Tensor:
        with without_modes():
            copy = tensor.detach().to(self.device)
        release([tensor])
        return nn.Parameter(copy, False) if isinstance(tensor, nn.Parameter) else copy

    @contextlib.contextmanager
    def holding(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """Has the weights of these modules on the device."""
        slots = _slots(modules if self.device else (), True)
        away = [(t, name, t[name]) for t, name in slots if t[name].device != self.device]
        new = dict.fromkeys(tensor for *_, tensor in away if tensor not in self.copies)
        try:
            for tensor in new:
                self.copies[tensor] = copy = self._copy(tensor)
                self.originals[id(copy)] = tensor
            for table, name, tensor in away:
                table[name] = self.copies[tensor]
            yield
        finally:
            for table, name, tensor in away:
                table[name] = tensor
            for tensor in new:
                self.originals.pop(id(self.copies.pop(tensor, None)), None)

    @contextlib.contextmanager
    def _holding_the_rest(self, model: nn.Module) -> Iterator[None]:
        """All but the weights is small. A run may change it, as it does an observer's range."""
        away = [(table, name, table[name]) for table, name in _slots(model.modules(), False)]
        try:
            for table, name, tensor in away:
                table[name] = self._copy(tensor)
            yield
        finally:
            for table, name, tensor in away:
                now = table.get(name)
                if type(now) is Tensor and not (now := now.to(tensor.device)).equal(tensor):
                    tensor = now
                table[name] = tensor

    def _visit(self, block: nn.Module, proceed: Function) -> object:
        with self.holding(block.modules()):
            return proceed()

    @contextlib.contextmanager
    def running(self, model: nn.Module) -> Iterator[None]:
        """Lets a model run on the device, to which each block goes for as long as it is called."""
        if self.device is None:
            with widened_products(model):
                yield
            return
        blocks = blocks_of(model)
        with (
            self._holding_the_rest(model),
            self.holding(outside_of(blocks, model)),
            around_blocks(blocks, self._visit),
            patched(self, "_is_running", True),
        ):
            yield


def outside_of(blocks: Iterable[nn.Module], model: nn.Module) -> list[nn.Module]:
    inside = {module for block in blocks for module in block.modules()}
    return [module for module in model.modules() if module not in inside]
