merge_method: dare_ties
base_model: llama
models:
  - {model: tuned, parameters: {weight: [{filter: mlp, value: 0.3}, {value: 0.7}]}}
  - {model: llama+adapter, parameters: {weight: 0.5}}
parameters: {density: 0.5}
seed: 7
