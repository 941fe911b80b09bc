"""The null GPU computes nothing, so the check must try every path there and reject each one."""

import pytest

from tests.null_gpu.build import has_cuda_build
from tests.null_gpu.launch import run

pytestmark = pytest.mark.skipif(not has_cuda_build(), reason="needs a CUDA build of torch")


def test_every_path_runs_to_its_end_and_is_reported_as_a_mismatch(tmp_path):
    variables = {"TMPDIR": str(tmp_path), "TITANLITE_CACHE": str(tmp_path / "cache")}
    report = run(["-m", "titanlite", "check"], "T4", env=variables)

    assert report.status == 1
    assert "FAILED" not in report.output, report.output
    assert report.output.count("MISMATCH") == 7, report.output
    assert "skipped: this device has no bfloat16" in report.output
    assert not (tmp_path / "cache" / "rates").exists()
