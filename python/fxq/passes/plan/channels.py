"""Finds the values that get a scale and a zero point for each channel.

Those are the inputs of depthwise convs, if they are quantized from float or written by a conv. That
conv also takes over a SiLU, hardswish or GELU in between, since no one table suits all channels.

So is a conv's output that squeeze-and-excitation gates. Its channels are uneven until the gate has
evened them out, and for that the gate must stay a float, since some of it is near zero.
"""

from torch import fx

from fxq.ir.metadata import meta_of, qconfig_of
from fxq.ir.ops import Op, is_exact_gelu
from fxq.observers.channels import may_go_per_channel
from fxq.ops.definitions import is_curve
from fxq.ops.vocabulary import Kind
from fxq.passes.graph.aliasing import data_readers
from fxq.passes.plan.patterns import BackendMatches, Match
from fxq.runtime.graph_module import GraphModule


def _is_global_average(op: Op, rank: int) -> bool:
    if op.type.kind is not Kind.AVG_POOL:
        return False
    if "dim" not in op.options:
        return op.options.get("output_size") == [1] * rank
    dims = op.options["dim"] if isinstance(op.options["dim"], list | tuple) else [op.options["dim"]]
    return sorted(dim % (rank + 2) for dim in dims) == list(range(2, rank + 2))


class Channels:
    """The per-channel values of a graph. Making it joins such activations to their convs."""

    def __init__(self, owner: GraphModule, found: BackendMatches) -> None:
        self.owner, self.found = owner, found
        self.written: dict[fx.Node, tuple[int, ...]] = {}  # by convs, with their qparams' shapes
        self._changes: dict[fx.Node, tuple[Match, Match | None, Match | None]] = {}
        self._heads = {match.nodes[0]: match for match in found.matches}
        for match in list(found.matches):
            if self._can_write(match):
                self._follow(match)

    def _is_open(self, match: Match) -> bool:
        op, factory = match.ops[0], qconfig_of(match.nodes[0]).activation
        is_conv = op.type.kind is Kind.CONV and not op.type.transposed
        return is_conv and match.dtypes.per_channel_input and may_go_per_channel(factory)

    def read_by(self, match: Match) -> tuple[int, ...]:
        """The shape of the qparams that a match can read its input with. Empty if per-tensor."""
        op = match.ops[0]
        if op.type.kind is Kind.PAD and op.options["mode"] == "constant":
            shape, amounts = self._read_by_all(match.nodes[-1]), op.options["padding"]
            keeps_channels = isinstance(amounts, list | tuple) and len(amounts) < 2 * len(shape)
            return shape if keeps_channels else ()
        if op.options.get("groups", 1) == 1 or op.live_state or not self._is_open(match):
            return ()
        is_depthwise = op.weight_shape(self.owner)[1] == 1
        return (op.options["groups"], *[1] * op.type.rank) if is_depthwise else ()

    def entering(self, value: fx.Node, match: Match) -> tuple[int, ...]:
        """The same for a float. One that a batch norm writes is fused with it, and per-tensor."""
        op = self.found.ops.get(value)
        if op and op.type.kind is Kind.ACTIVATION:
            op = self.found.ops.get(op.inputs[0])
        is_folded = any(value in other.nodes and other.is_layer for other in self.found.matches)
        return () if op and op.type.kind is Kind.NORM and not is_folded else self.read_by(match)

    def _read_by_all(self, value: fx.Node) -> tuple[int, ...]:
        matches = [self._heads.get(reader) for reader in data_readers(value, self.found.ops)]
        shapes = {self.read_by(match) if match else () for match in matches}
        is_fixed = not self.found.aliasing.is_volatile(value)
        return shapes.pop() if len(shapes) == 1 and is_fixed else ()

    def _can_write(self, match: Match) -> bool:
        is_int8 = not (match.dtypes.output_dtype and match.dtypes.output_dtype.is_floating_point)
        return is_int8 and match.position_of(Kind.ADD) is None and self._is_open(match)

    def _curve_after(self, match: Match) -> Match | None:
        users = list(match.nodes[-1].users)
        after = self._heads.get(users[0]) if len(users) == 1 else None
        if not after or len(after.nodes) > 1 or match.position_of(Kind.ACTIVATION):
            return None
        if meta_of(users[0]).qconfig != meta_of(match.nodes[0]).qconfig:
            return None
        name = after.ops[0].type.name
        is_known = is_curve(name) and (name != "gelu" or is_exact_gelu(self.owner, users[0]))
        return after if is_known and self.found.continues(match.nodes, users[0]) else None

    def _comes_from(self, gate: fx.Node, value: fx.Node) -> bool:
        """Whether `gate` comes from `value` alone, and so is in range whenever that is."""
        while gate is not value and (op := self.found.ops.get(gate)) and len(set(op.inputs)) == 1:
            gate = op.inputs[0]
        return gate is value

    def _gating(self, value: fx.Node, rank: int) -> tuple[Match, fx.Node] | None:
        """The product and its gate, if all the other readers are global averages."""
        ops, tensor = self.found.ops, meta_of(value).tensor
        readers = data_readers(value, ops)
        others = [r for r in readers if not (r in ops and _is_global_average(ops[r], rank))]
        product = self._heads.get(others[0]) if len(others) == 1 else None
        if not (product and tensor and product.ops[0].type.kind is Kind.MUL) or product.is_table:
            return None
        gate = next((other for other in product.ops[0].inputs if other is not value), value)
        gates, is_fixed = meta_of(gate).tensor, not self.found.aliasing.is_volatile(value)
        fits = gates and (*gates.shape,) == (*tensor.shape[:2], *[1] * rank)
        return (product, gate) if fits and is_fixed and self._comes_from(gate, value) else None

    def _follow(self, match: Match) -> None:
        curve, rank = self._curve_after(match), match.ops[0].type.rank
        value = (curve or match).nodes[-1]
        shape = self._read_by_all(value)
        product: Match | None = None
        if gating := self._gating(value, rank):
            product = gating[0]
            product.gate = gating[1]
            shape = (match.ops[0].weight_shape(self.owner)[0], *[1] * rank)
        if len(shape) == rank + 1:
            self.written[value], self._changes[value] = shape, (match, curve, product)
            if curve:
                self.found.join(match, curve)

    def keep_only(self, int8: set[fx.Node]) -> bool:
        """Undoes all that was done for values that turn out to be float. False if none do."""
        floats = self.written.keys() - int8
        for value in floats:
            match, curve, product = self._changes.pop(value)
            del self.written[value]
            if curve:
                self.found.split(match, curve)
            if product:
                product.gate = None
        return bool(floats)
