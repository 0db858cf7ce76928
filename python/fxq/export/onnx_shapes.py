"""Chooses the dimensions of an export's inputs that can vary."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

import sympy
import torch
from torch import Tensor, nn

from fxq._torch import symbol_of, tree_leaves, tree_map, tree_map_only
from fxq.tracking.calls import Call, signature_of

Place = tuple[int, int]  # which of the tensors, and its dimension

_MOST_TERMS = 150


class SizeTooComplexError(BaseException):
    """Not an `Exception`, after which torch's exporter would try again in another way."""


def limit_formulas(model: nn.Module) -> None:
    """Has an export stop once a size's formula is long, since torch's time grows with it.

    Padding that is computed from the size, as TensorFlow's "same" is, triples it at each stride.
    """

    def check(_: nn.Module, args: tuple[Any, ...]) -> None:
        for size in (n for x in args if isinstance(x, Tensor) for n in x.shape):
            formula = size.node.expr if isinstance(size, torch.SymInt) else None
            if len(list(sympy.preorder_traversal(formula))) > _MOST_TERMS:
                raise SizeTooComplexError

    for module in model.modules():
        module.register_forward_pre_hook(check)


def _arguments(model: nn.Module, example: Call) -> tuple[Any, ...]:
    return tuple(example.on(signature_of(model).bind).arguments.values())


def free_places(model: nn.Module, example: Call) -> set[Place]:
    """Apart from the batch, a size of one is more likely to be broadcast than to vary."""
    tensors = [x for x in tree_leaves(_arguments(model, example)) if isinstance(x, Tensor)]
    sizes = ((i, dim, size) for i, x in enumerate(tensors) for dim, size in enumerate(x.shape))
    return {(i, dim) for i, dim, size in sizes if size > 1 or dim == 0}


def dynamic_shapes_for(model: nn.Module, example: Call, free: Collection[Place]) -> tuple[Any, ...]:
    numbers = itertools.count()

    def shape(value: object) -> Any:
        if not isinstance(value, Tensor):
            return None
        number = next(numbers)
        dims = (dim for i, dim in sorted(free) if i == number)
        return {dim: torch.export.Dim.AUTO if dim else "batch" for dim in dims} or None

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


def _sizes_near(hint: int) -> set[int]:
    return {*range(hint - 2, hint + 3), hint // 2, hint * 3 // 4, hint * 3 // 2, 2 * hint}


def _sizes_that_matter(hint: int, branches: list[Any]) -> set[int]:
    named = {abs(int(n)) for branch in branches for n in branch.atoms(sympy.Integer)}
    around = {n + step for n in named for step in (-1, 0, 1)}
    return _sizes_near(hint) | around | {2**power for power in range(1, 17)}


def _is_refused(model: nn.Module, example: Call, sizes: dict[Place, int]) -> bool:
    """Whether the model raises at these sizes, as many do past a length or at an odd one.

    Nothing is computed.
    """
    numbers = itertools.count()

    def resized(x: Tensor) -> Tensor:
        number = next(numbers)
        return x.new_empty([sizes.get((number, dim), size) for dim, size in enumerate(x.shape)])

    bound = example.fresh().on(signature_of(model).bind)
    bound.arguments.update(
        zip(
            bound.arguments,
            tree_map_only(Tensor, resized, (*bound.arguments.values(),)),
            strict=True,
        )
    )
    try:
        torch.export.export(model, bound.args, bound.kwargs, strict=False)
    except Exception:
        return True
    return False


def branching_places(
    model: nn.Module, example: Call, program: Any, branches: Collection[Any]
) -> set[Place]:
    """Those at whose other sizes the model would do something that the file does not."""
    sizes, found = dict(_symbols(program)), set[Place]()
    if not sizes:
        return found
    conditions = _conditions(known := next(iter(sizes.values())).shape_env)
    ties = {c for c in conditions if isinstance(c, sympy.Eq) and all(a.is_Symbol for a in c.args)}
    tests = [c for c in conditions - ties if not _is_about_ones(c)]
    hints = dict(getattr(known, "backed_var_to_val", None) or known.var_to_val)

    def failing(checks: Collection[Any], tied: set[Any], others: set[int]) -> list[int]:
        own = [check for check in checks if tied & check.free_symbols]
        cases = {n: hints | dict.fromkeys(tied, n) for n in sorted(others) if n > 1}
        return [n for n, case in cases.items() if any(c.subs(case) == sympy.false for c in own)]

    def goes_with(place: Place) -> list[Place]:
        """Such as the lengths of the ids and of their mask, which can only vary together."""
        own, symbols = sizes[place], {p: {symbol_of(n), n.expr} for p, n in sizes.items()}
        alike = (p for p, n in sizes.items() if (p[1], n.hint) == (place[1], own.hint))
        named = {s for c in conditions if c.free_symbols & symbols[place] for s in c.free_symbols}
        tied = symbols[place].union(*(symbols[p] for p in alike if symbols[p] & named))
        for _ in ties:
            tied.update(*(tie.args for tie in ties if tied & set(tie.args)))
        return [p for p in sizes if tied & symbols[p]]

    for place, size in sizes.items():
        if place[1] and known.bound_sympy(size.expr).is_singleton():
            found.add(place)
        elif place == (together := goes_with(place))[0]:
            tied = {symbol for p in together for symbol in (symbol_of(sizes[p]), sizes[p].expr)}
            # Beside a branch, the nearest size on each side will do.
            others = failing(branches, tied, _sizes_that_matter(size.hint, list(branches)))
            trials = [n for n in others if n < size.hint][-1:]
            trials += [n for n in others if n > size.hint][:1]
            trials += failing(tests, tied, _sizes_near(size.hint)) if place[1] else []
            if not all(_is_refused(model, example, dict.fromkeys(together, n)) for n in trials):
                found.update(together)
    return found
