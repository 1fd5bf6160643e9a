"""Where a GGUF model comes from: its bases on the Hub, its authors and its licence."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from weightsmith.runtime.fs.files import LocalFile
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.gguf.container import Metadata, read_first_keys
from weightsmith.weights.io.hub_names import split_hub_name

_HUB = "https://huggingface.co/"
# These stay true whatever the tensors' types are.
_CREDITS = re.compile(
    r"general\.(author|organization|version|basename|finetune|size_label|description|tags"
    r"|languages|license|source|base_model|dataset|doi)(\..+)?"
)


def lineage_metadata(hub_ids: Iterable[str]) -> Metadata:
    ids = list(dict.fromkeys(place[0] for place in map(split_hub_name, hub_ids) if place))
    metadata: Metadata = {}
    if ids:
        metadata["general.base_model.count"] = np.uint32(len(ids))
    for number, hub_id in enumerate(ids):
        metadata[f"general.base_model.{number}.name"] = hub_id.rpartition("/")[2]
        metadata[f"general.base_model.{number}.repo_url"] = _HUB + hub_id
    return metadata


def inherited_credits(checkpoint: Checkpoint) -> Metadata:
    """Those of the GGUF file that the checkpoint is, unchanged. Any other checkpoint has none."""
    if len(checkpoint.locations) != 1:
        return {}
    path = Path(checkpoint.locations[0].name)
    if path.suffix.lower() != ".gguf" or not path.is_file():
        return {}
    return {k: x for k, x in read_first_keys(LocalFile(path)).items() if _CREDITS.fullmatch(k)}


def first_base(metadata: Metadata) -> str | None:
    url = metadata.get("general.base_model.0.repo_url")
    if isinstance(url, str) and url.startswith(_HUB) and split_hub_name(url.removeprefix(_HUB)):
        return url.removeprefix(_HUB)
    return None
