# `weightsmith merge` on this file writes the same weights again.
merge_method: dare_ties
models:
- model: /FIXTURES/tuned
  parameters:
    weight:
    - filter: mlp
      value: 0.3
    - filter: '*'
      value: 0.7
- model:
    model:
      path: /FIXTURES/llama
    lora:
      path: /FIXTURES/adapter
  parameters:
    weight: 0.5
parameters:
  density: 0.5
base_model: /FIXTURES/llama
seed: 7
weightsmith:
  format: 1
  version: 0.1.0
