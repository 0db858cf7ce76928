"""`quantize_pretrained`, and its command."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import namedtuple

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

import fxq
from checkpoints import TOKENS, built, files_of, lines, saved
from fxq import cli
from fxq.io.journal import Journal
from fxq.pretrained.output import Output
from fxq.ptq.techniques import driver
from helpers import assert_same

pytestmark = pytest.mark.usefixtures("small_tensors_are_paged")


@pytest.fixture
def source(tmp_path):
    return saved(built("Llama"), tmp_path / "source")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new" / "out"


@pytest.mark.parametrize(
    "name, options",
    [("Llama", {}), ("Mixtral", {"weight_bits": 4}), ("Llama4", {"mode": "dynamic"})],
)
def test_it_writes_what_quantize_gives(name, options, tmp_path, out):
    source = saved(model := built(name), tmp_path / "source")
    (source / "secrets.json").write_text("{}")
    report = fxq.quantize_pretrained(source, out, TOKENS, "cpu", **options)
    want, loaded = fxq.quantize(model, TOKENS, **options), AutoModelForCausalLM.from_pretrained(out)
    assert_same(loaded(**TOKENS[0]).logits, want(**TOKENS[0]).logits)
    assert fxq.summary(loaded).int8_mac_fraction == 1
    assert report.output_error == pytest.approx(fxq.summary(want).output_error)
    assert report.float_bytes == sum(p.nbytes for p in model.parameters())
    assert report.quantized_bytes == sum(f.stat().st_size for f in out.glob("*.safetensors"))
    assert "tokenizer.json" in files_of(out) and "secrets.json" not in files_of(out)
    assert str(tmp_path).encode() not in b"".join(files_of(out).values())


def stop_at(monkeypatch, owner, name, turn):
    original, calls = getattr(owner, name), iter(range(999))

    def stopping(*arguments):
        if next(calls) == turn:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(owner, name, stopping)


@pytest.mark.parametrize("format", ["fxq", "compressed-tensors"])
@pytest.mark.parametrize("stop, left", [((Journal, "write", 1), {1, 2}), ((os, "rename", 3), {0})])
def test_it_resumes_to_the_same_bytes(source, out, format, stop, left, tmp_path, monkeypatch):
    def run(folder, batches=TOKENS):
        return fxq.quantize_pretrained(source, folder, batches, "cpu", format, weight_bits=4)

    report, passes, gather = run(tmp_path / "whole"), [], driver.gather
    stop_at(monkeypatch, *stop)
    with pytest.raises(KeyboardInterrupt):
        run(out)
    with pytest.raises((OSError, ValueError)):
        AutoModelForCausalLM.from_pretrained(out)
    with pytest.raises(fxq.FileError, match="other data"):
        run(out, TOKENS[:2])
    monkeypatch.setattr(driver, "gather", lambda *a: passes.append(1) or gather(*a))
    assert run(out) == run(out) == report and len(passes) in left
    assert files_of(out) == files_of(tmp_path / "whole")


def test_a_config_that_names_no_class_keeps_its_head(source, out):
    edit_config(architectures=None)(source)
    fxq.quantize_pretrained(source, out, TOKENS, mode="dynamic")
    assert "lm_head" in fxq.layer_map(fxq.load_pretrained(out))
    edit_config(architectures=["LlamaModel"])(source)
    with pytest.warns(fxq.FxqWarning, match="no use for 'lm_head.weight'"):
        fxq.quantize_pretrained(source, out.parent / "base", TOKENS, mode="dynamic")


def test_one_changed_weight_makes_another_job(source, out):
    fxq.quantize_pretrained(source, out, TOKENS, mode="dynamic")
    second_shard(source).write_bytes(second_shard(source).read_bytes()[:-4] + bytes(4))
    with pytest.raises(fxq.FileError, match="another source"):
        fxq.quantize_pretrained(source, out, TOKENS, mode="dynamic")


def test_a_file_that_appears_meanwhile_is_kept_and_so_is_the_work(source, out, monkeypatch):
    gather = driver.gather
    monkeypatch.setattr(driver, "gather", lambda *a: (out / "config.json").touch() or gather(*a))
    with pytest.raises(fxq.FileError, match="has appeared"):
        fxq.quantize_pretrained(source, out, TOKENS, mode="dynamic")
    assert not (out / "config.json").read_bytes()
    (out / "config.json").unlink()
    monkeypatch.setattr(driver, "gather", None)
    assert fxq.quantize_pretrained(source, out, TOKENS, mode="dynamic").output_error < 0.1


def edit_config(**fields):
    def edit(source):
        path = source / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))

    return edit


def second_shard(source):
    return sorted(source.glob("*.safetensors"))[1]


def with_nan(source):
    tensors = safetensors.torch.load_file(path := second_shard(source))
    safetensors.torch.save_file({k: v * torch.nan for k, v in tensors.items()}, path)


@pytest.mark.parametrize(
    "spoil, options, message",
    [
        (lambda source: second_shard(source).unlink(), {}, "00002.*is missing"),
        (lambda source: os.truncate(second_shard(source), 9000), {}, "00002.*is truncated"),
        (lambda source: (source / "config.json").unlink(), {}, "config.json"),
        (lambda source: (source / "model.safetensors.index.json").unlink(), {}, "no model.safe"),
        (edit_config(quantization_config={"quant_method": "gptq"}), {}, "already quantized"),
        (edit_config(num_hidden_layers=3), {}, "no weights .*layers.2"),
        (edit_config(intermediate_size=32), {}, "no weights of the right shape"),
        (edit_config(model_type="own", auto_map={"AutoConfig": "own.C"}), {}, "trust.remote.code"),
        (with_nan, {"mode": "dynamic"}, "NaN"),
        (None, {"batches": []}, "empty"),
        (None, {"batches": [torch.ones(1, 5).long()]}, "too short: it has 5"),
        (None, {"format": "gguf"}, "Unknown format"),
        (None, {"weight_bit": 4}, "Did you mean 'weight_bits'"),
        (None, {"format": "compressed-tensors", "mode": "static"}, "one mode"),
        (
            None,
            {"format": "compressed-tensors", "weight_bits": 4, "group_size": 64},
            "96 inputs.*of 32",
        ),
    ],
)
def test_bad_input_is_refused_before_any_work(source, out, spoil, options, message, monkeypatch):
    monkeypatch.setattr(driver, "gather", None)
    if spoil:
        spoil(source)
    with pytest.raises(fxq.FxqError, match=message):
        fxq.quantize_pretrained(source, out, **{"batches": TOKENS, **options})
    assert not out.parent.exists()


def test_other_files_a_second_writer_and_a_full_disk_are_refused(source, out, monkeypatch):
    before = files_of(source)
    with pytest.raises(fxq.FileError, match="has other files"):
        fxq.quantize_pretrained(source, source, TOKENS)
    assert files_of(source) == before
    with Output(out).opened(), pytest.raises(fxq.FileError, match="another process"):
        fxq.quantize_pretrained(source, out, TOKENS)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(fxq.FileError, match="needs about"):
        fxq.quantize_pretrained(source, out, TOKENS)


@pytest.fixture
def command(source, tmp_path):
    (tmp_path / "data.txt").write_text("\n".join(lines(200)), "utf-8")
    return lambda out: [
        "quantize",
        str(source),
        str(out),
        "--data",
        str(tmp_path / "data.txt"),
        "--weight-bits",
        "4",
    ]


def test_the_command_reports_progress_sizes_and_the_error(command, out, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fxq", *command(out), "--tokens", "1024"])
    cli.main()
    printed = capsys.readouterr()
    assert "1,024 tokens" in printed.err and "3/3 [00:" in printed.err
    assert "MB in float" in printed.out and "% against float, on held-out" in printed.out
    monkeypatch.setattr(sys, "argv", ["fxq", "inspect", str(out)])
    cli.main()
    assert "int4 weight-only" in capsys.readouterr().out


@pytest.mark.slow
def test_the_command_survives_being_killed(command, out, tmp_path):
    program = [sys.executable, "-m", "fxq"]
    subprocess.run([*program, *command(tmp_path / "whole")], check=True)
    with subprocess.Popen([*program, *command(out)]) as process:
        while process.poll() is None and not list(out.glob("*/*.step")):
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not (out / "config.json").exists()
    subprocess.run([*program, *command(out)], check=True)
    assert files_of(out) == files_of(tmp_path / "whole")
