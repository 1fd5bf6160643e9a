model: {type: causal_lm, path: llama, lora: {rank: 1, targets: [v_proj]}}
task: {type: causal_lm, data: {type: files, path: data/mood/train.jsonl}}
loaders: {train: {batch_size: 2}}
optimizer: {type: sgd, lr: 0.5, momentum: 0.9}
device: cpu
stop: {max_steps: 2}
