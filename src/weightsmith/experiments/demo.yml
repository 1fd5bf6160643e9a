# A small network learns clean handwritten digits. Three experts each learn one distortion of them,
# and are merged into one model that copes with all three. It needs no download.
# Copy this file, change it, and run:  weightsmith run demo.yml --out out/mine
name: Distorted digits
seed: 0
model: {type: mlp, sizes: [64, 512, 512, 10]}

pretrain:                          # for a model that you have, write `base: PATH` instead
  type: classification
  data: {type: digits}
  train:
    optimizer: {lr: 2e-3}
    stop: {max_epochs: 15}

tasks:                             # for your own data: {type: files, path: FOLDER}
  tilted:
    type: classification
    data: {type: digits, distortions: [{type: rotate, degrees: 30}]}
  shifted:
    type: classification
    data: {type: digits, distortions: [{type: shift, right: 1}]}
  lowered:
    type: classification
    data: {type: digits, distortions: [{type: shift, down: 1}]}

train:                             # a training config's keys
  optimizer: {type: adamw, lr: 5e-4}
  scheduler: {type: cosine, warmup_steps: 10}
  stop: {max_epochs: 8}

merges:                            # a recipe's keys; all scales are chosen on validation data
  average: {merge_method: linear}
  task_arithmetic: {merge_method: task_arithmetic, parameters: {weight: 0.5}}
  ties: {merge_method: ties, parameters: {density: 0.5, lambda: 0.8}}
  dare_ties: {merge_method: dare_ties, parameters: {density: 0.5, weight: 0.5}}
  model_stock: {merge_method: model_stock}
  iso_c: {merge_method: iso_c, search: {lambda: {low: 0.5, high: 3}}}
  tsv: {merge_method: tsv, search: {lambda: {low: 0.3, high: 1.8}}}
  regmean: {merge_method: regmean}   # uses training inputs, without their labels
  auto: {merge_method: auto, tuning: {seconds: 20}}
