# A small MLP on scikit-learn's digits. It takes seconds, and needs no download.
model: {type: mlp, sizes: [64, 128, 10], dropout: 0.1}
task:
  type: classification
  data: {type: digits}
  transforms: [{type: gaussian_noise, std: 0.05}]
optimizer: {type: adamw, lr: 3e-3}
scheduler: {type: cosine, warmup_epochs: 0.5}
stop: {max_epochs: 20}
