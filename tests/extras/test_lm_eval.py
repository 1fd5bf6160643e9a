import json

import lm_eval
import pytest

import families
import tiny
import weightsmith as ws

TASK = """\
task: first_letter
dataset_path: json
dataset_kwargs: {{data_files: {{test: {file}}}}}
test_split: test
output_type: multiple_choice
doc_to_text: word
doc_to_choice: [a, bc, def]
doc_to_target: label
metric_list:
  - {{metric: acc, aggregation: mean, higher_is_better: true}}
  - {{metric: acc_norm, aggregation: mean, higher_is_better: true}}
"""


def test_a_lazy_merge_scores_as_lm_eval_scores_its_folder(real, tmp_path):
    rows = [{"word": word, "label": len(word) % 3} for word in families.words(40)]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "task.yaml").write_text(TASK.format(file=file))
    task = {
        "type": "lm_eval",
        "name": "first_letter",
        "include_path": tmp_path,
        "metric": "acc_norm",
    }
    pool = ws.ModelPool(real["llama"], {"letters": tiny.tuned(tiny.loaded(real["llama"]), 1, 0.5)})
    merged = pool.base + 0.5 * (pool["letters"] - pool.base)
    results = ws.TaskPool({"letters": task}, pool).evaluate({"merged": merged})

    expected = lm_eval.simple_evaluate(
        "hf",
        {"pretrained": str(merged.save(tmp_path / "merged"))},
        ["first_letter"],
        task_manager=lm_eval.tasks.TaskManager(include_path=str(tmp_path), include_defaults=False),
        device="cpu",
    )["results"]["first_letter"]
    row = results["merged"]
    assert row.metrics["letters"] == {
        name: expected[f"{name},none"] for name in ("acc", "acc_norm")
    }
    assert row.interval[0] < row.mean == expected["acc_norm,none"] < row.interval[1]
    with pytest.raises(ws.InputError, match="Did you mean 'hellaswag'"):
        ws.TaskPool({"a": {"type": "lm_eval", "name": "helaswag"}}, pool)
