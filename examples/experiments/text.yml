# One sentence encoder for two questions about a docstring of Python's standard library.
# First run: python examples/train/make_data.py
base: sentence-transformers/all-MiniLM-L6-v2
model: {type: text_encoder, max_tokens: 48}

tasks:
  module:                          # which module is it from?
    type: classification
    data: {type: files, path: out/docstrings}
    input: summary
    target: module
  kind:                            # does it describe a class or a function?
    type: classification
    data: {type: files, path: out/docstrings}
    input: summary
    target: kind
    metrics: [f1, accuracy]

train:
  head: frozen_probe
  loaders:
    train: {batch_size: 16, group_by_length: true}
  optimizer: {type: adamw, lr: 1e-4, weight_decay: 0}
  scheduler: {type: linear, warmup_steps: 10}
  gradient_handlers: [{type: clip_norm, max_norm: 1}]
  stop: {max_epochs: 2}

merges:
  average: {merge_method: linear}
  task_arithmetic: {merge_method: task_arithmetic, parameters: {weight: 0.8}}
  ties: {merge_method: ties, parameters: {density: 0.3}}
