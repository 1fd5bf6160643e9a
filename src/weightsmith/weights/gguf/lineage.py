"""The models that a GGUF file was made from, as far as they are on the Hub."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from weightsmith.weights.gguf.container import Metadata
from weightsmith.weights.io.hub_names import split_hub_name

_HUB = "https://huggingface.co/"


def lineage_metadata(hub_ids: Iterable[str]) -> Metadata:
    ids = list(dict.fromkeys(place[0] for place in map(split_hub_name, hub_ids) if place))
    metadata: Metadata = {}
    if ids:
        metadata["general.base_model.count"] = np.uint32(len(ids))
    for number, hub_id in enumerate(ids):
        metadata[f"general.base_model.{number}.name"] = hub_id.rpartition("/")[2]
        metadata[f"general.base_model.{number}.repo_url"] = _HUB + hub_id
    return metadata


def first_base(metadata: Metadata) -> str | None:
    url = metadata.get("general.base_model.0.repo_url")
    if isinstance(url, str) and url.startswith(_HUB) and split_hub_name(url.removeprefix(_HUB)):
        return url.removeprefix(_HUB)
    return None
