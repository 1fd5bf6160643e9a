"""Tiny real models, and small ways to make and read checkpoints, for all tests."""

import copy
import json
import os
import string
import subprocess
import sys
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file

LLAMA = {
    "vocab_size": 48,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}


def build(class_name, seed=0, **config):
    """A transformers model in which every parameter is random, norms and biases too."""
    torch.manual_seed(seed)
    kind = getattr(transformers, class_name)
    return tuned(kind(kind.config_class(**config)).eval(), seed + 1000)


def llama(seed=0, class_name="LlamaForCausalLM", **config):
    return build(class_name, seed, **{**LLAMA, "tie_word_embeddings": False, **config})


def tuned(model, seed, scale=0.01):
    """A copy with noise added, which stands for a fine-tune."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += scale * torch.randn(parameter.shape, generator=generator)
    return model


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return str(folder)


def add_tokenizer(folder):
    """Save a tokenizer with as many tokens as `LLAMA` has rows."""
    tokens = ["<unk>", "<s>", "</s>", *string.ascii_letters][: LLAMA["vocab_size"]]
    model = tokenizers.models.BPE(
        {token: n for n, token in enumerate(tokens)}, [], unk_token="<unk>"
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model),
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
    ).save_pretrained(folder)


def family(base, folder, experts=2):
    """Save a base and its fine-tunes, and return their paths."""
    models = [base, *(tuned(base, seed + 1) for seed in range(experts))]
    return [saved(model, folder / f"m{number}") for number, model in enumerate(models)]


def tensors_in(folder):
    """What the safetensors library reads from a folder."""
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def config_in(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def loaded(folder):
    """The folder as transformers loads it, with nothing missing or left over."""
    kind = getattr(transformers, config_in(folder)["architectures"][0])
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def command(*arguments, env=None, timeout=120, **options):
    """Run the command line in a process of its own."""
    return subprocess.run(
        [sys.executable, "-m", "weightsmith", *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        timeout=timeout,
        check=False,
        **options,
    )
