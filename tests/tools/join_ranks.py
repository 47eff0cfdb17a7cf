"""usage: join_ranks.py VIEW EXPECTED. Puts a view's ranks together and compares the result with an expected.tsv."""

import csv
import hashlib
import json
import math
import re
import sys
from collections import defaultdict
from pathlib import Path

from forge import box_runs


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def runs(row, data, shape, size):
    """The byte ranges of the whole that a rank's file holds, in order."""
    if not data:
        return []
    sizes = json.loads(row["shape"])
    itemsize = len(data) // math.prod(sizes)
    if not row["flat_start"]:
        return box_runs(shape, json.loads(row["offsets"]), sizes, itemsize)
    begin = min(int(row["flat_start"]) * itemsize, size)
    end = min(begin + len(data), size)
    assert not any(data[end - begin :]), f"{row['path']}: the padding is not zero"
    return [(begin, end)]


def join(path, parts, shape, size):
    whole = [None] * size
    for row, data in parts:
        taken = 0
        for begin, end in runs(row, data, shape, size):
            run = data[taken : taken + end - begin]
            assert all(old in (None, new) for old, new in zip(whole[begin:end], run, strict=True)), (
                f"{path}: ranks disagree"
            )
            whole[begin:end] = run
            taken += end - begin
    assert None not in whole, f"{path}: the ranks leave a gap"
    return bytes(whole)


def main(view, expected):
    parts = defaultdict(list)
    for rank in view.glob("rank*"):
        for row in rows(rank / "index.tsv"):
            if row["origin"] != "missing":
                parts[re.sub(r"@\d+$", "", row["path"])].append((row, (rank / f"{row['path']}.bin").read_bytes()))
    wanted = [line.split("\t") for line in expected.read_text().splitlines() if not line.startswith("extra/")]
    assert wanted, "nothing to compare"
    for path, dtype, text, digest in wanted:
        shape = json.loads(text)
        bits = int(re.search(r"\d+", dtype)[0]) if dtype != "bool" else 8
        whole = join(path, parts[path], shape, math.prod(shape) * bits // 8)
        assert hashlib.sha256(whole).hexdigest() == digest, f"{path}: wrong bytes"


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
