"""The families of models that go into GGUF, and what llama.cpp does with each of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from weightsmith.diagnostics.errors import InputError


class HeadRule(Enum):
    """Whether llama.cpp reads an output layer from the file, or uses the embedding as that."""

    OPTIONAL = auto()
    REQUIRED = auto()
    NEVER = auto()


@dataclass(frozen=True)
class Experts:
    """transformers' names for the parts of a mixture, and how llama.cpp weights its experts."""

    block: str
    router: str
    matrices: tuple[str, str, str] | None  # an expert's gate, up and down; none if stored fused
    count_key: str = "num_local_experts"
    width_key: str = "intermediate_size"
    normalises: bool = True  # whether the chosen experts' weights are made to sum to 1


@dataclass(frozen=True)
class GgufFamily:
    model_type: str
    class_name: str
    architecture: str  # llama.cpp's name
    rope_types: tuple[str, ...] = ("linear", "yarn")
    interleaves: bool = False  # RoPE turns neighbouring rows of Q and K, not a head's two halves
    head: HeadRule = HeadRule.OPTIONAL
    has_free_head_dim: bool = True  # otherwise the heads together must be as wide as the model
    bias_keys: tuple[str, ...] = ()  # the config's switches for biases that llama.cpp adds too
    has_qk_norms: bool = False
    is_fused: bool = False  # one matrix for Q, K and V, and one for gate and up
    experts: Experts | None = None
    shared_width_key: str | None = None  # of an MLP that every token passes through
    # Gemma alone: every so-manyth layer sees all tokens, and the others see a window.
    window_period: int = 0
    largest_depth: int = 0  # by which llama.cpp knows the 27B model, whose queries scale otherwise
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys that configs leave out

    @property
    def is_gemma(self) -> bool:
        return self.architecture.startswith("gemma")

    @property
    def is_granite(self) -> bool:
        return self.architecture.startswith("granite")

    def query_scalar(self, layers: int, hidden: int, heads: int, head_dim: int) -> int:
        """Gemma's query_pre_attn_scalar, as llama.cpp assumes it. GGUF has no key for it."""
        if layers == self.largest_depth:
            return max(hidden // heads, 1)
        return head_dim


_LLAMA = GgufFamily(
    "llama",
    "LlamaForCausalLM",
    "llama",
    rope_types=("linear", "yarn", "llama3", "longrope"),
    interleaves=True,
    bias_keys=("attention_bias", "mlp_bias"),
    defaults={"max_position_embeddings": 2048},
)
_MISTRAL = replace(
    _LLAMA,
    model_type="mistral",
    class_name="MistralForCausalLM",
    bias_keys=(),
    defaults={"sliding_window": 4096, "num_key_value_heads": 8},
)
_GRANITE = replace(
    _LLAMA, model_type="granite", class_name="GraniteForCausalLM", architecture="granite"
)
_GRANITE_MOE = replace(
    _GRANITE,
    model_type="granitemoe",
    class_name="GraniteMoeForCausalLM",
    architecture="granitemoe",
    bias_keys=("attention_bias",),
    experts=Experts("block_sparse_moe", "router.layer", None),
)
_QWEN_EXPERTS = Experts(
    "mlp", "gate", ("gate_proj", "up_proj", "down_proj"), "num_experts", "moe_intermediate_size"
)
_GEMMA_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 4096,
}

_TABLE = [
    _LLAMA,
    _MISTRAL,
    replace(_MISTRAL, model_type="ministral", class_name="MinistralForCausalLM"),
    replace(
        _MISTRAL,
        model_type="mixtral",
        class_name="MixtralForCausalLM",
        experts=Experts("block_sparse_moe", "gate", ("w1", "w3", "w2")),
        defaults={"num_key_value_heads": 8},
    ),
    GgufFamily("smollm3", "SmolLM3ForCausalLM", "smollm3", interleaves=True),
    GgufFamily(
        "qwen2",
        "Qwen2ForCausalLM",
        "qwen2",
        has_free_head_dim=False,
        bias_keys=("qkv_bias",),
        defaults={"qkv_bias": True, "sliding_window": 4096},
    ),
    GgufFamily(
        "qwen2_moe",
        "Qwen2MoeForCausalLM",
        "qwen2moe",
        head=HeadRule.REQUIRED,
        has_free_head_dim=False,
        bias_keys=("qkv_bias",),
        experts=replace(_QWEN_EXPERTS, normalises=False),
        shared_width_key="shared_expert_intermediate_size",
        defaults={"qkv_bias": True, "sliding_window": 4096},
    ),
    GgufFamily(
        "qwen3",
        "Qwen3ForCausalLM",
        "qwen3",
        has_qk_norms=True,
        defaults={"head_dim": 128, "sliding_window": 4096},
    ),
    GgufFamily(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        "qwen3moe",
        has_qk_norms=True,
        experts=_QWEN_EXPERTS,
        defaults={"sliding_window": 4096},
    ),
    GgufFamily(
        "gemma2",
        "Gemma2ForCausalLM",
        "gemma2",
        rope_types=(),
        head=HeadRule.NEVER,
        window_period=2,
        largest_depth=46,
        defaults={**_GEMMA_DEFAULTS, "vocab_size": 256_000, "max_position_embeddings": 8192},
    ),
    GgufFamily(
        "gemma3_text",
        "Gemma3ForCausalLM",
        "gemma3",
        rope_types=("linear",),
        has_qk_norms=True,
        window_period=6,
        largest_depth=62,
        defaults={**_GEMMA_DEFAULTS, "vocab_size": 262_208, "max_position_embeddings": 131_072},
    ),
    GgufFamily(
        "phi3",
        "Phi3ForCausalLM",
        "phi3",
        rope_types=("longrope",),
        has_free_head_dim=False,
        is_fused=True,
        defaults={"original_max_position_embeddings": 4096},
    ),
    _GRANITE,
    _GRANITE_MOE,
    replace(
        _GRANITE_MOE,
        model_type="granitemoeshared",
        class_name="GraniteMoeSharedForCausalLM",
        shared_width_key="shared_intermediate_size",
    ),
    # Granite 4, where it has attention in every layer. It may have no experts.
    replace(
        _GRANITE_MOE,
        model_type="granitemoehybrid",
        class_name="GraniteMoeHybridForCausalLM",
        shared_width_key="shared_intermediate_size",
    ),
]
FAMILIES = {family.model_type: family for family in _TABLE}


def family_of(model_type: object) -> GgufFamily:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(
            f"Its model_type is {model_type!r:.60}, and GGUF is written only for "
            f"{', '.join(FAMILIES)} and gemma3. Save it as a folder, which llama.cpp's own "
            "converter may take."
        )
    return FAMILIES[model_type]
