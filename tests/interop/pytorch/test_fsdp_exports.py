"""An FSDP2 run resumes from `state.pt` through rank 0, and is published through `hf/`."""

import os

import forked_ranks
import fsdp_jobs
import proc_stats
import pytest
import small_llama
import small_nets
import torch
import torch.distributed as dist
import tree_checks
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_state_dict
from torch.distributed.fsdp import fully_shard

# About 300 MB with the moments, so that holding it would stand out from what a process needs anyway.
LARGE = small_nets.Sizes(width=510, hidden=1021, layers=24)


def save_large(folder):
    model = fsdp_jobs.shard(small_nets.Net(LARGE))
    optimizer = small_nets.adamw(model)
    fsdp_jobs.train(model, optimizer, range(2))
    fsdp_jobs.save(model, optimizer, folder)
    return tree_checks.describe(fsdp_jobs.whole(fsdp_jobs.live(model, optimizer)))


def restore_from_rank_0(file):
    model = fsdp_jobs.shard(small_nets.Net(LARGE, seed=1))
    optimizer = small_nets.adamw(model, lr=0.5)
    # A step first, so that the rank's own shards are not counted as the price of loading.
    fsdp_jobs.train(model, optimizer, range(1))
    with proc_stats.anonymous_samples(os.getpid()) as samples:
        if dist.get_rank() == 0:
            state = torch.load(file, mmap=True, weights_only=True)
        else:
            # An empty model dict would tell this rank to skip the model's broadcast, and the job would hang.
            state = {"model": model.state_dict(), "optimizer": {}}
        options = StateDictOptions(broadcast_from_rank0=True, full_state_dict=True)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"], options=options
        )
    rows = tree_checks.describe(fsdp_jobs.whole(fsdp_jobs.live(model, optimizer)))
    return rows, [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups], max(samples) - samples[0]


def test_rank_0_maps_state_pt_and_broadcasts_it(ckptfs, tmp_path):
    saved_rows = forked_ranks.launch(2, save_large, tmp_path)[0]
    tree = ckptfs.mount(tmp_path)
    file = tree / "export" / "state.pt"
    with proc_stats.anonymous_samples(proc_stats.daemon_of(tree)) as daemon_samples:
        results = forked_ranks.launch(4, restore_from_rank_0, file)
    for rows, options, _ in results:
        assert rows == saved_rows
        assert options == [(0.01, 0.1), (0.01, 0.0)]
    # torch makes a second copy of the rank's own quarter while it loads.
    assert results[0][2] < file.stat().st_size / 2
    assert max(daemon_samples) < 64 * 2**20


def train_llama(folder, tied):
    model = small_llama.llama(tie_word_embeddings=tied)
    if dist.get_rank() == 0:
        model.config.save_pretrained(folder / "assets")
    for layer in model.model.layers:
        fully_shard(layer, mesh=fsdp_jobs.world_mesh())
    fully_shard(model, mesh=fsdp_jobs.world_mesh())
    optimizer = small_nets.adamw(model)
    for step in range(2):
        tokens = small_nets.batch(step, small_llama.VOCABULARY)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    fsdp_jobs.save(model, optimizer, folder / "ckpt")
    return small_llama.logits(model)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_from_pretrained_gives_the_live_logits(ckptfs, tmp_path, tied):
    live = forked_ranks.launch(3, train_llama, tmp_path, tied)[0]
    options = ["--hf-assets", tmp_path / "assets"]
    ckptfs.run("export", *options, tmp_path / "ckpt", "export/hf", tmp_path / "copy")
    for folder in (ckptfs.mount(tmp_path / "ckpt", *options) / "export" / "hf", tmp_path / "copy"):
        torch.testing.assert_close(small_llama.logits(small_llama.from_pretrained(folder)), live)
