"""Chooses the dimensions of an export's inputs that can vary."""

import functools
import itertools
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import Any

import sympy
import torch
from torch import Tensor, nn

from fxq._torch import symbol_of, tree_map
from fxq.export.onnx_branches import is_the_models
from fxq.tracking.calls import Call, signature_of

Place = tuple[int, int]  # which of the tensors, and its dimension
Group = tuple[Place, ...]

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


def _with_tensors(example: Call, change: Callable[[int, Tensor], Any], keep: bool) -> Call:
    """Tensors are numbered as the call gives them, which is the order of the file's inputs."""
    numbers = itertools.count()

    def changed(value: object) -> Any:
        if isinstance(value, Tensor):
            return change(next(numbers), value)
        return value if keep else None

    return Call(*tree_map(changed, (example.args, example.kwargs)))


def free_places(example: Call) -> set[Place]:
    """Apart from the batch, a size of one is more likely to be broadcast than to vary."""
    tensors = [x for x in example.leaves() if isinstance(x, Tensor)]
    sizes = ((i, dim, size) for i, x in enumerate(tensors) for dim, size in enumerate(x.shape))
    return {(i, dim) for i, dim, size in sizes if size > 1 or dim == 0}


def dynamic_shapes_for(model: nn.Module, example: Call, free: Collection[Place]) -> tuple[Any, ...]:
    def shape(number: int, _: Tensor) -> Any:
        dims = (dim for i, dim in sorted(free) if i == number)
        return {dim: torch.export.Dim.AUTO if dim else "batch" for dim in dims} or None

    shapes = _with_tensors(example, shape, keep=False)
    return tuple(shapes.on(signature_of(model).bind).arguments.values())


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


def _sizes_that_matter(hint: int, branch: Any) -> list[set[int]]:
    """Any, and two kinds of round ones, since the code beyond a branch may take no others."""
    named = {abs(int(n)) + step for n in branch.atoms(sympy.Integer) for step in (-1, 0, 1)}
    powers, multiples = ({unit * 2**power for power in range(1, 17)} for unit in (1, hint))
    return [{1} | _sizes_near(hint) | named | powers | multiples, powers, multiples]


def _nearest(hint: int, sizes: Collection[int]) -> list[int]:
    return sorted(n for n in sizes if n < hint)[-1:] + sorted(n for n in sizes if n > hint)[:1]


def _error_at(model: nn.Module, example: Call, sizes: dict[Place, int]) -> Exception | None:
    """Many models raise past a length, or at an odd one. Nothing is computed."""

    def resized(number: int, x: Tensor) -> Tensor:
        return x.new_empty([sizes.get((number, dim), size) for dim, size in enumerate(x.shape)])

    try:
        call = _with_tensors(example.fresh(), resized, keep=True)
        torch.export.export(model, call.args, call.kwargs, strict=False)
    except Exception as error:
        return error
    return None


def _is_the_models_own(error: Exception | None) -> bool:
    """One from within torch may only mean that the other branch cannot be exported."""
    return error is not None and is_the_models([*traceback.walk_tb(error.__traceback__)][-1][0])


class _Sizes:
    """The sizes that vary in an exported program, and what it took to hold of them."""

    def __init__(self, nodes: dict[Place, Any]) -> None:
        self.nodes, self.known = nodes, next(iter(nodes.values())).shape_env
        self.symbols = {place: {symbol_of(n), n.expr} for place, n in nodes.items()}
        self.conditions = _conditions(self.known)
        equalities = (c for c in self.conditions if isinstance(c, sympy.Eq))
        self.ties = {c for c in equalities if all(side.is_Symbol for side in c.args)}
        self.groups = {self._goes_with(place) for place in nodes}

    def _goes_with(self, place: Place) -> Group:
        """Such as the lengths of the ids and of their mask, which can only vary together."""
        own, hint = self.symbols[place], self.nodes[place].hint
        alike = (p for p, n in self.nodes.items() if (p[1], n.hint) == (place[1], hint))
        named = {s for c in self.conditions if c.free_symbols & own for s in c.free_symbols}
        tied = own.union(*(self.symbols[p] for p in alike if self.symbols[p] & named))
        for _ in self.ties:
            tied.update(*(tie.args for tie in self.ties if tied & set(tie.args)))
        return tuple(p for p in self.nodes if tied & self.symbols[p])

    def hint(self, group: Group) -> int:
        return self.nodes[group[0]].hint

    def failing(self, group: Group, checks: Collection[Any], others: set[int]) -> set[int]:
        """The `others` at which one of the checks is false, were the group to have that size."""
        hints = dict(getattr(self.known, "backed_var_to_val", None) or self.known.var_to_val)
        moved = {symbol_of(self.nodes[place]) for place in group}
        own = [check for check in checks if moved & check.free_symbols]
        cases = {n: hints | dict.fromkeys(moved, n) for n in others if n > 0}
        return {n for n, case in cases.items() if any(c.subs(case) == sympy.false for c in own)}

    def moves_for(self, branch: Any) -> list[Group]:
        """Each group that it names, and all at once, as for the shorter side of an image."""
        named = [p for p in self.nodes if self.symbols[p] & branch.free_symbols]
        moves = {group for group in self.groups if set(group) & set(named)}
        moves.add(tuple(sorted({place for group in moves for place in group})))
        if isinstance(branch, sympy.Eq):  # the model's own test is what tied them
            moves.update((place,) for place in named)
        return sorted(filter(None, moves), key=lambda move: (len(move), move))


def branching_places(
    model: nn.Module, example: Call, program: Any, branches: Collection[Any]
) -> set[Place]:
    """Those at whose other sizes the model would do something that the file does not."""
    if not (nodes := dict(_symbols(program))):
        return set()
    sizes = _Sizes(nodes)
    found = {p for p, n in nodes.items() if p[1] and sizes.known.bound_sympy(n.expr).is_singleton()}

    @functools.cache
    def error_at(group: Group, size: int) -> Exception | None:
        return _error_at(model, example, dict.fromkeys(group, size))

    def leads_elsewhere(branch: Any, move: Group) -> bool:
        kinds = _sizes_that_matter(hint := sizes.hint(move), branch)
        beyond = sizes.failing(move, [branch], kinds[0])
        # A size that another of the model's checks refuses says nothing about this one.
        alone = beyond - sizes.failing(move, set(branches) - {branch}, beyond)
        trials = (n for some in (alone, *kinds) for n in _nearest(hint, some & beyond))
        return not all(_is_the_models_own(error_at(move, n)) for n in trials)

    for branch in sorted(branches, key=str):
        for move in sizes.moves_for(branch):
            # What is fixed changes the conditions, and the next export will show those.
            if not found.intersection(move) and leads_elsewhere(branch, move):
                found.update(move)
    tests = [c for c in sizes.conditions - sizes.ties if not _is_about_ones(c)]
    for group in sorted(sizes.groups):
        if group[0][1] and not found.issuperset(group):
            trials = sizes.failing(group, tests, _sizes_near(sizes.hint(group)) - {1})
            if not all(error_at(group, n) for n in sorted(trials)):
                found.update(group)
    return found
