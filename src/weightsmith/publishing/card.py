"""The model card of an upload: tags, lineage, scores and recipe."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from weightsmith.config.documents import parse_documents, write_documents
from weightsmith.config.names import BASE
from weightsmith.diagnostics.errors import InputError, WeightsmithNote, warn
from weightsmith.publishing.contents import ADAPTER_CONFIG, Contents
from weightsmith.publishing.local_paths import is_local, last_name, typed_paths
from weightsmith.publishing.scores import ExperimentScores, scores_section
from weightsmith.runtime.fs.files import LocalFile
from weightsmith.runtime.fs.json_files import read_json
from weightsmith.runtime.fs.privacy import without_folders
from weightsmith.weights.gguf.container import read_container
from weightsmith.weights.io.formats.components import is_of_diffusers, is_pipeline
from weightsmith.weights.io.formats.side_files import MODULES
from weightsmith.weights.io.hub_names import in_hub_cache, is_hub_id, repository_of
from weightsmith.weights.io.output.record import code_span, hub_link, sealed_card

_FRONT_MATTER = re.compile(r"---\r?\n(.*?\n)---\r?\n", re.DOTALL)
_BASE_IN_GGUF = re.compile(r"general\.base_model\.\d+\.repo_url")
_REPOSITORY_URL = re.compile(r"https://huggingface\.co/(\w[\w.-]*/\w[\w.-]*)/?", re.ASCII)
_FACTOR = re.compile(r"(^|[._])(lora|lokr|hada)[._]")


def card_for(
    contents: Contents,
    name: str,
    saved: str | None,
    recipe: str | None,
    found: ExperimentScores | None,
) -> bytes:
    """`saved` is the card that a merge wrote. It has the lineage, and says what data was used."""
    metadata, body = _split(saved or "")
    bases = list(metadata.get("base_model") or [])
    sections = [without_folders(body).strip() or f"# {code_span(name)}"]
    if not saved and not found and (bases := _bases_in_ggufs(contents)):
        sections.append(f"It was made from {', '.join(map(hub_link, bases))}.")
    if found:
        sources = {role: facts.source for role, facts in found.results.models.items()}
        known = [_hub_id(part) for source in sources.values() for part in source.split("+")]
        bases = list(dict.fromkeys([*bases, *filter(None, known)]))
        sections.append(_experiment_lineage(sources))
    if _is_adapter(contents):
        base = _base_of_adapter(contents)
        if base is None and found and BASE in found.results.models:
            base = _hub_id(found.results.models[BASE].source)
        if base:
            bases = [base]
            if not saved:
                sections.append(f"This is an adapter for {hub_link(base)}.")
        elif (saved or found) and metadata.get("base_model_relation") != "adapter":
            bases = []  # the other inputs are not what it is applied to
    if contents.path.is_file():
        sections.append(f"The weights are in {code_span(contents.path.name)}.")
    if found:
        sections.append(scores_section(found).strip())
    if recipe:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", recipe))])
        sections.append(f"## Recipe\n\n{fence}yaml\n{recipe.rstrip()}\n{fence}")
    front = write_documents([_metadata(contents, bases, is_merge=recipe is not None)])
    text = f"---\n{front}---\n\n" + "\n\n".join(filter(None, sections)) + "\n"
    return sealed_card(text).encode(errors="backslashreplace")


def users_card(path: Path) -> Path | bytes:
    """As it is, but for a local base in its metadata. peft puts one there; the Hub refuses it."""
    try:
        metadata, body = _split(path.read_bytes().decode())
    except UnicodeDecodeError:
        raise InputError(f"{path} is not in UTF-8, as the Hub needs. Save it so.") from None
    base = metadata.get("base_model")
    if not isinstance(base, str) or not (is_local(base) or base in typed_paths(path.parent)):
        return path
    del metadata["base_model"]
    if isinstance(metadata.get("tags"), list):
        metadata["tags"] = [tag for tag in metadata["tags"] if base not in str(tag)]
    warn(f"The uploaded {path.name} leaves out its base_model, a local path.", WeightsmithNote)
    return f"---\n{write_documents([metadata])}---\n{body}".encode()


def _split(card: str) -> tuple[dict[str, Any], str]:
    if match := _FRONT_MATTER.match(card):
        with suppress(InputError):  # the Hub checks it, and says what is wrong
            for document in parse_documents(match[1], "The card"):
                return dict(document.data), card[match.end() :]
    return {}, card


def _metadata(contents: Contents, bases: list[str], is_merge: bool) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    tags = ["merge"] if is_merge else []
    if bases:
        metadata["base_model"] = bases
    # A merge with only one input on the Hub is, to a reader there, a fine-tune of that.
    if len(bases) > 1:
        metadata["base_model_relation"] = "merge"
    elif bases and is_merge:
        metadata["base_model_relation"] = "finetune"
    if _is_adapter(contents):
        tags.append("lora")
        if bases:
            metadata["base_model_relation"] = "adapter"
    if any(name.lower().endswith(".gguf") for name in contents.files):
        tags.append("gguf")
    if library := _library(contents):
        metadata["library_name"] = library
    return metadata | {"tags": [*tags, "weightsmith"]}


def _library(contents: Contents) -> str | None:
    model = contents.model
    if "adapter_model.safetensors" in contents.files and ADAPTER_CONFIG in contents.files:
        return "peft"
    if "adapters.safetensors" in contents.files:
        return "mlx"
    if is_pipeline(model) or is_of_diffusers(model.config):
        return "diffusers"
    if MODULES in contents.files:
        return "sentence-transformers"
    if "config.json" in contents.files and "model_type" in (model.config or {}):
        return "transformers"
    return None


def _is_adapter(contents: Contents) -> bool:
    return any(map(_FACTOR.search, contents.model))


def _base_of_adapter(contents: Contents) -> str | None:
    if ADAPTER_CONFIG not in contents.files:
        return None
    settings = read_json(LocalFile(contents.files[ADAPTER_CONFIG]))
    base = str(settings.get("base_model_name_or_path") or settings.get("model") or "")
    if on_hub := in_hub_cache(base):
        return repository_of(on_hub)
    if is_local(base) or base in typed_paths(contents.path):
        warn(
            f"The adapter's base is a local path, and is published as {last_name(base)}. Whoever "
            "loads the adapter must name the base."
        )
        return None
    if "/" in base and is_hub_id(repository_of(base)):
        return repository_of(base)
    return None


def _bases_in_ggufs(contents: Contents) -> list[str]:
    """A GGUF file has no card beside it, but its header links to the models on the Hub."""
    bases = []
    for name, path in contents.files.items():
        if name.lower().endswith(".gguf"):
            for key, url in read_container(LocalFile(path)).metadata.items():
                if _BASE_IN_GGUF.fullmatch(key) and (match := _REPOSITORY_URL.fullmatch(str(url))):
                    bases.append(match[1])
    return list(dict.fromkeys(bases))


def _hub_id(source: str) -> str | None:
    """The results name a model on the Hub with its commit, and any other by its path."""
    source = in_hub_cache(source) or source
    if re.search(r"@[0-9a-f]{40}$", source) and is_hub_id(repository_of(source)):
        return repository_of(source)
    return None


def _experiment_lineage(sources: dict[str, str]) -> str:
    lines = []
    for role, source in sources.items():
        mentions, parts = [], source.split("+")
        for part in parts:
            if hub_id := _hub_id(part):
                mentions.append(hub_link(hub_id))
            elif not any(other.startswith(f"{part}@") for other in parts):  # its name as typed
                mentions.append(code_span(last_name(part)))
        title = "The base" if role == BASE else f"The expert for {code_span(role)}"
        lines.append(f"- {title}: {' + '.join(mentions)}")
    if not lines:
        return ""
    return "Its experiment began with these models:\n\n" + "\n".join(lines)
