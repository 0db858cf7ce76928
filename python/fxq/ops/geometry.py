"""The windows of convs, from the arguments that torch's own take."""

from collections.abc import Sequence

from fxq.errors import InputError


def for_each_axis(value: int | Sequence[int], rank: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return [int(v) for v in values] * (rank // len(values))


def zero_padding(
    padding: str | int | Sequence[int], kernel_size: list[int], dilation: list[int]
) -> list[int]:
    """Returns the padding before and after each axis in turn, from a float conv's argument."""
    if padding == "same":
        totals = [(size - 1) * step for size, step in zip(kernel_size, dilation, strict=True)]
        return [side for total in totals for side in (total // 2, total - total // 2)]
    amounts = for_each_axis(0 if isinstance(padding, str) else padding, len(kernel_size))
    return [amount for amount in amounts for _ in range(2)]


def output_padding_for(
    given: list[int], output_size: list[int], stride: list[int], reach: list[int]
) -> list[int]:
    """What makes a transposed conv's output this size. `reach` is its size for one input pixel."""
    rank = len(stride)
    wanted, given = output_size[-rank:], given[-rank:]
    extra = [wanted[d] - (given[d] - 1) * stride[d] - reach[d] for d in range(rank)]
    for d, amount in enumerate(extra):
        if not 0 <= amount < stride[d]:
            raise InputError(f"A transposed conv cannot make {wanted} from {given}.")
    return extra
