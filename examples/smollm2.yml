# Most of the way from a base model to its chat version.
merge_method: slerp
base_model: HuggingFaceTB/SmolLM2-135M-Instruct  # gives the config, tokenizer and chat template
models:
  - model: HuggingFaceTB/SmolLM2-135M
parameters:
  t: 0.2
