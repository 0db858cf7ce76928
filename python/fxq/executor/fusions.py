"""The table of what one native op does in place of several of torch's.

A fused op gives the shape, the dtype and the order in memory that those did, since the code after
it may take views. One that later meets another order declines, and the call is recorded anew.
"""

import math
from typing import Any

import torch

from fxq.executor.patterns import END, Both, Either, Fusion, Operand, Rewriter, aten
from fxq.executor.proxies import real, subject_of
from fxq.executor.siblings import merge_siblings
from fxq.executor.trace import Access, Expect, Node, Trace

_ours, _fxq = torch.ops.fxq_private, torch.ops.fxq
_NORM, _POINTWISE = _ours.normalize.default, _ours.pointwise.default
_MUL, _ADD, _CAST = aten.mul.Tensor, aten.add.Tensor, aten.to.dtype
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
X, Y, W, B, EPS, KIND, DTYPE = map(Operand, ("x", "y", "w", "b", "eps", "kind", "dtype"))
AXIS, ANY, OTHER, COS, SIN = map(Operand, ("axis", "any", "other", "cos", "sin"))
SPLIT, GRID, BOUNDS = map(Operand, ("split", "grid", "bounds"))


def _are_floats(*nodes: Any) -> bool:
    """They have an axis, and one dtype that the kernels take."""
    return all(n.rank > 0 and n.dtype == nodes[0].dtype and n.dtype in _FLOATS for n in nodes)


def _is_last(axis: Any, of: Node) -> bool:
    return axis in (-1, of.rank - 1, [-1], [of.rank - 1])


def _are_in_order(*nodes: Node) -> bool:
    return all(list(node.order) == sorted(node.order) for node in nodes)


def _keeps_rows(m: Any) -> bool:
    """Whether the result has the order of `x`, in which the last axis is the innermost."""
    return m.root.order == m.x.order and m.x.rank - 1 not in m.x.order[:-1]


def _is_row(node: Any) -> bool:
    return node is None or (node.rank == 1 and node.dtype in _FLOATS)


# ---- Norms


def _norm(m: Any, weight: Any, bias: Any, is_centred: bool) -> Any:
    is_fit = _are_floats(m.x) and _are_floats(m.root) and _is_row(weight) and _is_row(bias)
    is_fit = is_fit and (_are_in_order(m.root) if is_centred else _keeps_rows(m))
    return (
        is_fit
        and type(m.eps) is float
        and (_NORM, m.x, weight, bias, m.eps, is_centred, m.root.dtype)
    )


_SQUARE = Either(
    [(aten.pow.Tensor_Scalar, X, Either([2, 2.0])), (aten.square.default, X), (_MUL, X, X)]
)
_VARIANCE = (aten.add.Scalar, (aten.mean.dim, _SQUARE, AXIS, True, None), EPS, 1)
_GAIN = Either([(aten.rsqrt.default, _VARIANCE), (aten.pow.Tensor_Scalar, _VARIANCE, -0.5)])
_WHOLE_NORM = (_NORM, X, W, B, EPS, KIND)
_NORMS = [
    Fusion((_MUL, X, _GAIN), lambda m: _is_last(m.axis, m.x) and _norm(m, None, None, False)),
    Fusion((aten.rms_norm.default, X, ANY, W, EPS), lambda m: m.w and _norm(m, m.w, None, False)),
    Fusion(
        (aten.layer_norm.default, X, ANY, W, B, EPS), lambda m: m.w and _norm(m, m.w, m.b, True)
    ),
    Fusion((_MUL, (_NORM, X, None, None, EPS, False), W), lambda m: _norm(m, m.w, None, False)),
    # Narrow models compute a norm in float32, as the kernel does anyway.
    Fusion((_CAST, _WHOLE_NORM, DTYPE, False, False, None), lambda m: _norm(m, m.w, m.b, m.kind)),
    Fusion(
        (_NORM, (_CAST, X, torch.float32, False, False, None), W, B, EPS, KIND),
        lambda m: _norm(m, m.w, m.b, m.kind),
    ),
]

# ---- Activations. Images keep torch's own, since their rows need not lie side by side.


def _pointwise(m: Any, function: str, factor: Any = None, addend: Any = None) -> Any:
    operands = [m.x, *filter(None, (factor, addend))]
    is_fit = all(_are_floats(n) and n.rank == m.root.rank <= 3 for n in (m.root, *operands))
    is_fit = is_fit and _are_in_order(m.root, *operands)
    return is_fit and (_POINTWISE, m.x, function, factor, addend, m.root.dtype)


def _times(x: Any, factor: float) -> tuple[Any, ...]:
    return aten.mul.Scalar, x, factor


def _one_plus(x: Any) -> tuple[Any, ...]:
    return aten.add.Scalar, x, 1.0, 1


_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_CUBE = (aten.pow.Tensor_Scalar, X, 3.0)
_TANH_OF = Either(
    [
        _times((_ADD, X, _times(_CUBE, _CUBIC), 1), _SLOPE),
        (_MUL, _times(X, _SLOPE), _one_plus((_MUL, _times(X, _CUBIC), X))),
    ]
)
_ACTIVATIONS = [
    Fusion((aten.silu.default, X), lambda m: _pointwise(m, "silu")),
    Fusion((aten.gelu.default, X, "none"), lambda m: _pointwise(m, "gelu")),
    Fusion((aten.gelu.default, X, "tanh"), lambda m: _pointwise(m, "tanh_gelu")),
    Fusion(
        (_MUL, _times(X, 0.5), _one_plus((aten.tanh.default, _TANH_OF))),
        lambda m: _pointwise(m, "tanh_gelu"),
    ),
    Fusion(
        (_MUL, (_POINTWISE, X, KIND, None, None), Y),
        lambda m: m.kind != "none" and _pointwise(m, m.kind, m.y),
    ),
]

# ---- Attention

_SECOND_HALF = (aten.slice.Tensor, X, AXIS, SPLIT, None, 1)
_FIRST_HALF = (aten.slice.Tensor, X, AXIS, None, SPLIT, 1)
_TURNED = (aten.cat.default, ("tensors", (aten.neg.default, _SECOND_HALF), _FIRST_HALF, END), OTHER)


def _rotary(m: Any) -> Any:
    is_fit = _are_floats(m.x, m.cos, m.sin) and _is_last(m.axis, m.x) and _is_last(m.other, m.x)
    is_fit = is_fit and _keeps_rows(m)
    return is_fit and m.x.rank == m.root.rank and (_ours.rotary.default, m.x, m.cos, m.sin, m.split)


def _attention(m: Any) -> Any:
    query, key, value, mask, _, is_causal, scale, has_groups = m.root.args
    is_fit = _are_floats(query, key, value) and query.rank == key.rank == value.rank == 4
    if mask and (is_causal or mask.dtype not in (torch.bool, query.dtype) or mask.rank == 0):
        return None
    keeps_order = m.root.order == query.order and 3 not in query.order[:-1]
    options = is_causal, scale, has_groups, keeps_order
    is_fit = is_fit and (keeps_order or _are_in_order(m.root))
    return is_fit and (_ours.attention.default, query, key, value, mask, *options)


def _append(m: Any) -> Any:
    """For a cache: the first tensor comes from a place that is then given another."""
    is_fit = _are_floats(m.x, m.y) and m.x.rank == m.y.rank == 4 and m.axis in (2, -2)
    if not (is_fit and m.x.op == "input" and (read := m.x.args[0]).access is Access.ITEM):
        return None
    places = [
        (subject_of(write[0]).read, real(write[1])) for write in m.trace.writes if len(write) == 3
    ]
    if read.is_static or (read.parent, read.key) not in places or m.uses[m.x] > 1:
        return None
    if any(node.writes for node in m.trace.nodes):  # it may be to the result, and so to both
        return None
    count = m.trace.read(Access.REFERENCES, read, None, 0).expects(Expect.INT)
    return _ours.append.default, m.x, m.y, m.trace.shared("input", count)


_ATTENTION = [
    Fusion((_ADD, (_MUL, X, COS), (_MUL, _TURNED, SIN), 1), _rotary),
    Fusion((aten.scaled_dot_product_attention.default,), _attention),
    Fusion((aten.cat.default, ("tensors", X, Y, END), AXIS), _append),
]

# ---- Around linear layers. These give the very bits of what they replace.

_PRODUCTS = (_fxq.linear, _fxq.dynamic_linear, _fxq.weight_only_8, _fxq.weight_only_4)


def _is_product(node: Node) -> bool:
    node = (
        node.args[0] if node.op is _POINTWISE and node.args[1:4] == ("none", None, None) else node
    )
    return getattr(node.op, "overloadpacket", None) in _PRODUCTS


def _dynamic_add(m: Any) -> Any:
    x, weight, scale, bias, activation, *rest = m.x.args
    is_fit = activation == "none" and m.y.dtype == torch.float32 and m.y.rank == m.x.rank
    is_fit = is_fit and _are_in_order(m.root, m.y)
    return is_fit and (_ours.dynamic_add.default, x, weight, scale, bias, *rest, m.y)


def _entry(m: Any) -> Any:
    smoothing, bounds = vars(m).get("w"), vars(m).get("bounds")
    is_fit = m.x.dtype in _FLOATS and 2 <= m.x.rank <= 3 and m.grid.rank == 1
    is_smooth = smoothing is None or (smoothing.rank, smoothing.dtype) == (1, torch.float32)
    return (
        is_fit and is_smooth and (_ours.smooth_and_quantize.default, m.x, smoothing, m.grid, bounds)
    )


_ENTRIES = [
    Fusion((_fxq.quantize.default, value, grid), _entry)
    for value in ((_MUL, X, W), X)
    for grid in ((_fxq.bounded_qparams.default, value, GRID, BOUNDS), *[GRID] * (value is not X))
]

_EXITS = [
    Fusion(
        (_CAST, X, DTYPE, False, False, None), lambda m: _is_product(m.x) and _pointwise(m, "none")
    ),
    Fusion((_ADD, Both((X, (_fxq.dynamic_linear.default,))), Y, 1), _dynamic_add),
    Fusion((_ADD, X, Y, 1), lambda m: _is_product(m.x) and _pointwise(m, "none", addend=m.y)),
]

_SWAPPED = (aten.transpose.int, (aten.reshape.default, X, SPLIT), 1, 2)
_SHUFFLE = Fusion(
    (aten.reshape.default, Either([(aten.contiguous.default, _SWAPPED), _SWAPPED]), ANY),
    # Bytes that are reshaped are an int8 region's own, so their layout is free.
    lambda m: (
        m.x.dtype == torch.uint8
        and m.x.op != "input"
        and m.x.rank == m.root.rank == 4
        and (_ours.shuffle.default, m.x, m.split, m.any)
    ),
)

FUSIONS = [_SHUFFLE, *_NORMS, *_ACTIVATIONS, *_ATTENTION, *_ENTRIES, *_EXITS]


def fuse(trace: Trace, results: list[Node]) -> None:
    Rewriter(trace, results).apply(FUSIONS)
    merge_siblings(Rewriter(trace, results))
