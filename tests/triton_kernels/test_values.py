"""Whole training steps on the CUDA path give the CPU's loss, gradient norm and weights.

The GPU's side is `titanlite train` on the null GPU. The Triton kernels that Inductor generates for
the blocks, flex attention and the loss run in Triton's interpreter, and all other operators run on
the CPU. The reference is uncompiled PyTorch on the CPU, with SDPA on each example.
"""

import json
import random
import re
from dataclasses import replace

import pytest
import tomli_w

from tests.null_gpu.build import has_cuda_build
from tests.null_gpu.launch import run
from titanlite.check.cases import Case, Work
from titanlite.check.compare import TOLERANCES, errors_of
from titanlite.check.inputs import write_inputs
from titanlite.cli import main

pytestmark = pytest.mark.skipif(not has_cuda_build(), reason="needs a CUDA build of torch")

# In both, examples are packed, two query heads share a KV head, and one layer has a window.
CASES = [
    Case("full", Work(window=True), "cuda", compiled=True),
    Case("lora", Work(window=True, lora=True), "cuda", compiled=True, recomputation="full"),
]


def job_file(case, folder):
    job = case.job(folder, folder / case.name)
    job["training"] |= {"steps": 1, "global_batch_size": 1, "local_batch_size": 1}
    path = folder / f"{case.name}.toml"
    path.write_text(tomli_w.dumps(job))
    return str(path)


def kernel_names(program, verb, **variables):
    report = run(["-m", *program], env=variables)
    assert report.status == 0, report.output
    return set(re.findall(rf"^{verb} (\w+)$", report.output, re.MULTILINE))


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case.name)
def interpreted(request, tmp_path_factory):
    """The case, the folder that it ran in, and the names of the kernels that ran."""
    case, folder = request.param, tmp_path_factory.mktemp("interpreted")
    write_inputs(folder)
    # The interpreter is slow, so there is one sequence. Its examples start and end inside tiles.
    draw = random.Random(0)
    rows = [{"input_ids": draw.choices(range(500), k=length)} for length in (9, 300, 70)]
    (folder / "packed.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    program = ["tests.triton_kernels.interpreted", "train", job_file(case, folder)]
    cache = str(folder / "inductor")
    names = kernel_names(
        program, "interpreted", TRITON_INTERPRET="1", TORCHINDUCTOR_CACHE_DIR=cache
    )
    return case, folder, names


def test_the_generated_kernels_take_the_step_that_the_cpu_takes(interpreted):
    case, folder, names = interpreted
    reference = replace(case, name="cpu", device="cpu", compiled=False, recomputation="none")
    assert main(["train", job_file(reference, folder)]) == 0

    errors = errors_of(folder / case.name, folder / "cpu", folder)

    assert errors.within(TOLERANCES["float32"]), errors
    for part in ("tem_.*flex_attention", "tem_.*flex_attention_backward", "silu", "softmax"):
        assert any(re.search(part, name) for name in names), f"no kernel for {part} in {names}"


def test_the_generated_kernels_compile_for_amds_gfx942(interpreted):
    _, folder, names = interpreted
    program = ["tests.triton_kernels.for_amd", str(folder / "inductor")]
    assert kernel_names(program, "compiled") >= names
