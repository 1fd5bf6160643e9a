# SmolLM2 learns to write the first line of a docstring, in a LoRA adapter.
# First run: python examples/train/make_data.py
model:
  type: causal_lm
  path: HuggingFaceTB/SmolLM2-135M
  max_tokens: 128
  lora: {rank: 8}
task:
  type: causal_lm
  data: {type: files, path: out/docstrings}
  input: question
  target: summary
loaders:
  train: {batch_size: 16, micro_batch_size: 8, group_by_length: true}
optimizer: {type: adamw, lr: 1e-3, weight_decay: 0}
scheduler: {type: cosine, warmup_steps: 4}
gradient_handlers: [{type: skip_nonfinite}, {type: clip_norm, max_norm: 1}]
stop: {max_steps: 40}
evaluate: {at_start: true, every_steps: 20}
