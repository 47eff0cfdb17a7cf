/* Every limit on what a checkpoint or a user may ask for. docs/guarantees.md states them. */
#pragma once

#include <stdint.h>

#define KiB ((uint64_t)1 << 10)
#define MiB ((uint64_t)1 << 20)
#define GiB ((uint64_t)1 << 30)

#define MAX_AXES 16
#define MAX_TENSOR_BYTES ((int64_t)1 << 50)
#define MAX_PIECES ((size_t)1 << 25)
#define MAX_ITEMS ((size_t)1 << 22)
#define MAX_RANKS (1 << 20)
#define MAX_KEY_BYTES 4096

#define MAX_PICKLE_MEMORY (4 * GiB)
#define MAX_PICKLE_STACK ((size_t)1 << 24)
#define MAX_NESTING 100
/* Shared references may expand a pickle to this many values, plus one for each byte of it. */
#define MAX_EXPANSION ((uint64_t)1 << 21)

#define MAX_TEXT_BYTES (128 * MiB)
#define MAX_ZIP_DIRECTORY (512 * MiB)
#define MAX_OCDBT_MEMORY (2 * GiB)
/* A description of a few bytes can promise any number of chunks. */
#define MAX_ABSENT_CHUNKS ((size_t)1 << 18)
/* What is not tensor data may unpack to this much; tensor data, to its own size and this much more. */
#define MAX_UNPACKED_OTHER (256 * MiB)
