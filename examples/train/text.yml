# Which module of Python's standard library is this docstring from?
# First run: python examples/train/make_data.py
model:
  type: text_encoder
  path: sentence-transformers/all-MiniLM-L6-v2
  max_tokens: 48
task:
  type: classification
  data: {type: files, path: out/docstrings}
  input: summary
  target: module
loaders:
  train: {batch_size: 16, group_by_length: true}
  valid: {batch_size_multiplier: 4}
optimizer:
  type: adamw
  lr: 1e-4
  groups:
    - {match: "head.*", lr: 3e-3}
scheduler: {type: linear, warmup_steps: 10}
gradient_handlers: [{type: clip_norm, max_norm: 1}]
stop: {max_epochs: 3}
evaluate: {at_start: true}
