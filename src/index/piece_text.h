/* A tensor's pieces as the index keeps them: one JSON array, so that a million pieces cost a thousand rows and the
 * `shards` view can still open them with json_each. A piece is
 *
 *   [file, rank, [offsets], [sizes], offset, length, kind, flat_start, flat_count, copy, skip, packing, most, fixes,
 *    inner offset, inner length, [strides]]
 *
 * and ends after `kind` where the rest have their usual values. A constant has no file, and its bytes in offset and
 * length. */
#pragma once

#include "store/fileset.h"
#include "tensor/tensor.h"

void pieces_write(struct buffer *out, const struct tensor *tensor);
/* The text must be one that pieces_write made for this tensor; the index's checksums see to that. */
void pieces_read(const char *text, struct tensor *tensor, size_t expected, const struct fileset *files,
                 struct arena *arena);
