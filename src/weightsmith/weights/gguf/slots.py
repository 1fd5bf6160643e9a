"""Each tensor of a GGUF model: its name, its shape, and how it follows from transformers' own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from weightsmith.weights.gguf.settings import Settings
from weightsmith.weights.tensor.lazy import Shape

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
EMBEDDING_SOURCE, HEAD_SOURCE = "model.embed_tokens.weight", "lm_head.weight"
GATE, UP = 0, 1  # the halves of a matrix that holds both


@dataclass(frozen=True)
class TensorSlot:
    name: str
    source: str  # transformers' name, with {} for the number where each expert has a tensor
    shape: Shape
    half: int | None = None  # of the source's rows
    head_dim: int = 0  # if the halves of each head's rows are interleaved
    shift: float = 0  # is added to each value,
    scale: float = 1  # and the sum is multiplied by this

    @property
    def is_stack(self) -> bool:
        return "{}" in self.source

    @property
    def sources(self) -> list[str]:
        if self.is_stack:
            return [self.source.format(number) for number in range(self.shape[0])]
        return [self.source]

    @property
    def source_shape(self) -> Shape:
        if self.is_stack:
            return self.shape[1:]
        if self.half is not None:
            return (*self.shape[:-2], 2 * self.shape[-2], self.shape[-1])
        if self.name.endswith("ffn_gate_inp_shexp.weight"):
            return (1, *self.shape)
        return self.shape


def slots_of(settings: Settings, has_head: bool, fused_experts: bool = False) -> list[TensorSlot]:
    """In the order of the file. `fused_experts` are those of a live model of transformers 5."""
    sizes = settings.sizes
    slots = [TensorSlot(EMBEDDING, EMBEDDING_SOURCE, (sizes.vocabulary, sizes.hidden))]
    layer = [*_attention(settings), *_layer_norms(settings), *_mlp(settings, fused_experts)]
    for number in range(sizes.layers):
        for slot in layer:
            name, source = f"blk.{number}.{slot.name}", f"model.layers.{number}.{slot.source}"
            slots.append(replace(slot, name=name, source=source))
    slots.append(_norm(settings, "output_norm", "model.norm", sizes.hidden))
    if has_head:
        slots.append(TensorSlot(HEAD, HEAD_SOURCE, (sizes.vocabulary, sizes.hidden)))
    return slots


def _norm(settings: Settings, name: str, source: str, width: int) -> TensorSlot:
    # Gemma stores how far a norm's weight is from one, and llama.cpp expects the weight.
    shift = 1 if settings.family.is_gemma else 0
    return TensorSlot(f"{name}.weight", f"{source}.weight", (width,), shift=shift)


def _linear(
    name: str, source: str, shape: Shape, has_bias: bool = False, head_dim: int = 0
) -> Iterator[TensorSlot]:
    yield TensorSlot(f"{name}.weight", f"{source}.weight", shape, head_dim=head_dim)
    if has_bias:
        yield TensorSlot(f"{name}.bias", f"{source}.bias", shape[:1], head_dim=head_dim)


def _layer_norms(settings: Settings) -> Iterator[TensorSlot]:
    sources = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    if settings.family.is_gemma:
        sources["ffn_norm"] = "pre_feedforward_layernorm"
        sources["post_attention_norm"] = "post_attention_layernorm"
        sources["post_ffw_norm"] = "post_feedforward_layernorm"
    for name, source in sources.items():
        yield _norm(settings, name, source, settings.sizes.hidden)


def _attention(settings: Settings) -> Iterator[TensorSlot]:
    family, sizes = settings.family, settings.sizes
    queries, keys = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
    has_bias = "attention_bias" in settings.biases
    yield from _linear("attn_output", "self_attn.o_proj", (sizes.hidden, queries), has_bias)
    if family.is_fused:
        yield from _linear("attn_qkv", "self_attn.qkv_proj", (queries + 2 * keys, sizes.hidden))
        return

    has_bias = has_bias or "qkv_bias" in settings.biases
    turned = sizes.head_dim if family.interleaves else 0
    query = [*_linear("attn_q", "self_attn.q_proj", (queries, sizes.hidden), has_bias, turned)]
    yield from _linear("attn_k", "self_attn.k_proj", (keys, sizes.hidden), has_bias, turned)
    yield from _linear("attn_v", "self_attn.v_proj", (keys, sizes.hidden), has_bias)
    if family.has_qk_norms:
        yield from query
        yield _norm(settings, "attn_k_norm", "self_attn.k_norm", sizes.head_dim)
        query = [_norm(settings, "attn_q_norm", "self_attn.q_norm", sizes.head_dim)]
    for slot in query:  # the last step that makes the queries
        yield replace(slot, scale=settings.query_scale)


def _mlp(settings: Settings, fused_experts: bool) -> Iterator[TensorSlot]:
    family, sizes = settings.family, settings.sizes
    if family.is_fused:
        yield from _linear("ffn_up", "mlp.gate_up_proj", (2 * sizes.mlp, sizes.hidden))
        yield from _linear("ffn_down", "mlp.down_proj", (sizes.hidden, sizes.mlp))
    elif family.experts is None:
        yield from _gated("", "mlp", (sizes.mlp, sizes.hidden), "mlp_bias" in settings.biases)
    elif not sizes.experts:
        yield from _granite_mlp("", "shared_mlp", (sizes.mlp, sizes.hidden))
    else:
        yield from _experts(settings, fused_experts)
        shared = sizes.shared_mlp, sizes.hidden
        if sizes.shared_mlp and family.is_granite:
            yield from _granite_mlp("_shexp", "shared_mlp", shared)
        elif sizes.shared_mlp:
            yield from _gated("_shexp", "mlp.shared_expert", shared)
            yield from _linear("ffn_gate_inp_shexp", "mlp.shared_expert_gate", (sizes.hidden,))


def _experts(settings: Settings, is_fused: bool) -> Iterator[TensorSlot]:
    experts, sizes = settings.family.experts, settings.sizes
    assert experts is not None
    block, shape = experts.block, (sizes.experts, sizes.mlp, sizes.hidden)
    router = f"{block}.{experts.router}"
    if is_fused:
        block = "block_sparse_moe" if settings.family.is_granite else "mlp"
        router = f"{block}.{experts.router.removesuffix('.layer')}"
    yield from _linear("ffn_gate_inp", router, (sizes.experts, sizes.hidden))
    if is_fused:
        sources = f"{block}.experts.gate_up_proj", f"{block}.experts.down_proj"
        yield from _halved("_exps", *sources, shape)
    elif experts.matrices is None:
        yield from _granite_mlp("_exps", block, shape)
    else:
        gate, up, down = (f"{block}.experts.{{}}.{name}" for name in experts.matrices)
        yield from _linear("ffn_gate_exps", gate, shape)
        yield from _linear("ffn_up_exps", up, shape)
        yield from _linear("ffn_down_exps", down, _transposed(shape))


def _gated(ending: str, module: str, shape: Shape, has_bias: bool = False) -> Iterator[TensorSlot]:
    yield from _linear(f"ffn_gate{ending}", f"{module}.gate_proj", shape, has_bias)
    yield from _linear(f"ffn_up{ending}", f"{module}.up_proj", shape, has_bias)
    yield from _linear(f"ffn_down{ending}", f"{module}.down_proj", _transposed(shape), has_bias)


def _granite_mlp(ending: str, module: str, shape: Shape) -> Iterator[TensorSlot]:
    return _halved(ending, f"{module}.input_linear.weight", f"{module}.output_linear.weight", shape)


def _halved(ending: str, gate_and_up: str, down: str, shape: Shape) -> Iterator[TensorSlot]:
    yield TensorSlot(f"ffn_gate{ending}.weight", gate_and_up, shape, half=GATE)
    yield TensorSlot(f"ffn_up{ending}.weight", gate_and_up, shape, half=UP)
    yield TensorSlot(f"ffn_down{ending}.weight", down, _transposed(shape))


def _transposed(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])
