"""Chooses the weights that serving runtimes expect to be quantized."""

from collections import Counter
from collections.abc import Callable

from torch import nn

from fxq.capture.weight_log import Uses, WeightLog
from fxq.data.calling import borrowed
from fxq.errors import ConfigError
from fxq.ops.weight_calls import Role

NARROWEST = 16  # runtimes build a narrower layer, such as an expert's gate, in float


def quantizable(
    model: nn.Module, blocks: list[nn.Module], run: Callable[[], object]
) -> dict[str, nn.Parameter]:
    """The linear layers and experts of each block that runs, less routers and tied weights."""
    uses: dict[int, Uses] = {}
    with borrowed(model), WeightLog(model, uses, str):
        run()
    owners = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    used = (
        b
        for b in blocks or [model]
        if any(id(p) in uses and uses[id(p)].roles for p in b.parameters())
    )
    head, found = getattr(model, "get_output_embeddings", lambda: None)(), set()
    for module in (module for block in used for module in block.modules() if module is not head):
        for weight in (p for p in module.parameters(recurse=False) if id(p) in uses):
            seen = uses[id(weight)]
            is_stack = weight.dim() == 3 and {role for role, _ in seen.roles} == {Role.LINEAR}
            is_linear = isinstance(module, nn.Linear) and min(weight.shape) >= NARROWEST
            if (is_stack or is_linear) and not (
                seen.is_router or seen.is_read or owners[weight] > 1
            ):
                found.add(weight)
    if not found:
        raise ConfigError(
            "compressed-tensors holds nn.Linear layers, and this model's blocks have none. fxq's "
            "own format takes it."
        )
    return {path: weight for path, weight in model.named_parameters() if weight in found}
