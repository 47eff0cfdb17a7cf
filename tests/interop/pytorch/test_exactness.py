"""Exports that a real loader would take without complaint, and that must therefore be right."""

import json

import forked_ranks
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp


@pytest.mark.parametrize(("shape", "block"), [((300, 200), (128, 128)), ((5, 7), (1, 7)), ((5, 7), (5, 7))])
def test_a_cast_applies_the_scales_of_float8_codes(ckptfs, tmp_path, shape, block):
    torch.manual_seed(0)
    codes = torch.randn(shape).to(torch.float8_e4m3fn)
    scales = torch.rand([-(-size // part) for size, part in zip(shape, block, strict=True)])
    source = tmp_path / "ckpt"
    source.mkdir()
    safetensors.torch.save_file({"p.weight": codes, "p.weight_scale_inv": scales}, source / "model.safetensors")
    (source / "config.json").write_text(
        json.dumps({"quantization_config": {"quant_method": "fp8"}, "dtype": "float16"})
    )

    ckptfs.run("export", source, "views/dtype=bfloat16/export/hf", tmp_path / "out")

    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]
    got = safetensors.torch.load_file(next((tmp_path / "out").glob("*.safetensors")))
    assert list(got) == ["p.weight"]
    assert torch.equal(got["p.weight"], (codes.float() * spread).bfloat16())
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == {"dtype": "bfloat16"}


def own_state(rank):
    model = {"w.weight": torch.ones(2), "w.running_mean": torch.full((2,), rank + 0.5)}
    return {"model": model, "rng": torch.full((2,), rank + 1, dtype=torch.uint8), "position": 100 + rank}


def save_own(path):
    dcp.save(own_state(dist.get_rank()), checkpoint_id=path, use_collectives=False)


def load_own(path):
    state = own_state(50)
    dcp.load(state, checkpoint_id=path)
    return state


def test_each_rank_loads_its_own_values(ckptfs, tmp_path):
    source = tmp_path / "ckpt"
    forked_ranks.launch(2, save_own, source)
    for path, ranks in (("export/dcp", [0, 1]), ("views/dim0=3/export/dcp", [0, 1, 0])):
        out = tmp_path / f"out{len(ranks)}"
        assert "saved different values" in ckptfs.run("export", source, path, out).stderr
        torch.testing.assert_close(forked_ranks.launch(len(ranks), load_own, out), [own_state(r) for r in ranks])
    done = ckptfs.run("export", source, "views/rename=w:v/export/dcp", tmp_path / "renamed", status=2)
    assert "first rank's" in done.stderr


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize(("ours", "theirs"), [("2_3", None), (None, "2_3")])
def test_like_follows_a_scheduler_across_torch_2_3(ckptfs, tmp_path, monkeypatch, ours, theirs):
    def state(epoch):
        return {"model": {"w.weight": torch.ones(2)}, "scheduler": {"base_lrs": [epoch / 8], "last_epoch": epoch}}

    def keys(name):
        return set(dcp.FileSystemReader(tmp_path / name).read_metadata().state_dict_metadata)

    for name, version, epoch in (("ckpt", ours, 7), ("like", theirs, 1)):
        monkeypatch.setattr(dcp._version, "_derived_version", version)
        dcp.save(state(epoch), checkpoint_id=tmp_path / name)
    ckptfs.run("export", "--like", tmp_path / "like", tmp_path / "ckpt", "export/dcp", tmp_path / "out")
    assert keys("out") == keys("like") != keys("ckpt")
    dcp.load(loaded := state(0), checkpoint_id=tmp_path / "out")
    assert loaded["scheduler"] == state(7)["scheduler"]
