# It used up to 8 training inputs of each task, without their labels; no test data.
# In its experiment, this entry under `merges` makes it again:
#   merge_method: fisher
#   models:
#   - mood
#   - animal
#   base_model: base
#   calibration:
#     samples: 8
#     batch_size: 16
# `weightsmith merge` on this file writes the same weights again.
merge_method: fisher
models:
- model: /FIXTURES/experiment/experts/mood/model
  statistics: /FIXTURES/experiment/statistics/mood-fisher-cfc5ae4c
- model: /FIXTURES/experiment/experts/animal/model
  statistics: /FIXTURES/experiment/statistics/animal-fisher-bb957d25
parameters:
  weight: 1.0
base_model: /FIXTURES/bert
seed: 0
weightsmith:
  format: 1
  version: 0.1.0
