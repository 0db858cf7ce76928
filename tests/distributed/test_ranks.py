"""Two real processes, on gloo over loopback."""

import os
import socket
import subprocess
import sys

import pytest
import torch

import distributed_worker
import fxq
from checkpoints import TOKENS, built, lines, saved
from helpers import assert_same, batch, sqnr
from trainable import prepared_net, residual_net, state_of

pytestmark = [pytest.mark.xdist_group("torchrun"), pytest.mark.slow]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(built("Llama"), tmp_path_factory.mktemp("ranks") / "source").parent


def run_on_two_ranks(*program):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    result = subprocess.run(
        [*torchrun, *address, *map(str, program)],
        env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout


@pytest.fixture(scope="module")
def ranks(folder):
    run_on_two_ranks(distributed_worker.__file__, folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def without_norm_statistics(state):
    """Each rank has its own, as in float."""
    return {name: value for name, value in state.items() if "running" not in name}


@pytest.mark.parametrize("run", ["default", "learned", "compiled", "uneven"])
def test_ranks_end_equal(ranks, run):
    assert_same(*(without_norm_statistics(rank[run]) for rank in ranks))


@pytest.mark.parametrize("run", ["default", "compiled"])
def test_a_range_is_that_of_the_joint_batches(ranks, run):
    alone = fxq.MovingAverageMinMaxObserver()
    for step in range(3):
        alone(torch.cat([distributed_worker.shard(step, rank) for rank in range(2)]))
    state = ranks[0][run]
    first = next(name for name in state if name.endswith("min_val"))
    assert (state[first], state[first.replace("min_", "max_")]) == (alone.min_val, alone.max_val)


def test_a_step_has_one_more_collective_than_in_float(ranks):
    for in_float, prepared in ranks[0]["collectives"]:
        assert min(in_float) > 0 and prepared == tuple(count + 1 for count in in_float)
    assert ranks[1]["alone"] == 0


def test_a_checkpoint_rounds_as_it_did_before_the_ranks_met(ranks):
    assert_same(*ranks[0]["checkpointed"])


def test_what_cannot_be_shared_is_said(ranks):
    said = " ".join(ranks[0]["warnings"])
    assert "Under Join" in said and "HistogramObserver cannot be merged" in said


@pytest.mark.parametrize("kind", ["default", "learned"])
def test_fsdp2_trains_as_ddp_does(ranks, kind):
    (state, graph_break), (other, _) = (rank[f"fsdp {kind}"] for rank in ranks)
    assert_same(without_norm_statistics(state), without_norm_statistics(other))
    torch.testing.assert_close(state, ranks[0][kind])
    assert "load the full state_dict" in graph_break
    whole, x = prepared_net(kind).eval(), batch()
    whole.load_state_dict(state)
    assert sqnr(fxq.convert_fx(whole)(x), whole(x)) > 50


@pytest.mark.parametrize("start", ["meta", "sharded"])
def test_a_model_that_no_rank_holds_whole_trains_the_same(ranks, start):
    for rank in ranks:
        assert_same(rank[f"fsdp from {start}"][0], rank["fsdp default"][0])


def test_a_sharded_block_keeps_no_rounded_weight_until_its_backward(ranks):
    kept, gradients = ranks[0]["kept by fsdp"]
    assert kept == [0, 0, 0]
    assert_same(*gradients)


def test_sync_ranges_checks_its_model():
    fxq.sync_ranges(prepared_net())  # one process has nothing to share
    with pytest.raises(fxq.ConfigError, match="has no fake quantizers"):
        fxq.sync_ranges(torch.nn.Linear(1, 1))
    with pytest.raises(fxq.ConfigError, match="cannot merge HistogramObserver"):
        fxq.sync_ranges(prepared_net("histogram"))


@pytest.mark.parametrize("kind", ["HistogramObserver", "MinMaxObserver", "training"])
def test_uneven_shards_calibrate_as_one_process_does(ranks, kind, set_threads):
    set_threads(1)  # as in the ranks, since float convs may depend on it
    alone = distributed_worker.prepared_for_calibration(kind)
    fxq.calibrate(alone, distributed_worker.calibration_batches())
    for rank in ranks:
        assert_same(rank[kind], state_of(alone))


def test_quantize_merges_ranks_too(ranks, set_threads):
    set_threads(1)
    alone = fxq.quantize(residual_net(), distributed_worker.calibration_batches()[2:4])
    for rank in ranks:
        assert_same(rank["quantize"], state_of(alone))


def test_ranks_choose_the_same_modes_from_all_their_data(ranks):
    assert_same(*(rank["auto"] for rank in ranks))
    first = {key.removeprefix("0._fxq._0_.") for key in ranks[0]["auto"]}
    assert "weight_int8" in first and "input_grid" not in first


def test_a_failure_on_one_rank_is_raised_on_all(ranks):
    assert "failed on rank 1, with RuntimeError" in ranks[0]["failure"]
    assert ranks[1]["failure"] in ranks[0]["failure"]


def test_ranks_split_the_sample_and_the_solves(ranks):
    model, x = built("Mixtral"), TOKENS[0]
    alone = fxq.quantize(model, TOKENS, weight_bits=4)
    error = sqnr(alone(**x).logits, model(**x).logits)
    assert_same(*(rank["blocks"] for rank in ranks))
    pairs = [(v, ranks[0]["blocks"][k]) for k, v in state_of(alone).items() if "int4" in k]
    # Sums in another order may tip a rounding, which those after it then make up for.
    assert sum((a == b).sum() for a, b in pairs) > 0.98 * sum(a.numel() for a, _ in pairs)
    alone.load_state_dict(ranks[0]["blocks"])
    assert sqnr(alone(**x).logits, model(**x).logits) > error - 0.2
    first, second = (rank["work"] for rank in ranks)
    assert first["batches"] == second["batches"] == len(TOKENS) / 2
    assert min(first["solves"], second["solves"]) > 5


def test_the_first_rank_writes_and_all_hear_of_it(ranks, folder):
    assert ranks[0]["report"] == ranks[1]["report"] and "has other files" in ranks[1]["refusal"]
    got, want = (
        each(**TOKENS[0]).logits for each in (fxq.load_pretrained(folder / "out"), built("Llama"))
    )
    assert sqnr(got, want) > 25


def test_the_command_runs_under_torchrun(folder):
    (folder / "data").write_text("\n".join(lines(400)), "utf-8")
    paths = (folder / "source", folder / "by-command", "--data", folder / "data")
    assert run_on_two_ranks("-m", "fxq", "quantize", *paths, "--weight-bits", 4).count("Wrote") == 1
    assert fxq.summary(fxq.load_pretrained(folder / "by-command")).output_error < 0.3
