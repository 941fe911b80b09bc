"""Where a job's model comes from: a Hub id, a folder, a `config.json` or a built-in size."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from titanlite import hub
from titanlite.cache import digest, remembered
from titanlite.config.schema import Model
from titanlite.data.tokenizers.load import holds_tokenizer
from titanlite.errors import JobError
from titanlite.files import read_json
from titanlite.models.architecture import Architecture
from titanlite.models.read_config import read_architecture
from titanlite.models.sizes import DEBUG, SIZES

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"


@dataclass(frozen=True)
class ModelSource:
    architecture: Architecture
    tokenizer: str | None
    """The name to give `load_tokenizer`."""
    pretrained: str | None = None
    revision: str | None = None
    folder: Path | None = None
    """The local folder with the pretrained model's config and generation config."""
    base_vocab_size: int | None = None
    """The pretrained model's own `vocab_size`. The architecture's is larger if tokens are added."""

    def weight_files(self) -> list[Path]:
        """The safetensors files, downloaded if necessary. A model with random weights has none."""
        if self.pretrained is None or self.folder is None:
            return []
        # Fetch only what the index names: a repository may hold the weights in other formats too.
        index = self.folder / INDEX
        names = [SINGLE_FILE]
        if index.exists() and not (self.folder / SINGLE_FILE).exists():
            names = sorted(set(read_json(index).get("weight_map", {}).values()))
        folder, _ = hub.model_folder(self.pretrained, self.revision, names)
        if absent := [name for name in names if not (folder / name).exists()]:
            raise JobError(
                f"model.pretrained = {self.pretrained!r} has no {absent[0]}. Only safetensors "
                "weights are read, because a pickle (.bin, .pth) can run code."
            )
        return [folder / name for name in names]


def open_model(model: Model) -> ModelSource:
    """Read the architecture. No weights are downloaded."""
    if model.pretrained:
        files = ["config.json", "generation_config.json", INDEX]
        folder, commit = hub.model_folder(model.pretrained, model.revision, files)
        if not (folder / "config.json").exists():
            raise JobError(
                f"model.pretrained = {model.pretrained!r} has no config.json. Name a Hugging Face "
                "model, such as a run's export/; a PEFT adapter goes in lora.adapter."
            )
        origin = f"{model.pretrained}/config.json"
        config = read_json(folder / "config.json")
        architecture = read_architecture(config, model.config, origin)
        size = config.get("vocab_size") if isinstance(config.get("vocab_size"), int) else None
        # A folder may hold weights alone, which is enough for data that is already `input_ids`.
        bare = commit is None and not holds_tokenizer(folder)
        tokenizer = model.hf_assets_path or (None if bare else model.pretrained)
        return ModelSource(architecture, tokenizer, model.pretrained, commit, folder, size)

    flavor = model.flavor or ""
    if flavor.endswith(".json"):
        config, origin = read_json(Path(flavor).expanduser()), flavor
    else:
        config, origin = _built_in(model.name or "llama3", flavor), f"the size {flavor}"
    return ModelSource(
        read_architecture(config, model.config, origin),
        model.hf_assets_path or ("bytes" if flavor == DEBUG else None),
    )


def base_fingerprint(source: ModelSource) -> str | None:
    """A hash of the pretrained weights' content, which does not change if they are moved."""
    hashes = [_sha256(path.resolve()) for path in source.weight_files()]
    return digest(hashes) if hashes else None


def _sha256(path: Path) -> str:
    if path.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", path.name):
        return path.name  # The Hub's cache names a large file by its hash.

    def compute() -> str:
        hasher = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(2**22):
                hasher.update(block)
        return hasher.hexdigest()

    return remembered("weights", [str(path), path.stat().st_size, path.stat().st_mtime_ns], compute)


def _built_in(family: str, flavor: str) -> dict[str, Any]:
    if family not in SIZES:
        raise JobError(
            f"model.name = {family!r} is not a built-in family. Use {', '.join(SIZES)}, "
            "the path of a config.json as model.flavor, or model.pretrained."
        )
    if flavor not in SIZES[family]:
        raise JobError(
            f"model.flavor = {flavor!r} is not a size of {family}. "
            f"Use {', '.join(SIZES[family])}, or the path of a config.json."
        )
    return SIZES[family][flavor]
