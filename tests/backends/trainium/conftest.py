import os

import pytest

from titanlite.backends.trainium import detect


@pytest.fixture(autouse=True)
def instance(tmp_path, monkeypatch):
    """This machine has no chips, until a test makes it an instance with some stacks installed."""
    root, before = tmp_path / "root", os.environ.copy()
    for name in before:
        if name.startswith(("NEURON_", "TORCH_NEURONX_", "FI_", "MALLOC_")):
            del os.environ[name]
    monkeypatch.setattr(detect, "ROOT", root)

    def make(name, chips, stacks=("xla",)):
        (root / "dev").mkdir(parents=True)
        for chip in range(chips):
            (root / "dev" / f"neuron{chip}").touch()
        product = root / "sys/devices/virtual/dmi/id/product_name"
        product.parent.mkdir(parents=True)
        product.write_text(f"{name}\n")
        monkeypatch.setattr(detect, "_installed", stacks.__contains__)

    yield make
    os.environ.clear()
    os.environ.update(before)
