"""A torch_xla checkpoint that lacks state is primed and restored, with each state cut as its parameter is."""

import cases
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch_xla
import xla_fixtures as job
from torch_xla.experimental.distributed_checkpoint import SPMDLoadPlanner, SPMDSavePlanner, prime_optimizer

# Case: the steps taken before the save, during which up.weight is frozen.
CASES = {"before-the-first-step": range(0), "one-layer-frozen": range(2)}
AFTER = range(2, 4)


def digests(tensors):
    return {path: cases.digest(tensor) for path, tensor in tensors.items()}


def fresh_state(model):
    tensors = {}
    for name, parameter in model.named_parameters():
        tensors[f"optim/{name}/step"] = torch.zeros(())
        tensors |= {f"optim/{name}/{key}": torch.zeros(parameter.shape) for key in ("exp_avg", "exp_avg_sq")}
    return tensors


def save(folder, steps):
    model, optimizer = job.build(job.start_runtime())
    model.up.requires_grad_(False)
    job.train(model, optimizer, steps)
    model.up.requires_grad_(True)
    dcp.save(job.state_dict(model, optimizer), checkpoint_id=folder / "ckpt", planner=SPMDSavePlanner())
    (folder / "names.txt").write_text("".join(f"{name}\n" for name, _ in model.named_parameters()))
    torch.save(fresh_state(model) | job.live_tensors(model, optimizer), folder / "primed.pt")
    job.train(model, optimizer, AFTER)
    torch.save(job.live_tensors(model, optimizer), folder / "unbroken.pt")


def load(model, optimizer, folder):
    state = job.state_dict(model, optimizer)
    dcp.load(state, checkpoint_id=folder, planner=SPMDLoadPlanner())
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optim"])


def resume(folder, export):
    model, optimizer = job.build(job.start_runtime())
    prime_optimizer(optimizer)  # the documented way to make the tensors to load into; it leaves them at step 1
    with pytest.raises(dcp.CheckpointException, match=r"optim\."):
        load(model, optimizer, folder / "ckpt")
    load(model, optimizer, export)
    sharding = torch_xla._XLAC._get_xla_sharding_spec
    for name in job.PARTITIONS:
        parameter = model.get_parameter(name)
        assert "devices" in sharding(parameter)
        assert {sharding(optimizer.state[parameter][key]) for key in ("exp_avg", "exp_avg_sq")} == {sharding(parameter)}
    assert digests(job.live_tensors(model, optimizer)) == digests(torch.load(folder / "primed.pt"))
    # Not bit for bit: XLA rounds a first step from loaded zeros otherwise than one from no state, whoever wrote them.
    job.train(model, optimizer, AFTER)
    unbroken = torch.load(folder / "unbroken.pt")
    torch.testing.assert_close(job.live_tensors(model, optimizer), unbroken, rtol=1e-5, atol=1e-7)


def boxes(folder, key):
    entry = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata[key]
    return sorted((tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in entry.chunks if chunk.sizes.numel())


@pytest.mark.parametrize("case", CASES)
def test_primed_and_restored(ckptfs, tmp_path, case):
    checkpoint, names = tmp_path / "ckpt", tmp_path / "names.txt"
    cases.run_ranks(1, save, tmp_path, CASES[case])
    ckptfs.run("prime", "--names", names, checkpoint)
    export = ckptfs.mount(checkpoint, "--names", names) / "export/dcp"
    for number, name in enumerate(names.read_text().split()):
        if name in job.PARTITIONS:
            for key in ("exp_avg", "exp_avg_sq"):
                assert boxes(export, f"optim.state.{number}.{key}") == boxes(checkpoint, f"model.{name}")
    cases.run_ranks(1, resume, tmp_path, export)
