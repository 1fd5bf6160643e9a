model: {type: mlp, sizes: [2, 3, 2]}
task: {type: classification, data: {type: files, path: data/points}}
loaders: {train: {batch_size: 2}}
optimizer: {type: adamw, lr: 0.05, wrappers: [lookahead]}
scheduler: {type: cosine, warmup_steps: 1, schedule_steps: 10}
hooks: [{type: early_stopping, patience: 5}]
log: {every_steps: 2}
checkpoint: {every_steps: 4}
device: cpu
stop: {max_steps: 6}
