"""The real loaders get the expected values from the exports of every fixture. `universal/` is DeepSpeed's to judge."""

import json
from pathlib import Path
from urllib.parse import unquote

import pytest
import safetensors.torch
import small_llama
import torch
import torch.distributed.checkpoint as dcp
import tree_checks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

CASES = sorted(file.parent for file in Path(__file__).parents[2].glob("fixtures/*/expected.tsv"))
NOT_IN_SAFETENSORS = {"complex128"}
SAVED_BY_MEGATRON_LM = {"megatron-dp-reshardable", "megatron-legacy", "megatron-model-space"}


def for_cases(wanted=lambda case: True):
    return pytest.mark.parametrize("case", [case for case in CASES if wanted(case)], ids=lambda case: case.name)


def has_states(case):
    return bool(tree_checks.under("optim/", tree_checks.expected_rows(case)))


def mount(ckptfs, case):
    averaged = ["--inexact"] if "averaging" in case.name else []
    return ckptfs.mount(case / "ckpt", *tree_checks.names_option(case), *averaged)


def safetensors_rows(tree, case, folder):
    """The expected rows under their names in a safetensors file, less those that it cannot hold: they are reported."""
    rows = {}
    for path, row in tree_checks.under(folder, tree_checks.expected_rows(case)).items():
        name = path.removeprefix(folder).replace("/", ".")
        if row[0] in NOT_IN_SAFETENSORS:
            assert name in (tree / "problems.txt").read_text()
        else:
            rows[name] = row
    return rows


@for_cases()
def test_safetensors(ckptfs, case):
    tree = mount(ckptfs, case)
    for part in ["model", "optim"] if has_states(case) else ["model"]:
        found = safetensors.torch.load_file(tree / "export" / f"{part}.safetensors")
        tree_checks.assert_described(found, safetensors_rows(tree, case, f"{part}/"), part)


@for_cases(lambda case: not any(case.rglob("adapter_config.json")))
def test_hf_shards(ckptfs, case):
    if case.name.endswith("torchao-int8"):  # transformers would start these weights afresh.
        assert (
            "not a dense tensor"
            in ckptfs.run("export", case / "ckpt", "export/hf", ckptfs.scratch / "hf", status=2).stderr
        )
        return
    if case.name in SAVED_BY_MEGATRON_LM:
        assert "arch=hf" in ckptfs.run("export", case / "ckpt", "export/hf", ckptfs.scratch / "hf", status=2).stderr
        return
    tree = mount(ckptfs, case)
    folder = tree / "export" / "hf"
    weight_map = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    shards = {file: safetensors.torch.load_file(folder / file) for file in set(weight_map.values())}
    found = {name: shards[file][name] for name, file in weight_map.items()}
    tree_checks.assert_described(found, safetensors_rows(tree, case, "model/"))


@for_cases(lambda case: any(case.rglob("config.json")))
def test_from_pretrained(ckptfs, case):
    weights = small_llama.from_pretrained(mount(ckptfs, case) / "export" / "hf").state_dict()
    rows = tree_checks.under("model/", tree_checks.expected_rows(case))
    tree_checks.assert_described({path: weights[path.removeprefix("model/")] for path in rows}, rows)


@for_cases()
def test_state_pt(ckptfs, case):
    file = mount(ckptfs, case) / "export" / "state.pt"
    for mmap in (False, True):
        state = torch.load(file, mmap=mmap, weights_only=True)
        found = tree_checks.by_path(state["model"], state["optimizer"]["state"] if has_states(case) else {})
        tree_checks.assert_described(found, tree_checks.expected_rows(case), f"mmap={mmap}")


@for_cases(lambda case: (case / "param-names.txt").exists() and has_states(case))
def test_optimizer_pt(ckptfs, case):
    rows = tree_checks.under("optim/", tree_checks.expected_rows(case))
    names = (case / "param-names.txt").read_text().replace(".default.", ".").split()
    saved = torch.load(mount(ckptfs, case) / "export" / "optimizer.pt", weights_only=True)
    tree_checks.assert_described(
        tree_checks.by_path({}, {names[i]: state for i, state in saved["state"].items()}), rows
    )

    weights = [torch.zeros(1) for _ in names]
    optimizer = torch.optim.AdamW(
        [{"params": [weights[i] for i in group["params"]]} for group in saved["param_groups"]]
    )
    optimizer.load_state_dict(saved)
    for i, state in saved["state"].items():
        assert optimizer.state[weights[i]].keys() == state.keys()


def load_every_item(folder, only_tensors=False):
    """{key: value}, by dcp.load."""
    items = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {
        key: torch.empty(item.size, dtype=item.properties.dtype) if hasattr(item, "size") else None
        for key, item in items.items()
        if hasattr(item, "size") or not only_tensors
    }
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def dcp_key(path, row, source_is_dcp):
    if source_is_dcp:
        return unquote(row["saved_key"])
    return path.replace("optim/", "optimizer.state.").replace("/", ".")


@for_cases()
@pytest.mark.parametrize("view", [".", "views/dim0=3"], ids=["as-saved", "dim0=3"])
def test_dcp(ckptfs, case, view):
    tree = mount(ckptfs, case)
    if case.name == "torch-torchao-adamw8bit" or (case.name, view) == ("dcp-torchao-float8", "."):
        # These keep torchao's classes, so like their sources they load only where it is installed.
        with pytest.raises(dcp.CheckpointException, match=r"torchao"):
            load_every_item(tree / view / "export" / "dcp")
        return
    rows, index = tree_checks.expected_rows(case), tree_checks.index(tree)
    source_is_dcp = any(case.rglob("*.distcp"))
    is_megatron = source_is_dcp and case.name.startswith("megatron-")
    if is_megatron:  # The export keeps its layout: steps are in the groups, and states may be in buckets or cells.
        kept = ("model/",) if case.name in SAVED_BY_MEGATRON_LM else ("model/", "optim/")
        rows = {path: row for path, row in rows.items() if path.startswith(kept) and not path.endswith("/step")}
    items = load_every_item(tree / view / "export" / "dcp", only_tensors=is_megatron)
    found = {path: tree_checks.as_tensor(items[dcp_key(path, index[path], source_is_dcp)]) for path in rows}
    # TorchRec saves a copy of `iter` for each shard, so there must be as many as the view has ranks.
    for path in rows:
        if path.endswith(".iter") and view != ".":
            assert found[path].shape == (3,) and len(found[path].unique()) == 1
            found[path] = found[path][:1].expand(json.loads(rows[path][1]))
    tree_checks.assert_described(found, rows)
