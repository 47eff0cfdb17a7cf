#!/usr/bin/env python3
"""Turns text files into a C table of `struct embedded`, as base/embedded.h describes.

usage: embed.py SYMBOL OUT.c FILE...
"""

import sys
from pathlib import Path


def main(symbol: str, out: str, *names: str) -> None:
    lines = ['#include "base/embedded.h"', f"extern const struct embedded {symbol}[];"]
    paths = [Path(name) for name in names]
    for number, path in enumerate(paths):
        text = ",".join(map(str, path.read_bytes() + b"\0"))
        lines.append(f"static const unsigned char text_{number}[] = {{{text}}};")
    rows = "".join(f'{{"{path.name}", (const char *)text_{number}}}, ' for number, path in enumerate(paths))
    lines.append(f"const struct embedded {symbol}[] = {{{rows}{{0}}}};")
    Path(out).write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
