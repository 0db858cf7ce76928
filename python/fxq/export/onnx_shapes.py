"""Chooses the dimensions of an export's inputs that can vary."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

import sympy
import torch
from torch import Tensor, nn

from fxq._torch import symbol_of, tree_leaves, tree_map
from fxq.tracking.calls import Call, signature_of

Place = tuple[int, int]  # which of the tensors, and its dimension


def _arguments(model: nn.Module, example: Call) -> tuple[Any, ...]:
    return tuple(example.on(signature_of(model).bind).arguments.values())


def free_places(model: nn.Module, example: Call) -> set[Place]:
    """All but the batch. A size of one is more likely to be broadcast than to vary."""
    tensors = [x for x in tree_leaves(_arguments(model, example)) if isinstance(x, Tensor)]
    return {(i, dim) for i, x in enumerate(tensors) for dim in range(1, x.dim()) if x.size(dim) > 1}


def dynamic_shapes_for(model: nn.Module, example: Call, free: Collection[Place]) -> tuple[Any, ...]:
    numbers = itertools.count()

    def shape(value: object) -> Any:
        if not isinstance(value, Tensor):
            return None
        number = next(numbers)
        others = {dim: torch.export.Dim.AUTO for i, dim in sorted(free) if i == number}
        return {0: "batch", **others} if value.dim() else None

    return tuple(tree_map(shape, value) for value in _arguments(model, example))


def _is_about_ones(guard: Any) -> bool:
    """torch notes wherever a size is not 0 or 1, though ONNX's ops take those too."""
    is_bound = isinstance(guard, sympy.core.relational.Relational) and not isinstance(
        guard, sympy.Eq
    )
    return (is_bound and any(side in (0, 1, 2) for side in guard.args)) or (
        isinstance(guard, sympy.And | sympy.Or) and all(map(_is_about_ones, guard.args))
    )


def _symbols(program: Any) -> Iterator[tuple[Place, Any]]:
    names = program.graph_signature.user_inputs
    given = (
        n.meta.get("val") for n in program.graph.find_nodes(op="placeholder") if n.name in names
    )
    for number, x in enumerate(value for value in given if isinstance(value, Tensor)):
        sizes: Any = enumerate(x.shape)
        yield from (((number, dim), n.node) for dim, n in sizes if isinstance(n, torch.SymInt))


def _conditions(known: Any) -> set[Any]:
    """All that the export took to hold of the sizes. ONNX has no way to check any of it."""
    asserted = (each for found in known.deferred_runtime_asserts.values() for each in found)
    return {each.expr for each in (*known.guards, *asserted)}


def branching_places(program: Any, free: Collection[Place]) -> set[Place]:
    """Those at whose other sizes the model's code fails, or takes a branch that the file lacks."""
    sizes, found = dict(_symbols(program)), set[Place]()
    if not sizes:
        return found
    conditions = _conditions(known := next(iter(sizes.values())).shape_env)
    ties = {c for c in conditions if isinstance(c, sympy.Eq) and all(a.is_Symbol for a in c.args)}
    tests = [c for c in conditions - ties if not _is_about_ones(c)]
    hints = dict(getattr(known, "backed_var_to_val", None) or known.var_to_val)
    for place in sizes.keys() & free:
        tied, hint = {symbol_of(sizes[place])}, sizes[place].hint
        for _ in ties:  # such as the lengths of the ids and of their mask
            tied.update(*(tie.args for tie in ties if tied & set(tie.args)))
        others = {*range(hint - 2, hint + 3), hint // 2, hint * 3 // 4, hint * 3 // 2, 2 * hint}
        own = [test for test in tests if tied & test.free_symbols]
        cases = (hints | dict.fromkeys(tied, other) for other in others if other > 1)
        if any(test.subs(case) == sympy.false for case in cases for test in own):
            found.add(place)
    return found
