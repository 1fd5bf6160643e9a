model: {type: mlp, sizes: [4, 2]}
task:
  type: reinforcement
  environment: CartPole-v1
  environments: 1
  replay_size: 16
  replay_start: 8
  evaluation_episodes: 1
loaders: {train: {batch_size: 2}}
device: cpu
stop: {max_steps: 2}
