"""One valid call of each native op."""

import torch

from helpers import qdata, qparams, quantize_groups


def valid_calls():
    image, g = qdata(2, 4, 6, 6), qparams(0.1, 3)
    per_channel = (torch.ones(4), torch.ones(4))
    state = (torch.tensor(-1.0), torch.tensor(2.0))
    counts, skipped = torch.ones(64, dtype=torch.int64), torch.tensor(0)
    kernel, matrix = torch.ones(4, 2, 3, 3, dtype=torch.int8), torch.ones(4, 6, dtype=torch.int8)
    window = ([2, 2], [2, 2], [1, 1])
    geometry = ([1, 1], [1, 1, 1, 1], [1, 1], 2, False)
    x, on, all_qparams = image.float(), torch.ones(1), g.repeat(4, 1)
    rule = (0, 255, False, 1e-30, "relu")
    ranges = (-torch.ones(4), torch.ones(4), torch.ones(4), skipped)
    layer = [matrix[:, :1], per_channel[0], None, None]
    return {
        "observe_fake_quantize": (x, *ranges, on, on, torch.ones(4), 1, 0.5, *rule),
        "fake_quantize": (x, all_qparams, None, 1, "relu6", True),
        "masked_gradient": (x, qdata(36), [0, 2, 3, 1]),
        "learned_gradient": (x, x, all_qparams, 1, "none"),
        "weight_qparams": (kernel.float(), *per_channel, on, on, 127, True, False, 1e-30),
        "round_weights": (
            [kernel.float(), matrix.float()],
            [on, on],
            [per_channel[0], None, torch.ones(2), *per_channel, torch.ones(6)],
            [127, 1, 0, 0, 0, 0, 127, 0, 8, 0, 0, 0],
        ),
        "round_per_token": (x, torch.ones(6), on, 255),
        "round_in_turn": (*[x[0]] * 5, x[1]),
        "quantize": (torch.randn(9), g),
        "quantize_normalized": ([x[:, :1], x[:, 1:]], *per_channel, g, "relu"),
        "dequantize": (image, g),
        "add": (image, g, image, g, g, "relu"),
        "mul": (image, g, image[:, :, :1, :1], g, g, "none"),
        "lookup": (image, qdata(256)),
        "upsample_linear": (image, [9, 4], [0.5, 2.0], [-0.25, 0.5]),
        "conv_transpose": (
            image,
            g,
            kernel,
            *per_channel,
            None,
            None,
            g,
            "none",
            "",
            [2, 3],
            *geometry[1:],
        ),
        "dynamic_linear": (image.float(), matrix, *per_channel, "relu", "", 255),
        "weight_only_8": (x, matrix, *per_channel, "relu"),
        "weight_only_4": (x, *quantize_groups(torch.randn(4, 6), 8), [4, 6], 8, None, "none"),
        "recurrent": (torch.randn(3, 4), [2, 1], *torch.ones(2, 2, 1), True, layer, 255, 0, ""),
        "fitted_qparams": (x,),
        "bounded_qparams": (x, g, torch.tensor([-1.0, 300, 0.1])),
        "gate": (
            image,
            g.view(4, 1, 1, 1).repeat(1, 4, 1, 1),
            x[:, :, :1, :1],
            g,
            "sigmoid",
            "relu",
        ),
        "max_pool": (image, *window, [1, 1], True),
        "adaptive_max_pool": (image, [2, 2]),
        "avg_pool": (image, g, g, *window, True, False, None),
        "adaptive_avg_pool": (image, g, g, [2, 2]),
        "conv": (image, g, kernel, *per_channel, image, g, g, "relu", "", *geometry),
        "linear": (image, g, matrix, *per_channel, torch.randn(4), None, None, "none", ""),
        "observe_min_max": (image.float(), *per_channel, skipped, 1, 0.5, torch.ones(4), on),
        "observe_histogram": (image.float(), *state, counts, skipped),
        "search_range": (*state, counts, "entropy", 15, False, 99.0),
    }
