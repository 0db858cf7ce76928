"""What a recording collects: reads of Python's objects, ops on tensors, and writes to make last."""

import enum
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

_MOST_ENTRIES = 200_000  # reads and nodes together
ABSENT = object()
CHECKS = ("eq", "ne", "lt", "le")  # the program's own ops that give no value


class Refusal(BaseException):
    """The code does something that cannot be replayed. It passes the code's own handlers."""


class Access(enum.IntEnum):
    """How a read finds its value. csrc/python/reads.h has the same list."""

    GIVEN = 0  # the module, the arguments or the keywords, by the number in `key`
    CONSTANT = enum.auto()  # `key` itself
    ITEM = enum.auto()  # of a dict
    INDEX = enum.auto()  # of a list or a tuple
    VARS = enum.auto()
    ATTRIBUTE = enum.auto()  # one that takes no Python code to find
    CLASS_ATTRIBUTE = enum.auto()  # as the class or one of its bases stores it
    TYPE = enum.auto()
    LENGTH = enum.auto()
    KEYS = enum.auto()  # of a dict as a tuple, or of a set as a frozenset
    CALL = enum.auto()  # of the parent, with the arguments in `key`
    ASSUMPTION = enum.auto()  # the verdict of the function in `key`, as `assumes` describes
    REFERENCES = enum.auto()  # Python's count of them


class Expect(enum.IntEnum):
    """What a read must find again. csrc/python/reads.h has the same list."""

    ANYTHING = 0
    ABSENCE = enum.auto()
    IDENTICAL = enum.auto()
    EQUAL = enum.auto()
    INSTANCE = enum.auto()  # of just this class
    OBJECT = enum.auto()  # likewise, or of any for None, and not one that another read has found
    SAME = enum.auto()  # as an earlier read has found
    INT = enum.auto()
    TENSOR = enum.auto()  # a plain one, of this dtype and rank
    OTHER_TENSOR = enum.auto()  # one that is not plain


@dataclass(eq=False, slots=True)
class Read:
    access: Access
    parent: "Read | None"
    key: Any  # which may be another read, whose value it then is
    value: Any
    is_static: bool  # it holds for a module until something is written to
    expect: Expect = Expect.ANYTHING
    expected: Any = None

    def expects(self, expect: Expect, expected: object = None) -> "Read":
        self.expect, self.expected = expect, expected
        return self


@dataclass(eq=False, slots=True)
class Node:
    """A value of the program, or a check. An argument is a node, a constant or a list node."""

    op: Any  # an overload, or the name of one of the program's own ops, or "input", or "result"
    args: tuple[Any, ...]
    dtype: torch.dtype | None = None  # set for a tensor
    rank: int = 0
    order: tuple[int, ...] = ()  # of the example's axes in memory, less those of size one
    may_be_input: bool = False  # or a view of one
    writes: bool = False  # to a tensor
    undo: "Node | None" = None

    def operands(self) -> list["Node"]:
        return [arg for arg in self.args if type(arg) is Node]

    def needs(self) -> list["Node"]:
        return [*self.operands(), *(self.undo.operands() if self.undo else ())]


def order_of(x: torch.Tensor) -> tuple[int, ...]:
    strides = {axis: -x.stride()[axis] for axis, size in enumerate(x.shape) if size > 1}
    return tuple(sorted(strides, key=strides.__getitem__))


@dataclass(eq=False)
class Trace:
    reads: dict[object, Read] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    writes: list[tuple[Any, ...]] = field(default_factory=list)  # a container, [a key,] a value
    refusal: str | None = None
    has_failed: bool = False  # an op has raised, for reasons that no read would show
    _shared: dict[object, Node] = field(default_factory=dict)

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise Refusal(reason)

    def read(
        self, access: Access, parent: Read | None, key: Any, value: object, is_stable: bool = True
    ) -> Read:
        """Notes a read once. One that is not stable can change with no write to its parent."""
        name = access, parent, id(key) if access is Access.CONSTANT else key
        if (found := self.reads.get(name)) is None:
            self._check_size()
            is_static = is_stable and (parent is None or parent.is_static)
            is_static = is_static and (type(key) is not Read or key.is_static)
            found = self.reads[name] = Read(access, parent, key, value, is_static)
            if value is ABSENT:
                found.expect = Expect.ABSENCE
        return found

    def constant(self, value: object) -> Read:
        return self.read(Access.CONSTANT, None, value, value)

    def pin(self, read: Read) -> Any:
        """Requires the very object that a read has found, and not just one like it."""
        if read.access is not Access.CONSTANT:
            again = Read(Access.CONSTANT, None, read.value, read.value, read.is_static)
            self.reads.setdefault(("pinned", read), again.expects(Expect.SAME, read))
        return read.value

    def add(self, node: Node) -> Node:
        self._check_size()
        self.nodes.append(node)
        return node

    def shared(self, op: str, *args: object) -> Node:
        """One of the program's own ops, which is added once for the same arguments."""
        name = op, *((type(arg), arg) for arg in args)
        return self._shared.get(name) or self._shared.setdefault(name, self.add(Node(op, args)))

    def prune(self, results: list[Node]) -> None:
        """Drops the sizes and lists that nothing uses. Any op may raise, so those all stay."""
        needed = set(results)
        for node in reversed(self.nodes):
            if node in needed or type(node.op) is not str or node.op in CHECKS:
                needed.update([node, *node.needs()])
        self.nodes = [node for node in self.nodes if node in needed]

    def _check_size(self) -> None:
        if len(self.reads) + len(self.nodes) > _MOST_ENTRIES:
            self.refuse("it is too long")
