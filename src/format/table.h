/* Every format that ckptfs reads. ROW(x) stands for `const struct format x_format`, which the format's own file
 * defines. The rows are offered a folder in this order, so a format goes before any more general one whose names its
 * own files would match. */
#pragma once

#include "format/unit.h"

#define EACH_FORMAT(ROW) \
    ROW(unlistable)      \
    ROW(orbax)           \
    ROW(torchsnapshot)   \
    ROW(deepspeed)       \
    ROW(megatron)        \
    ROW(dcp)             \
    ROW(dcp_hf_writer)   \
    ROW(counted_files)   \
    ROW(rank_files)      \
    ROW(colossalai)      \
    ROW(indexed_files)   \
    ROW(trainer)         \
    ROW(split_files)     \
    ROW(single_file)     \
    ROW(components)

#define DECLARE_FORMAT(name) extern const struct format name##_format;
EACH_FORMAT(DECLARE_FORMAT)

/* The rows in order, ended by NULL. */
extern const struct format *const FORMATS[];

#define format_each(it) for (const struct format *const *it = FORMATS; *it; it++)
