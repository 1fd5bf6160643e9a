"""Print docs/methods.md, from the methods' own docstrings and fields."""

import inspect

from weightsmith.merging.methods import METHODS

HEAD = """\
# Methods

<!-- Made by `make docs` from src/weightsmith/merging/methods. Edit it there. -->

`B` is the base's tensor, `Xᵢ` a model's, `Dᵢ = Xᵢ - B` its delta and `wᵢ` its weight. A method
works on one tensor at a time unless it says otherwise. Random draws depend only on the seed, the
tensor's name, the model's place in the list and the element's position.
[Recipes](recipes.md#parameters) explains how to set a parameter for each model, layer or tensor.
"""


def reference() -> str:
    lines = [HEAD, "| Method | Inputs |", "|---|---|"]
    lines += [f"| [`{name}`](#{name}) | {METHODS[name].needs()} |" for name in METHODS]
    for name in METHODS:
        method = METHODS[name]
        lines += ["", f"## {name}", "", inspect.cleandoc(method.__doc__)]
        if method.model_fields:
            lines += ["", "| Parameter | Set for | Default | Meaning |", "|---|---|---|---|"]
        fields = zip(method.key_names(), method.model_fields.values(), strict=True)
        for key, field in sorted(fields, key=lambda item: not method.is_per_model(item[0])):
            each = method.is_per_model(key)
            default = "required"
            if not field.is_required():
                default = f"`{str(field.default[0] if each else field.default).lower()}`"
            owner = "each model" if each else "all"
            lines.append(f"| `{key}` | {owner} | {default} | {field.description} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
