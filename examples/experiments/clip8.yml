# The eight-task CLIP ViT-B/32 benchmark, with the experts that FusionBench (Tang et al. 2024)
# published. Nothing is trained, and the heads are zero-shot. It wants a GPU.
# NOT YET RUN: its keys are checked, but it has not met these models and data sets.
# Each task has one prompt here. The experts were trained with several of OpenAI's, so list those
# as `prompts` to compare with published scores.
base: openai/clip-vit-base-patch32
model: {type: clip_vision}

tasks:
  sun397:
    type: classification
    expert: tanganke/clip-vit-base-patch32_sun397
    data: {type: huggingface, path: tanganke/sun397, splits: {test: test}}
    prompts: ["a photo of a {}."]
  stanford-cars:
    type: classification
    expert: tanganke/clip-vit-base-patch32_stanford-cars
    data: {type: huggingface, path: tanganke/stanford_cars, splits: {test: test}}
    prompts: ["a photo of a {}, a kind of car."]
  resisc45:
    type: classification
    expert: tanganke/clip-vit-base-patch32_resisc45
    data: {type: huggingface, path: tanganke/resisc45, splits: {test: test}}
    prompts: ["an aerial image of {}."]
  eurosat:
    type: classification
    expert: tanganke/clip-vit-base-patch32_eurosat
    data: {type: huggingface, path: tanganke/eurosat, splits: {test: test}}
    prompts: ["a satellite image of {}."]
  svhn:
    type: classification
    expert: tanganke/clip-vit-base-patch32_svhn
    data: {type: huggingface, path: ufldl-stanford/svhn, name: cropped_digits, splits: {test: test}}
    prompts: ["a photo of the house number {}."]
  gtsrb:
    type: classification
    expert: tanganke/clip-vit-base-patch32_gtsrb
    data: {type: huggingface, path: tanganke/gtsrb, splits: {test: test}}
    prompts: ["a close photo of a traffic sign: {}."]
  mnist:
    type: classification
    expert: tanganke/clip-vit-base-patch32_mnist
    data: {type: huggingface, path: ylecun/mnist, splits: {test: test}}
    prompts: ["an image of the handwritten digit {}."]
  dtd:
    type: classification
    expert: tanganke/clip-vit-base-patch32_dtd
    data: {type: huggingface, path: tanganke/dtd, splits: {test: test}}
    prompts: ["a photo of a {} texture."]

merges:
  average: {merge_method: linear}
  task_arithmetic: {merge_method: task_arithmetic, parameters: {weight: 0.3}}
  ties: {merge_method: ties, parameters: {density: 0.2, normalize: false, lambda: 0.3}}
