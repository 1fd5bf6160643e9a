# DINOv2, pretrained on photographs, learns handwritten digits.
model:
  type: image_classifier
  path: facebook/dinov2-small
  processor:                       # 56 pixels and not 224, so that a CPU will do
    size: {shortest_edge: 56}
    crop_size: {height: 56, width: 56}
task:
  type: classification
  data: {type: digits, images: true}    # for your own: {type: image_folder, path: photos}
  transforms:
    - {type: resize, size: 56}
    - {type: random_rotation, degrees: 10}
loaders:
  train: {batch_size: 16}
optimizer:
  type: adamw
  lr: 2e-5
  groups:
    - {match: "classifier.*", lr: 1e-3}
scheduler: {type: cosine, warmup_steps: 10}
gradient_handlers: [{type: clip_norm, max_norm: 1}]
stop: {max_epochs: 2}
evaluate: {at_start: true}
