"""The files that travel with a model's weights: config, tokenizer, processor and the like."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from weightsmith.diagnostics.errors import InputError
from weightsmith.runtime.fs.files import File
from weightsmith.runtime.fs.json_files import read_json
from weightsmith.weights.tensor.files import Folder

Json = dict[str, Any]
SideFiles = Mapping[str, File | bytes]

CONFIG = "config.json"
WEIGHTS_KEY = "transformers_weights"  # in a config, the file to read in place of the usual ones
MODULES = "modules.json"  # lists the parts of a sentence-transformers model
PIPELINE = "model_index.json"  # lists the components of a diffusers pipeline
SCHEDULER = "scheduler_config.json"
INDEX = ".index.json"  # ends the name of the file that lists a model's shards
TOKENIZER = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
ADDED = "added_tokens.json"
GENERATION = "generation_config.json"
SPECIAL = "special_tokens_map.json"
WITHOUT_VOCABULARY = (SETTINGS, ADDED, SPECIAL, "normalizer.json")
MAX_JSON_DEPTH = 64

# What transformers, peft, diffusers and MLX call their weight files.
STANDARD_NAME = re.compile(
    r"(pytorch_|adapter_|diffusion_pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)"
    r"(\.index\.json)?|(adapters|pytorch_lora_weights)\.safetensors"
)
# A variant, such as fp16. Its index has had the variant's name in two places.
VARIANT = re.compile(
    r"(pytorch_|diffusion_pytorch_)?model\.((?P<file>\w+)\.(safetensors|bin)|(safetensors|bin)"
    r"\.(index\.(?P<index>\w+)|(?P<old_index>\w+)\.index)\.json)"
)
_MAIN_FILE = re.compile(
    r"(\w+_)?model\.(safetensors|bin)|consolidated\.safetensors"
    r"|(diffusion_pytorch_model\.\w+|(pytorch_)?model\.(fp|bf)(16|32))\.(safetensors|bin)"
)
TOKENIZER_FILES = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab(-src|-tgt)?|tekken|normalizer"
    r"|(entity|target)_vocab|emoji|byte_maps|word_(shape|pronunciation))\.json"
    r"|(vocab|merges|dict)\.txt|bpe\.codes|vocab\.bpe|encoder\.json|prophetnet\.tokenizer"
    r"|[^/]+\.(model(\.v\d+)?|spm|tiktoken)"
)
CHAT_TEMPLATE_FILES = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.+\.jinja")
_OTHER_FILES = re.compile(
    r"(generation|(video_|audio_)?(pre)?processor|feature_extractor|open_clip|sentence_\w+"
    r"|audio_tokenizer)_config\.json|config_sentence_transformers\.json|modules\.json"
    r"|(predictor|features)\.json|heads/[^/]+\.safetensors|adapter_labels\.json"
    r"|params\.json|SYSTEM_PROMPT\.txt"  # Mistral's and Meta's own formats
    r"|(qformer|decoder)_tokenizer/[^/]+"  # a second tokenizer, as in InstructBLIP
    r"|alphabet\.json|language_model/(attrs\.json|unigrams\.txt|[^/]+\.(arpa|bin|binary))"  # CTC
    r"|spk_dict\.pt"  # Qwen-Omni's voices
    r"|dataset_statistics\.json|norm_stats\.json"  # the scales of a robot policy's actions
    r"|model_index\.json|scheduler_config\.json"  # a pipeline with no subfolders
)


def is_index(name: str) -> bool:
    return re.search(r"\.index(\.\w+)?\.json$", name) is not None


def is_main_file(name: str) -> bool:
    """Whether it stands for its folder's weights, so that the config there is its own."""
    if name in (PIPELINE, "adapter_config.json"):
        return True
    return is_index(name) or _MAIN_FILE.fullmatch(name) is not None


def refuse_one_shard(name: str, label: str) -> None:
    shard = re.fullmatch(r"(.*model)(\.\w+)?-\d+-of-(\d+)((\.\w+)?\.(safetensors|bin))", name)
    if shard and int(shard[3]) > 1 and STANDARD_NAME.fullmatch(f"{shard[1]}.bin"):
        raise InputError(f"{label} is only one shard of a model. Name its folder instead.")


def belongs_to_tokenizer(name: str) -> bool:
    return bool(TOKENIZER_FILES.fullmatch(name) or CHAT_TEMPLATE_FILES.fullmatch(name))


def is_side_file(name: str) -> bool:
    return belongs_to_tokenizer(name) or _OTHER_FILES.fullmatch(name) is not None


def section(config: Json, key: str) -> Json:
    """A nested config, or with no key the whole one. It is empty if there is none."""
    if not key:
        return config
    nested = config.get(key)
    return nested if isinstance(nested, dict) else {}


def vocabulary_files(files: SideFiles) -> list[str]:
    """The files that hold the tokens. With none, the model has no tokenizer."""
    if TOKENIZER in files:
        return [TOKENIZER]
    return sorted(n for n in files if TOKENIZER_FILES.fullmatch(n) and n not in WITHOUT_VOCABULARY)


def with_setting(config: Json | None, key: str, value: object) -> Json | None:
    """A copy with a language model's setting changed, wherever this config keeps it."""
    if config is None:
        return None
    if not isinstance(text := config.get("text_config"), dict):
        return {**config, key: value}
    changed = {**config, "text_config": {**text, key: value}}
    if key in config or key == "tie_word_embeddings":
        changed[key] = value
    return changed


def read_config(folder: Folder) -> Json | None:
    if CONFIG not in folder.names:
        return None
    file = folder.file(CONFIG)
    config: Json = read_json(file)
    level: list[Any] = [config]
    for _ in range(MAX_JSON_DEPTH):
        nodes = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for node in nodes for child in node if isinstance(child, dict | list)]
    if level:
        raise InputError(f"{file.label} is nested more than {MAX_JSON_DEPTH} levels deep.")
    config.pop(WEIGHTS_KEY, None)  # a result has the usual files
    return config


def module_folders(files: SideFiles) -> list[str]:
    """The subfolders that hold the further parts of a sentence-transformers model."""
    if MODULES not in files:
        return []
    entries = read_json(files[MODULES], list)
    paths = [entry.get("path") for entry in entries if isinstance(entry, dict)]
    return [path for path in paths if isinstance(path, str) and re.fullmatch(r"\w[\w.-]*", path)]


def find_side_files(folder: Folder, config: Json | None) -> dict[str, File]:
    """All but the config. Python files count if a config names them; they are never run."""
    names = sorted(folder.names | folder.uncached)
    files = {name: folder.file(name) for name in names if is_side_file(name)}
    if code := [name for name in names if name.endswith(".py") and "/" not in name]:
        files |= _named_code(folder, code, [config or {}, *_other_configs(files)])
    modules = module_folders(files)
    for name in names:
        module, _, inner = name.partition("/")
        if module in modules and (inner == CONFIG or is_side_file(inner)):
            files[name] = folder.file(name)
    return files


def _other_configs(files: Mapping[str, File]) -> list[Json]:
    return [read_json(file) for name, file in files.items() if name.endswith("_config.json")]


def _named_code(folder: Folder, code: list[str], configs: list[Json]) -> dict[str, File]:
    """The modules in an `auto_map`, and those that they import from beside them."""
    mentions = json.dumps([config.get("auto_map") for config in configs])
    pending, found = re.findall(r"(\w+)\.\w+\"", mentions), {}
    while pending:
        name = f"{pending.pop()}.py"
        if name in code and name not in found:
            found[name] = folder.file(name)
            text = found[name].read().decode(errors="replace")
            pending += re.findall(r"from\s+\.(\w+)\s+import", text)
            for imported in re.findall(r"from\s+\.\s+import\s+(\([^)]*|.*)", text):
                pending += re.findall(r"\w+", imported)
    return found
