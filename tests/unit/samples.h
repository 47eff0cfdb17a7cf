/* Inputs that several tests need, and the plain geometry that their references use. */
#pragma once

#include "base/json.h"
#include "base/shape.h"
#include "check.h"
#include "store/window.h"

/* Up to five axes, now and then an empty one. */
struct shape random_shape(int64_t longest);
/* Now and then an empty one. */
struct box random_box(const struct shape *shape);
enum dtype random_dtype(void);

/* Element number `position` of a box: its coordinates from the box's corner, and its number in the whole tensor. */
void plain_coordinates(const struct box *box, int64_t position, int64_t *coordinates);
int64_t plain_place(const struct shape *shape, const struct box *box, int64_t position);

/* A file in memory, which may be sparse. */
struct file *scratch_file(const void *bytes, size_t length);
/* The file's stamp follows, so that window_whole() does. */
void scratch_write(struct file *file, uint64_t offset, const void *bytes, size_t length);
void scratch_free(struct file *file);

/* Appends what torch.save writes for one C-order tensor. */
void write_torch_save(struct buffer *out, enum dtype dtype, const struct shape *shape, const void *data);
/* Nested up to `depth`, with awkward strings and numbers. */
json_t *random_json(int depth);
