"""A tiny real base for each family, and small tasks for them."""

import json

import numpy as np
import tokenizers
import transformers
from PIL import Image

import tiny

BERT = {k: v for k, v in tiny.LLAMA.items() if k != "num_key_value_heads"} | {
    "num_hidden_layers": 1
}
T5 = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2, "dropout_rate": 0}
GPT2 = {"vocab_size": 48, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
VIT = {**TOWER, "image_size": 16, "patch_size": 4}
RESNET = {"embedding_size": 8, "hidden_sizes": [12], "depths": [1]}
CLIP = {
    "text_config": {**TOWER, "vocab_size": 48, "eos_token_id": 2, "bos_token_id": 1},
    "vision_config": VIT,
    "projection_dim": 8,
}
_MODELS = {
    "llama": (
        "LlamaForCausalLM",
        {**tiny.LLAMA, "num_hidden_layers": 2, "tie_word_embeddings": True},
    ),
    "bert": ("BertForMaskedLM", BERT),
    "distilbert": (
        "DistilBertModel",
        {"vocab_size": 48, "dim": 16, "hidden_dim": 24, "n_layers": 1, "n_heads": 2},
    ),
    "gpt2": ("GPT2LMHeadModel", GPT2),
    "t5": ("T5ForConditionalGeneration", {"vocab_size": 48, "decoder_start_token_id": 0, **T5}),
    "vit": ("ViTForImageClassification", {**VIT, "num_labels": 5}),
    "resnet": ("ResNetForImageClassification", {**RESNET, "num_labels": 5}),
    "clip": ("CLIPModel", CLIP),
}


def make_bases(folder):
    for name, (kind, config) in _MODELS.items():
        path = tiny.saved(tiny.build(kind, **config), folder / name)
        if name in ("vit", "resnet", "clip"):
            size = {
                "image_processor_type": "ViTImageProcessor",
                "size": {"height": 16, "width": 16},
            }
            (folder / name / "preprocessor_config.json").write_text(json.dumps(size))
        if name not in ("vit", "resnet"):
            tiny.add_tokenizer(path)
    # CLIP pools at the token of the highest id, and reads its tokenizer by the class named here.
    own = tokenizers.Tokenizer.from_file(str(folder / "clip/tokenizer.json"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=own, pad_token="<unk>").save_pretrained(
        folder / "clip"
    )
    return {name: str(folder / name) for name in _MODELS}


def splits(rows):
    """Half to train, and a quarter each to validate and to test."""
    quarter = len(rows) // 4
    return {
        "train": rows[2 * quarter :],
        "valid": rows[:quarter],
        "test": rows[quarter : 2 * quarter],
    }


def words(count=48, part=0):
    """Other parts have other words."""
    random, found = np.random.default_rng(0), {}
    while len(found) < count * (part + 1):
        found["".join(random.choice(list("abcdef"), random.integers(2, 9)))] = None
    return list(found)[-count:]


def text_tasks():
    """Two classes, three classes, and a number."""
    rules = {
        "has_a": lambda word: "yes" if "a" in word else "no",
        "first": lambda word: {"a": "early", "b": "early", "c": "middle", "d": "middle"}.get(
            word[0], "late"
        ),
        "length": lambda word: len(word) / 4,
    }
    return {
        name: {
            "type": "regression" if name == "length" else "classification",
            "data": splits([{"text": word, "label": rule(word)} for word in words(part=part)]),
        }
        for part, (name, rule) in enumerate(rules.items())
    }


def writing_tasks(kind):
    rules = {"echo": lambda word: word[:2], "last": lambda word: word[-1]}
    return {
        name: {
            "type": kind,
            "data": splits(
                [{"prompt": word, "completion": rule(word)} for word in words(24, part)]
            ),
            "metrics": ["perplexity", "exact_match"],
            "max_new_tokens": 4,
        }
        for part, (name, rule) in enumerate(rules.items())
    }


def picture(random, channel=0, high=256):
    pixels = random.integers(0, 64, (16, 16, 3), np.uint8)
    pixels[..., channel] = random.integers(high // 2, high, (16, 16))
    return Image.fromarray(pixels)


def image_tasks():
    random = np.random.default_rng(0)
    colours = [
        {"image": picture(random, n % 3), "label": ["red", "green", "blue"][n % 3]}
        for n in range(36)
    ]
    lights = [
        {"image": picture(random, 0, 256 >> n % 2), "label": ["light", "dark"][n % 2]}
        for n in range(32)
    ]
    return {
        "colour": {"type": "classification", "data": splits(colours), "prompts": ["{} a", "b {}"]},
        "light": {"type": "classification", "data": splits(lights), "prompts": "{}"},
    }


def scenes(count=16):
    """Laid out as NYUv2's arrays are: channels last, -1 and 0 where nothing is known."""
    random, rows = np.random.default_rng(0), []
    for _ in range(count):
        image = random.random((4, 6, 3)).repeat(4, 0).repeat(4, 1)
        known = random.random(image.shape[:2]) > 0.1
        normal = (image - 0.5) / np.linalg.norm(image - 0.5, axis=2, keepdims=True)
        rows.append(
            {
                "image": image,
                "label": np.where(known, image.argmax(2), -1),
                "depth": (known * (1 + image.sum(2)))[..., None],
                "normal": normal * known[..., None],
            }
        )
    return rows


def dense_tasks(data):
    return {
        "parts": {"type": "segmentation", "classes": 3, "data": data},
        "depth": {"type": "depth", "data": data},
        "normals": {"type": "surface_normals", "data": data},
    }
