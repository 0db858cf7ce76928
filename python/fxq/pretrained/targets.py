"""The formats that `quantize_pretrained` writes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fxq.api.quantize import Options
from fxq.api.saving import config_of, write_for_transformers
from fxq.backends.native import backend_without_pair_limit
from fxq.data.calling import run_batch
from fxq.errors import ConfigError, required, warn
from fxq.io.shards import write_json
from fxq.ptq.blocks.workplace import blocks_of
from fxq.ptq.job import Job

_GROUPS_IN_VLLM = (32, 64, 128)


class OwnFormat:
    """Holds whatever `quantize` gives."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def attempts(self) -> Iterator[Options]:
        """The options to try in turn, for as long as the result is not close to float's."""
        yield self.options

    def restrict(self, job: Job, options: Options) -> Options:
        """Keeps a job to what the format can express."""
        return options

    def write(self, model: Any, folder: Path, shard_size: int) -> None:
        write_for_transformers(model, folder, shard_size)


class CompressedTensors(OwnFormat):
    def __init__(self, options: Options) -> None:
        required("compressed_tensors")
        if options.mode == "static" or options.qconfig_mapping is not None:
            raise ConfigError(
                'compressed-tensors is written with one mode for all layers: "dynamic" or '
                '"weight_only". Leave out mode="static" and qconfig_mapping.'
            )
        if options.techniques.correct_bias:
            raise ConfigError("compressed-tensors has no place for the biases of correct_bias.")
        if options.weight_bits == 4 and options.group_size not in _GROUPS_IN_VLLM:
            warn(f"vLLM's Marlin kernels take groups of 32, 64 or 128, not {options.group_size}.")
        self.options = replace(options, techniques=replace(options.techniques, correct_bias=False))

    def attempts(self) -> Iterator[Options]:
        if not self.options.is_auto:
            yield self.options
            return
        yield replace(self.options, mode="dynamic")
        if self._scheme.is_dynamic:  # which it is not for experts
            yield replace(self.options, mode="weight_only")

    def restrict(self, job: Job, options: Options) -> Options:
        from fxq.export.compressed_tensors import folding, layers, schemes, writing

        blocks, (_, batch) = blocks_of(job.model), job.data.smallest()
        run = partial(run_batch, job.model, batch, job.data.forward, "the first batch")
        weights, is_dynamic = layers.quantizable(job.model, blocks, run), options.mode == "dynamic"
        if is_dynamic and any(weight.dim() == 3 for weight in weights.values()):
            is_dynamic = not self.options.is_auto
            if is_dynamic:
                warn('transformers cannot load W8A8 experts. "weight_only" suits it and vLLM.')
        group_size = options.group_size if options.weight_bits == 4 else None
        self._scheme = scheme = schemes.Scheme(options.weight_bits, group_size, is_dynamic)
        self._writer = writing.Writer(job.model, writing.floats_of(job.model), weights, scheme)
        if options.techniques.smooth is not False:
            self._writer.folds = folding.find_folds(job.model, blocks, weights, run)
        job.backend, job.foldable = backend_without_pair_limit(), self._writer.folds.rounding_for
        job.as_served = schemes.AsServed
        mapping = schemes.mapping_for(dict.fromkeys(weights, scheme))
        return replace(options, mode="auto", weight_bits=8, group_size=32, qconfig_mapping=mapping)

    def write(self, model: Any, folder: Path, shard_size: int) -> None:
        write_json(folder / "config.json", config_of(model))
        self._writer.write(model, folder, shard_size)


FORMATS = {"fxq": OwnFormat, "compressed-tensors": CompressedTensors}
