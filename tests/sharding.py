"""Four real ranks save one tiny Llama in each of torch's sharded ways: `sharding.py FOLDER`."""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

RANKS = 4


def llama():
    """No length divides by four, and the norms leave the last rank with nothing."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=13,
        hidden_size=6,
        intermediate_size=14,
        num_hidden_layers=1,
        num_attention_heads=3,
        tie_word_embeddings=False,
    )
    model = transformers.LlamaForCausalLM(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    return model


def save_rank_file(state, folder, model):
    """As verl lays out an actor."""
    rank = dist.get_rank()
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(state, folder / f"model_world_size_{RANKS}_rank_{rank}.pt")
    torch.save({"state": {0: torch.ones(2)}}, folder / f"optim_world_size_{RANKS}_rank_{rank}.pt")
    if rank == 0:
        model.config.save_pretrained(folder / "huggingface")


def spread(model, mesh, *placements):
    """Vectors have no second axis, so they are cut along their first."""
    state = {}
    for name, x in model.state_dict().items():
        fitting = [Shard(0) if p.is_shard() and p.dim >= x.ndim else p for p in placements]
        state[name] = distribute_tensor(x, mesh, fitting)
    return state


def save_all(rank, folder, model):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    line = init_device_mesh("cpu", (RANKS,))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))

    sharded = fully_shard(copy.deepcopy(model), mesh=line)
    weights, moments = get_state_dict(sharded, torch.optim.AdamW(sharded.parameters(), lr=0))
    app = {"app": {"model": weights, "optim": moments}, "step": 3}
    dcp.save(app, checkpoint_id=folder / "app")
    titan = {**weights, "optimizer": moments, "train_state": {"step": torch.tensor(3)}}
    dcp.save(titan, checkpoint_id=folder / "titan")
    dcp.save({"model": weights}, checkpoint_id=folder / "trainer/pytorch_model_fsdp_0")
    dcp.save({"optimizer": moments}, checkpoint_id=folder / "trainer/optimizer_0")
    dcp.save(app, checkpoint_id=folder / "uncoordinated", use_collectives=False)
    save_rank_file(sharded.state_dict(), folder / "verl/actor", model)

    tiles = spread(model, square, Shard(0), Shard(1))
    dcp.save({"model": tiles}, checkpoint_id=folder / "tiles")
    kind = SerializationFormat.SAFETENSORS
    writer = dcp.FileSystemWriter(folder / "safetensors", serialization_format=kind)
    dcp.save({"model": tiles, "step": 3}, storage_writer=writer)
    writer = dcp.HuggingFaceStorageWriter(str(folder / "hugging-face"), save_distributed=True)
    dcp.save(tiles, storage_writer=writer)
    save_rank_file(tiles, folder / "rank-tiles", model)
    save_rank_file(spread(model, square, Replicate(), Shard(0)), folder / "rank-hybrid", model)
    save_rank_file(spread(model, square, Shard(0), Shard(0)), folder / "rank-nested", model)
    save_rank_file(model.state_dict(), folder / "rank-copies", model)

    both = copy.deepcopy(model)
    plan = {"up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    parallelize_module(both.model.layers[0].mlp, square["tensor"], plan)
    fully_shard(both, mesh=square["data"])
    save_rank_file(both.state_dict(), folder / "rank-strided", model)

    first = FullyShardedDataParallel(copy.deepcopy(model), device_id=torch.device("cpu"))
    with FullyShardedDataParallel.state_dict_type(first, StateDictType.SHARDED_STATE_DICT):
        state = first.state_dict()
    save_rank_file(state, folder / "rank-sharded-tensors", model)
    dcp.save({"model": state}, checkpoint_id=folder / "sharded-tensors")

    wrapped = copy.deepcopy(model)
    wrapped.model.layers[0] = checkpoint_wrapper(wrapped.model.layers[0])
    named = {f"_orig_mod.{name}": x.data for name, x in wrapped.named_parameters()}
    dcp.save({"model": named}, checkpoint_id=folder / "wrapped")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    out, whole = Path(sys.argv[1]).absolute(), llama()
    whole.save_pretrained(out / "whole")
    # Forked, so that torch and transformers are imported once.
    torch.multiprocessing.start_processes(save_all, (out, whole), RANKS, start_method="fork")
