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
