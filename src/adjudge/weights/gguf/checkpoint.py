"""Finding a GGUF, on disk or on the hub, and reading it as a checkpoint."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from adjudge.checkpoint import Checkpoint, hub_errors
from adjudge.errors import ModelError
from adjudge.prompts import HEAD_CONFIG
from adjudge.weights.gguf import metadata
from adjudge.weights.gguf.container import Container, parts_of

_FILES: dict[str, Callable[[Container], Any]] = {
    "config.json": metadata.config_json,
    "tokenizer.json": metadata.tokenizer_json,
    "tokenizer_config.json": metadata.tokenizer_config_json,
    HEAD_CONFIG: metadata.head_config_json,
}


@dataclass(frozen=True, kw_only=True)
class GgufCheckpoint(Checkpoint):
    """Its small files are made from its metadata. Whatever else lies in its folder is not part of it."""

    gguf_file: str

    @cached_property
    def container(self) -> Container:
        return Container(self.weight_files())

    def has(self, file: str) -> bool:
        return file in _FILES and (file != HEAD_CONFIG or "decision.proj_memory.weight" in self.container.tensors)

    def read_text(self, file: str) -> str:
        if not self.has(file):
            raise ModelError(f"{self.name} has no {file}")
        try:
            content = _FILES[file](self.container)
        except ModelError:
            raise
        except KeyError as error:
            raise ModelError(f"{self.name} lacks {error}") from error
        except Exception as error:  # values of the wrong type; the tokenizers library raises a bare Exception
            raise ModelError(f"the metadata of {self.name} is broken: {error}") from error
        return content if isinstance(content, str) else json.dumps(content)

    def weight_files(self) -> list[Path]:
        return self.fetch(parts_of(self.gguf_file))

    def stored_files(self) -> list[Path]:
        return self.weight_files()


def pick_file(model: str, files: list[str], wanted: str) -> str:
    """The one model among a repository's files whose name ends with `wanted`, such as Q4_K_M."""
    models = sorted({parts_of(file)[0] for file in files if file.lower().endswith(".gguf") and "mmproj" not in file})
    stems = {file: file.lower().removesuffix(".gguf").partition("-00001-of-")[0] for file in models}
    matches = [file for file, stem in stems.items() if stem.endswith(tuple(s + wanted.lower() for s in "-._/"))]
    if len(matches) != 1:
        listed = ", ".join(matches or models) or "no GGUF file"
        raise ModelError(
            f"{model} names {len(matches)} models; the repository has {listed}. Name one as OWNER/NAME/FILE"
        )
    return matches[0]


def locate_gguf(model: str) -> GgufCheckpoint:
    """A path, `owner/name/file.gguf` or `owner/name:Q4_K_M`; the last two take `@revision`."""
    path = Path(model).expanduser()
    if path.is_file():
        return GgufCheckpoint(model, path.absolute().parent, gguf_file=path.name)
    place, _, revision = model.partition("@")
    place, colon, wanted = place.partition(":")
    pieces = place.split("/", 2)
    if len(pieces) != (2 if colon else 3) or model.startswith((".", "~", "/")) or Path(pieces[0]).is_dir():
        raise ModelError(f"the file {model} does not exist")

    from huggingface_hub import get_cached_repo_tree, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    repository = "/".join(pieces[:2])
    with hub_errors(model), disable_progress_bars():
        folder = Path(snapshot_download(repository, revision=revision or None, allow_patterns=["README.md", ".git*"]))
        files = [file.path for file in get_cached_repo_tree(repository, revision=folder.name)]
    if not colon and pieces[2] not in files:
        raise ModelError(f"{repository} has no file {pieces[2]}")
    return GgufCheckpoint(model, folder, repository, gguf_file=pick_file(model, files, wanted) if colon else pieces[2])
