"""Writes a trace in the form that the native code runs."""

import itertools
from typing import Any

import torch

from fxq._torch import schema_of
from fxq.executor.objects import is_value
from fxq.executor.proxies import Proxy, subject_of
from fxq.executor.sizes import Number, Shape, operand_for
from fxq.executor.trace import CHECKS, Access, Expect, Node, Read, Trace
from fxq.ops import native

# How an object is built. csrc/python/replay.cpp has the same list.
_CONSTANT, _FOUND, _VALUE, _CALL = range(4)
Form = tuple[Any, ...]


def form_of(trace: Trace, value: Any, seen: set[int]) -> Form:
    """Describes a result or something to write, in terms of reads and nodes."""
    kind = type(value)
    if kind is Proxy and (subject := subject_of(value)) and (subject.read or subject.node):
        return (_FOUND, subject.read, subject.node) if subject.read else (_VALUE, subject.node)
    if kind is Number:
        operand = operand_for(value)
        return _VALUE if type(operand) is Node else _CONSTANT, operand
    if kind in (list, dict) and id(value) in seen:
        trace.refuse("it hands out one container twice")
    if kind in (list, dict, tuple, Shape) or kind.__module__ == "torch.return_types":
        seen.add(id(value))
        items = tuple(form_of(trace, v, seen) for v in (value.items() if kind is dict else value))
        return _CALL, torch.Size if kind is Shape else kind, items
    if kind is Proxy or not is_value(value):
        trace.refuse("it hands out an object that it has made")
    return _CONSTANT, value


def nodes_in(form: Form) -> list[Node]:
    if form[0] == _CALL:
        return [node for item in form[2] for node in nodes_in(item)]
    return [part for part in form[1:] if type(part) is Node]


def _scheduled(nodes: list[Node]) -> list[Node]:
    """Puts first the checks that need no op, so that a call that is unlike wastes no work."""
    early: dict[Node, None] = {}
    for node in nodes:
        is_cheap = type(node.op) is str and node.op != "is_nonzero"  # which depends on writes
        if is_cheap and all(each in early for each in node.operands()):
            early[node] = None
    return [*early, *(node for node in nodes if node not in early)]


class _Steps:
    def __init__(self, inputs: list[Node]) -> None:
        self.numbers: dict[Any, int] = {node: number for number, node in enumerate(inputs)}
        self.constants: list[object] = []
        self._next = itertools.count(len(inputs))

    def number(self, operand: Any) -> int:
        if type(operand) is not Node:
            self.constants.append(operand)
            return -len(self.constants)
        return self.numbers[operand.args if operand.op == "result" else operand]

    def step(self, node: Node) -> tuple[str, str, list[int], list[int]]:
        arguments = list(map(self.number, node.args))
        if type(node.op) is str:
            name, overload, count = node.op, "", int(node.op not in CHECKS)
        else:
            schema = schema_of(node.op)
            name, overload, count = schema.name, schema.overload_name, len(schema.returns)
        results = [next(self._next) for _ in range(count)]
        self.numbers |= {node if count == 1 else (node, i): n for i, n in enumerate(results)}
        return name, overload, arguments, results

    def program(self, nodes: list[Node], results: list[Node]) -> native.Program:
        calls = [node for node in nodes if node.op not in ("input", "result")]
        steps = list(map(self.step, calls))
        undoing = {i: self.step(node.undo) for i, node in enumerate(calls) if node.undo}
        kept = list(map(self.number, results))
        counts_writes = bool(undoing) or any(n.may_be_input and n.op != "input" for n in results)
        return native.Program(next(self._next), self.constants, steps, undoing, kept, counts_writes)


class Recording:
    """A trace, ready to run. With a refusal, it only tells the calls that are for Python."""

    def __init__(self, trace: Trace, result: Form | None, writes: list[Form]) -> None:
        reads = list(trace.reads.values())
        statics, dynamics = ([r for r in reads if r.is_static == side] for side in (True, False))
        numbers = {read: ~i for i, read in enumerate(statics)}
        numbers |= {read: i for i, read in enumerate(dynamics)}
        forms = [] if result is None else [result, *writes]
        results = [node for form in forms for node in nodes_in(form)]
        nodes = _scheduled(trace.nodes) if forms else []
        steps = _Steps(inputs := [node for node in nodes if node.op == "input"])
        program = steps.program(nodes, results) if forms else None

        def numbered(form: Form) -> Form:
            if form[0] == _CALL:
                return *form[:2], tuple(map(numbered, form[2]))
            number: Any = {_FOUND: numbers.get, _VALUE: steps.number}.get(form[0])
            return (form[0], number(form[1])) if number else form

        self.refusal = trace.refusal
        self.ops = [str(node.op) for node in nodes if type(node.op) is not str]
        self._held: Any = (
            *([_fields(read, numbers) for read in side] for side in (statics, dynamics)),
            [numbers[node.args[0]] for node in inputs],
            program,
            *(tuple(map(numbered, part)) for part in (forms[1:], forms[:1])),
        )
        self.native = native.Recording(*self._held)


def _fields(read: Read, numbers: dict[Read, int]) -> tuple[object, ...]:
    parent = read.key if read.access is Access.GIVEN else numbers.get(read.parent, 0)  # type: ignore[arg-type]
    key = (None, numbers[read.key]) if type(read.key) is Read else (read.key, None)
    if read.expect is Expect.TENSOR:
        expected = read.expected
    else:
        expected = (
            (None, numbers[read.expected]) if read.expect is Expect.SAME else (read.expected, 0)
        )
    return read.access, parent, *key, read.expect, *expected
