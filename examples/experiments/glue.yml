# Four GLUE tasks on RoBERTa, each with a head of its own. It wants a GPU.
# NOT YET RUN: its keys are checked, but it has not met its data, and its scales are not tuned.
base: FacebookAI/roberta-base
model: {type: sequence_classifier, max_tokens: 128}

variables:                         # GLUE hides its test labels, so its validation split stands in
  splits: {train: train, test: validation}

tasks:
  cola:
    type: classification
    data: {type: huggingface, path: nyu-mll/glue, name: cola, splits: "${variables.splits}"}
    metrics: [matthews]
  sst2:
    type: classification
    data: {type: huggingface, path: nyu-mll/glue, name: sst2, splits: "${variables.splits}"}
  mrpc:
    type: classification
    data: {type: huggingface, path: nyu-mll/glue, name: mrpc, splits: "${variables.splits}"}
    input: [sentence1, sentence2]
    metrics: [binary_f1, accuracy]
  stsb:
    type: regression
    data: {type: huggingface, path: nyu-mll/glue, name: stsb, splits: "${variables.splits}"}
    input: [sentence1, sentence2]
    metrics: [spearman, pearson]

train:
  loaders:
    train: {batch_size: 32, group_by_length: true}
  optimizer: {type: adamw, lr: 2e-5}
  scheduler: {type: linear, warmup_epochs: 0.2}
  gradient_handlers: [{type: clip_norm, max_norm: 1}]
  stop: {max_epochs: 3}

merges:
  average: {merge_method: linear}
  task_arithmetic: {merge_method: task_arithmetic, parameters: {weight: 0.4}}
  ties: {merge_method: ties, parameters: {density: 0.2}}
