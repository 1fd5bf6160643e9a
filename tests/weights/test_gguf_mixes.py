"""The type of each tensor, against `llama-quantize`, which looks only at names and widths."""

import struct

import gguf
import numpy as np
import pytest

import llama_cpp
from weightsmith.diagnostics.errors import InputError
from weightsmith.runtime.fs.files import LocalFile
from weightsmith.weights.gguf.blocks import BlockType
from weightsmith.weights.gguf.container import read_container
from weightsmith.weights.gguf.mixes import Mix, parse_mix, tensor_types
from weightsmith.weights.tensor.dtypes import DType


def skeleton(path, family, layers, width=256, inner=512, experts=0, kv_heads=2, tied=False):
    """A file with a model's settings and names, whose matrices have only two rows."""
    shapes = {"token_embd": (2, width), "output_norm": (width,)}
    if not tied:
        shapes["output"] = (2, width)
    roles = {"attn_norm": (width,), "attn_output": (2, width)}
    for role in ["attn_qkv"] if family == "phi3" else ["attn_q", "attn_k", "attn_v"]:
        roles[role] = (2, width)
    if experts:
        roles["ffn_gate_inp"] = (experts, width)
        roles |= {"ffn_up_exps": (experts, 2, width), "ffn_down_exps": (experts, 2, inner)}
    else:
        roles |= {"ffn_gate": (2, width), "ffn_up": (2, width), "ffn_down": (2, inner)}
    if family == "qwen2moe":
        roles |= {"ffn_gate_inp_shexp": (1, width), "ffn_down_shexp": (2, inner)}
    shapes |= {f"blk.{i}.{role}": shape for i in range(layers) for role, shape in roles.items()}
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
    shapes["blk.0.attn_output.bias"] = (width,)

    writer = gguf.GGUFWriter(path, family)
    writer.add_block_count(layers)
    writer.add_context_length(64)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(4)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_logit_scale(1.0)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
    for name, shape in shapes.items():
        writer.add_tensor(name, np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return shapes


def assert_same_types(folder, shapes, mix, imatrix=None):
    out = llama_cpp.quantize(folder / "in.gguf", folder / "out.gguf", mix.name, imatrix)
    theirs = read_container(LocalFile(out))
    expected = {name: BlockType.of_code(info.code) for name, info in theirs.tensors.items()}
    assert tensor_types(mix, shapes, theirs.metadata, imatrix and shapes) == expected
    assert mix.file_type == theirs.metadata["general.file_type"]


MODELS = {
    **{f"{layers} layers": ("llama", layers) for layers in (1, 2, 7, 22, 30)},
    "70b": ("llama", 80),
    "65b": ("llama", 80, 256, 256, 0, 4),
    "qwen2 72b": ("qwen2", 80, 256, 256, 0, 4),
    "deep qwen3": ("qwen3", 80),
    "deep mixture": ("llama", 80, 256, 256, 4),
    "narrow": ("llama", 9, 96, 256),
    "narrow and tied": ("qwen2", 9, 96, 160, 0, 2, True),
    "tied": ("gemma3", 10, 256, 96, 0, 1, True),
    "gemma2": ("gemma2", 5),
    "granite": ("granite", 5),
    "phi3": ("phi3", 12),
    "mixtral": ("llama", 9, 256, 256, 8),
    "narrow mixtral": ("llama", 9, 64, 96, 8),
    "qwen2moe": ("qwen2moe", 12, 256, 352, 6),
    "qwen3moe": ("qwen3moe", 9, 256, 256, 8),
}


@pytest.mark.parametrize("model", MODELS)
def test_the_mixes_choose_as_llama_quantize_does(model, tmp_path):
    shapes = skeleton(tmp_path / "in.gguf", *MODELS[model])
    mixes = [Mix.Q4_K_M, Mix.Q5_K_M]
    if model in ("7 layers", "narrow and tied", "mixtral"):
        mixes = list(Mix)
    for mix in mixes:
        assert_same_types(tmp_path, shapes, mix)


@pytest.mark.parametrize("mix", [Mix.Q4_0, Mix.Q4_K_M], ids=str)
def test_an_importance_matrix_changes_the_choice_as_in_llama_quantize(mix, tmp_path):
    shapes = skeleton(tmp_path / "in.gguf", "llama", 17)
    name = b"blk.0.attn_q.weight"
    entry = struct.pack(f"<ii{len(name)}sii", 1, len(name), name, 1, 256)
    (tmp_path / "imatrix.dat").write_bytes(entry + np.ones(256, np.float32).tobytes())
    assert_same_types(tmp_path, shapes, mix, tmp_path / "imatrix.dat")


def test_rows_that_fill_no_block_are_float16(tmp_path):
    shapes = skeleton(tmp_path / "in.gguf", "llama", 3, inner=176)
    assert_same_types(tmp_path, shapes, Mix.Q4_K_M)
    for mix in Mix.Q4_0, Mix.Q8_0:  # where llama-quantize gives up
        assert tensor_types(mix, shapes, {})["blk.1.ffn_down.weight"] is BlockType.F16


def test_a_mix_is_named_in_any_case_or_follows_the_model():
    assert parse_mix(" q4_k_m", DType.float16) is Mix.Q4_K_M
    assert parse_mix("Q5_K", DType.float16) is Mix.Q5_K_M
    dtypes = DType.float16, DType.bfloat16, DType.float32, DType.float64
    assert [parse_mix(None, x) for x in dtypes] == [Mix.F16, Mix.BF16, Mix.F32, Mix.F32]
    with pytest.raises(InputError, match=r"as 'q4km'\. Did you mean 'Q4_K_M'\? The types are F32"):
        parse_mix("q4km", None)
