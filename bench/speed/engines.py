"""A static linear layer on fxq's kernels and on FBGEMM's, which the default engine chooses from."""

from collections.abc import Iterator

from bench.speed.shapes import Layer, rivals_for
from bench.support.peers import ao_gemm
from bench.support.timing import in_turns

HEADER = ("Rows x inputs x outputs", "FBGEMM", "fxq")
_SHAPES = ((1, 1024, 1024), (49, 2048, 512), (128, 768, 3072), (3136, 64, 256), (960, 1024, 1024))


def rows() -> Iterator[tuple[str, ...]]:
    for count, depth, outputs in _SHAPES:
        ours = rivals_for(Layer((count, depth), (outputs, depth)))["fxq"]
        times = in_turns({"FBGEMM": ao_gemm(count, depth, outputs), "fxq": ours}, 15, 10)
        ratio = times.ratio("fxq", to="FBGEMM")
        yield f"{count}x{depth}x{outputs}", times.ms("FBGEMM"), f"{times.ms('fxq')} ({ratio:.2f}x)"
