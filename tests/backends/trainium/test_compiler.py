"""Reports of the compiler's work and failures, and precompiling through AWS's tool."""

import logging
import os
import threading
from pathlib import Path

import pytest

from tests.tiny import tiny_job
from titanlite.backends.trainium.compiler import CompileLog, short_compiler_errors
from titanlite.backends.trainium.precompile import precompile
from titanlite.errors import RunError

XLA_ERROR = "Bad StatusOr access: INTERNAL: RunNeuronCCImpl: error condition error != 0" + "\n" * 99


def test_a_compilation_is_announced_while_it_blocks(caplog):
    caplog.set_level(logging.INFO, "titanlite")
    started, announced = [], threading.Event()
    caplog.handler.addFilter(lambda record: announced.set() or True)
    with CompileLog(started.__len__).watching("training", 1):
        started.append("a graph")
        assert announced.wait(60)
    assert caplog.messages[0].startswith("Compiling for training")
    assert caplog.messages[-1].startswith("Compiled 1 graph(s) for training in")


@pytest.mark.parametrize(
    ("logged", "advice"),
    [
        ("[NCC_EOOM001] Maximum peak HBM usage", "NCC_EOOM001. A graph needs more memory"),
        ("[NCC_EBVF030] Instructions generated", "NCC_EBVF030. A graph has too many"),
        ("[F137] neuronx-cc was forcibly killed", "The host ran out of memory"),
        ("Internal tensorizer error", "packages are of one release"),
    ],
)
def test_a_failure_ends_in_its_likely_fix_and_its_log(tmp_path, monkeypatch, logged, advice):
    monkeypatch.setenv("NEURON_COMPILE_CACHE_URL", str(tmp_path))
    old, new = (tmp_path / "neuronxcc-2" / f"MODULE_{n}" / "model.log" for n in (1, 2))
    for path in (old, new):
        path.parent.mkdir(parents=True)
    old.write_text("No space left")
    os.utime(old, (0, 0))
    with pytest.raises(RunError, match=advice) as raised, short_compiler_errors():
        new.write_text(logged)
        raise RuntimeError(XLA_ERROR)
    assert str(raised.value).splitlines()[1:] == [f"Log: {new}"]


def test_a_failure_that_left_no_log_gets_one(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(RunError) as raised, short_compiler_errors():
        raise RuntimeError(XLA_ERROR)
    assert Path(str(raised.value).partition("Log: ")[2]).read_text() == XLA_ERROR


def test_other_errors_keep_their_kind():
    with pytest.raises(MemoryError), short_compiler_errors():
        raise RuntimeError("RESOURCE_EXHAUSTED: AllocBuffer: error condition NRT_RESOURCE == rt")
    with pytest.raises(RuntimeError, match="inefficient"), short_compiler_errors():
        raise RuntimeError("an inefficient operator")


@pytest.fixture
def tool(instance, tmp_path, monkeypatch):
    """Installs a shell script in place of neuron_parallel_compile."""
    instance("trn1.2xlarge", 1)
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))

    def install(script):
        (tmp_path / "neuron_parallel_compile").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "neuron_parallel_compile").chmod(0o755)
        return tiny_job(tmp_path, job={"device": "auto"})

    return install


def test_on_xla_the_tool_runs_the_same_command_with_the_cache_of_training(tool, tmp_path):
    job = tool(f'echo "$@" $NEURON_COMPILE_CACHE_URL > {tmp_path}/called; exit 2')
    assert precompile(job, ["precompile", "job.toml"], pytest.fail) == 2
    *command, cache = (tmp_path / "called").read_text().split()
    assert command == [str(tmp_path / "python"), "-m", "titanlite", "precompile", "job.toml"]
    assert cache.startswith(os.environ["TITANLITE_CACHE"])

    os.environ.update(NEURON_EXTRACT_GRAPHS_ONLY="1", NGPU="1")  # As the tool calls it.
    ran = []
    assert precompile(job, ["precompile", "job.toml"], lambda: ran.append(True) or 0) == 0
    assert ran


def test_a_graph_that_the_tool_could_not_compile_fails_the_command(tool, tmp_path):
    os.environ["NEURON_COMPILE_CACHE_URL"] = str(tmp_path)
    module = tmp_path / "neuronxcc-2" / "MODULE_1"
    job = tool(f"mkdir -p {module}; echo NCC_EOOM002 > {module}/model.log")
    with pytest.raises(RunError, match="more memory"):
        precompile(job, ["precompile", "job.toml"], pytest.fail)


def test_the_native_stack_takes_trial_steps_in_compile_only_mode(instance, tmp_path):
    instance("trn2.3xlarge", 1, ["neuron"])
    os.environ["NGPU"], seen = "1", {}
    precompile(tiny_job(tmp_path, job={"device": "auto"}), [], lambda: seen.update(os.environ))
    assert seen["TORCH_NEURONX_COMPILE_ONLY"] == "1"
