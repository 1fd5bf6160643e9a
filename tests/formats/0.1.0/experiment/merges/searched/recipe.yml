# It used validation data to choose by; no test data.
# In its experiment, this entry under `merges` makes it again:
#   merge_method: task_arithmetic
#   models:
#   - mood
#   - animal
#   base_model: base
#   parameters:
#     lambda: 0.6
# `weightsmith merge` on this file writes the same weights again.
merge_method: task_arithmetic
models:
- model: /FIXTURES/experiment/experts/mood/model
- model: /FIXTURES/experiment/experts/animal/model
parameters:
  weight: 1.0
  lambda: 0.6
base_model: /FIXTURES/bert
seed: 0
weightsmith:
  format: 1
  version: 0.1.0
