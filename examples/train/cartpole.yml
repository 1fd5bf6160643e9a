# Double DQN balances the pole. Gymnasium counts a mean return of 475 as solved.
model: {type: mlp, sizes: [4, 128, 128, 2]}
task:
  type: reinforcement
  environment: CartPole-v1
  horizon: 20
  exploration_steps: 1000
  target_every_steps: 50
  solved_at: 485
loaders:
  train: {batch_size: 128}
optimizer: {type: adam, lr: 1e-3}
gradient_handlers: [{type: clip_norm, max_norm: 10}]
stop: {max_steps: 30000}
evaluate: {every_steps: 250}
checkpoint: {export: best}
log: {every_steps: 100}
