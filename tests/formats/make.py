"""Store a small file of each format in a new folder, named after this version. See README.md."""

import contextlib
import io
import json
import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

import tokenizers
import torch
import transformers

import weightsmith as ws
from weightsmith.cli import main as command

PLACE = b"/FIXTURES"  # stands for the folder, wherever a file has an absolute path
OF_THE_HOST = re.compile(rb'("cores_key": ?)\d+')  # a checksum of its name
LEFT_OUT = shutil.ignore_patterns("report.html", "trace.json", "README.md")
TEXTS = ["good cat", "bad cat", "good dog", "bad dog"]
CONFIGS = {
    "train.yml": """\
model: {type: mlp, sizes: [2, 3, 2]}
task: {type: classification, data: {type: files, path: data/points}}
loaders: {train: {batch_size: 2}}
optimizer: {type: adamw, lr: 0.05, wrappers: [lookahead]}
scheduler: {type: cosine, warmup_steps: 1, schedule_steps: 10}
hooks: [{type: early_stopping, patience: 5}]
log: {every_steps: 2}
checkpoint: {every_steps: 4}
device: cpu
stop: {max_steps: 6}
""",
    "lora.yml": """\
model: {type: causal_lm, path: llama, lora: {rank: 1, targets: [v_proj]}}
task: {type: causal_lm, data: {type: files, path: data/mood/train.jsonl}}
loaders: {train: {batch_size: 2}}
optimizer: {type: sgd, lr: 0.5, momentum: 0.9}
device: cpu
stop: {max_steps: 2}
""",
    "cartpole.yml": """\
model: {type: mlp, sizes: [4, 2]}
task:
  type: reinforcement
  environment: CartPole-v1
  environments: 1
  replay_size: 16
  replay_start: 8
  evaluation_episodes: 1
loaders: {train: {batch_size: 2}}
device: cpu
stop: {max_steps: 2}
""",
    "experiment.yml": """\
base: bert
model: {type: text_encoder, max_tokens: 4}
tasks:
  mood: {type: classification, data: {type: files, path: data/mood}}
  animal: {type: classification, data: {type: files, path: data/animal}}
train: {head: frozen_probe, optimizer: {type: sgd, lr: 0.1}, stop: {max_steps: 2}, device: cpu}
merges:
  fisher: {merge_method: fisher, calibration: {samples: 8}}
  regmean: {merge_method: regmean, calibration: {samples: 8}}
  searched: {merge_method: task_arithmetic, search: {lambda: [0.3, 0.6]}}
evaluate: {resamples: 20, device: cpu}
""",
    "merge.yml": """\
merge_method: dare_ties
base_model: llama
models:
  - {model: tuned, parameters: {weight: [{filter: mlp, value: 0.3}, {value: 0.7}]}}
  - {model: llama+adapter, parameters: {weight: 0.5}}
parameters: {density: 0.5}
seed: 7
""",
}


def write_data():
    rows = {
        "points": [{"x": n / 4 - 1, "y": n * 3 % 8 / 8, "label": n // 4} for n in range(8)],
        "mood": [{"text": text, "label": text.split()[0]} for text in TEXTS * 2],
        "animal": [{"text": text, "label": text.split()[1]} for text in TEXTS * 2],
    }
    for name, own in rows.items():
        Path("data", name).mkdir(parents=True)
        for split in "train", "valid", "test":
            lines = "".join(f"{json.dumps(row)}\n" for row in own)
            Path("data", name, f"{split}.jsonl").write_text(lines)


def write_models():
    words = ["<pad>", "</s>", "good", "bad", "cat", "dog"]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>"
    )
    sizes = {
        "vocab_size": len(words),
        "hidden_size": 4,
        "intermediate_size": 4,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": 4,
        "initializer_range": 0.5,
    }
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained("bert")
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, eos_token_id=1))
    llama.save_pretrained("llama")
    with torch.no_grad():
        layer = llama.model.layers[0]
        for linear in layer.self_attn.v_proj, layer.mlp.up_proj:
            linear.weight += torch.randn(4, 1) @ torch.randn(1, 4) / 10
        llama.model.norm.weight += 0.25
    llama.save_pretrained("tuned")
    for name in "bert", "llama", "tuned":
        tokenizer.save_pretrained(name)


def write_profile():
    def slow(samples):
        time.sleep(0.05)
        return samples

    with ws.Profiler("slow") as profiler:
        for _ in profiler.loader(torch.utils.data.DataLoader(range(40), collate_fn=slow)):
            with ws.span("forward"):
                time.sleep(0.005)
    profiler.save("profile.json")


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert command(arguments) == 0
    return output.getvalue()


def write_all():
    write_data()
    write_models()
    for name, text in CONFIGS.items():
        Path(name).write_text(text)

    # Each run stops early. `unbroken/` has the weights of one that went on, for a resume to match.
    for name, steps in {"train": 10, "lora": 4, "cartpole": 4}.items():
        ws.train(f"{name}.yml", out=f"runs/{name}", quiet=True)
        with tempfile.TemporaryDirectory() as out:
            ws.train(f"{name}.yml", f"stop.max_steps={steps}", out=out, quiet=True)
            Path("unbroken").mkdir(exist_ok=True)
            shutil.copy(next(Path(out).glob("model/*.safetensors")), f"unbroken/{name}.safetensors")

    ws.extract_lora("tuned", "llama", rank=1).save("adapter")
    ws.merge("merge.yml").save("merged")
    shared = torch.tensor([1.0, 2.0])
    ws.load({"first": shared, "second": shared}).save("tied")
    Path("inspect.json").write_text(
        printed("inspect", "tuned", "merged", "--base", "llama", "--json")
    )
    write_profile()

    ws.run("experiment.yml", out="experiment", quiet=True)
    # Of the cache, only the records of training serve a later version.
    for file in Path("experiment/.cache-of-weightsmith").iterdir():
        if b'"verdict"' not in file.read_bytes():
            file.unlink()


def store(source, out):
    shutil.copytree(source, out, ignore=LEFT_OUT)
    for file in filter(Path.is_file, out.rglob("*")):
        if file.suffix in (".json", ".yml", ".csv") and file.name != "manifest.json":
            data = file.read_bytes().replace(bytes(source), PLACE)
            file.write_bytes(OF_THE_HOST.sub(rb"\g<1>0", data))
        if bytes(source) in file.read_bytes():
            sys.exit(f"{file} has a path of this machine, which cannot be replaced there.")


if __name__ == "__main__":
    if (out := Path(__file__).resolve().with_name(ws.__version__)).exists():
        sys.exit(f"{out} exists, and is never made again. Raise the version first.")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(os.path.realpath(folder)):
        write_all()
        store(Path.cwd(), out)
