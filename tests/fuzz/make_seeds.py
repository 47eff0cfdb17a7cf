"""Writes the seeds of the checkpoint target: the smallest checkpoint of each format. usage: make_seeds.py FOLDER

Each seed is left in FOLDER/seeds, and as the checkpoint that it holds in FOLDER/checkpoints.
"""

import json
import os
import shutil
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tools"))
import forge_orbax  # noqa: E402
from forge import T, adam, adamw_group, dcp, safetensors, torch_save, training, write  # noqa: E402


def seed_dcp():
    dcp(".", {"model": {"w": T([2, 2], ways=2)}, "epoch": 1})


def seed_dcp_optimizer():
    dcp(".", {"model": {"w": T([2])}, "optim": {"state": {"w": {"sum": T([2])}}, "param_groups": [{"params": ["w"]}]}})


def seed_torch_names():
    torch_save("a.pt", training({"w": T([2, 2]), "b": T([2])}, ["w"]))


def seed_torch_ids():
    torch_save("model.pt", {"w": T([2, 2])}, zipfile.ZIP_DEFLATED)
    torch_save("optimizer.pt", {"state": {0: adam(T([2, 2]))}, "param_groups": [adamw_group([0])]})


def seed_torch_ranks():
    for rank in range(2):
        torch_save(f"model_world_size_2_rank_{rank}.pt", {"w": T([2])})


def seed_safetensors():
    names = {key: f"model-0000{number}-of-00002.safetensors" for number, key in enumerate("wb", 1)}
    for key, name in names.items():
        safetensors(name, {key: T([2, 2])})
    write("model.safetensors.index.json", json.dumps({"weight_map": names}).encode())
    write("config.json", b'{"torch_dtype": "float32"}')


def seed_colossalai():
    write("model/pytorch_model.bin.index.json", b'{"weight_map": {"w": "pytorch_model-00001.bin"}}')
    torch_save("model/pytorch_model-00001.bin", {"w": T([2])})
    index = {"metadata": {"param_groups": "pytorch_optim_group.bin"}, "weight_map": {"0": "pytorch_optim-00001.bin"}}
    write("optimizer/pytorch_optim.bin.index.json", json.dumps(index).encode())
    torch_save("optimizer/pytorch_optim_group.bin", [{"params": [0]}])
    torch_save("optimizer/pytorch_optim-00001.bin", {0: {"sum": T([2])}})


def zero_partition():
    return {"state": {0: {"step": 1, "exp_avg": T([2])}}, "param_groups": [{"lr": 0.5, "params": [0]}]}


def seed_deepspeed_zero2():
    write("latest", b"s")
    torch_save("s/mp_rank_00_model_states.pt", {"module": {"w": T([4])}, "param_shapes": [OrderedDict(w=(4,))]})
    for rank in range(2):
        state = {"zero_stage": 2, "partition_count": [2], "single_partition_of_fp32_groups": [T([2], start=2 * rank)]}
        state["base_optimizer_state"] = zero_partition()
        torch_save(f"s/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", {"optimizer_state_dict": state})


def seed_deepspeed_zero3():
    model = {"module": {"w": T([0])}, "param_shapes": [OrderedDict(w=(2,))]}
    torch_save("zero_pp_rank_0_mp_rank_00_model_states.pt", model)
    state = {"zero_stage": 3, "partition_count": 1, "fp32_flat_groups": [T([2])]}
    state["optimizer_state_dict"] = zero_partition()
    torch_save("zero_pp_rank_0_mp_rank_00_optim_states.pt", {"optimizer_state_dict": state})


def seed_deepspeed_universal():
    torch_save("mp_rank_00_model_states.pt", {"module": {"w": T([2])}})
    torch_save("zero/optimizer_state.pt", {"param_groups": [{"lr": 0.5}]})
    for state in "fp32", "exp_avg":
        torch_save(f"zero/w/{state}.pt", {"param": T([2])})


def seed_orbax_ocdbt():
    forge_orbax.in_ocdbt(".")


def seed_orbax_zarr3():
    forge_orbax.in_zarr3("state")
    write("_CHECKPOINT_METADATA", b'{"item_handlers": {"state": "PyTree"}, "commit_timestamp_nsecs": 1}')


def seed_orbax_msgpack():
    forge_orbax.in_msgpack(".")


def seed_torchsnapshot():
    forge_orbax.snapshot(".")


def main():
    out = Path(sys.argv[1]).resolve()
    shutil.rmtree(out / "checkpoints", ignore_errors=True)
    for name, make in [(name[len("seed_") :], make) for name, make in globals().items() if name.startswith("seed_")]:
        (out / "checkpoints" / name).mkdir(parents=True)
        os.chdir(out / "checkpoints" / name)
        make()
        files = sorted(path for path in Path().rglob("*") if path.is_file())
        write(out / "seeds" / name, b"".join(b"==> %s\n%s" % (bytes(path), path.read_bytes()) for path in files))


main()
