/* Shapes and boxes: the geometry that every layer shares. Everything is in C order and counts elements. */
#pragma once

#include "base/dtype.h"
#include "base/limits.h"
#include "base/memory.h"

struct shape {
    int ndim;
    int64_t dim[MAX_AXES];
};

struct box {
    int ndim;
    int64_t start[MAX_AXES], size[MAX_AXES];
};

typedef VEC(struct box) boxes;

/* A flat range of a box is at most this many boxes. */
#define MAX_RANGE_BOXES (2 * MAX_AXES)

/* The test for a shape from a file. Once it has passed, no product of its axes can overflow. */
bool shape_is_sane(const struct shape *shape);
struct shape shape_of(const int64_t *dim, int ndim);
bool shape_equal(const struct shape *a, const struct shape *b);
int64_t shape_count(const struct shape *shape);
int64_t volume(const int64_t *size, int ndim);
void contiguous_strides(const int64_t *size, int ndim, int64_t *strides);

/* For messages: printf("%s", shape_text(&shape).text). */
struct shape_text {
    char text[MAX_AXES * 21 + 3];
};
struct shape_text shape_text(const struct shape *shape);
/* The reverse, for text that ckptfs wrote. */
struct shape shape_parse(const char *text);
struct shape_text ints_text(const int64_t *numbers, int count);

struct box box_whole(const struct shape *shape);
/* A NULL start is the origin. */
struct box box_of(const int64_t *start, const int64_t *size, int ndim);
bool box_fits(const struct box *box, const struct shape *shape);
/* False if they share no element. */
bool box_intersect(const struct box *a, const int64_t *start, const int64_t *size, struct box *shared);
/* Narrows an axis to part `index` of `parts`, as torch.chunk cuts; the last parts may be empty. */
void box_chunk(struct box *box, int axis, int64_t parts, int64_t index);
/* The coordinates of a box's element number `position`. */
void box_locate(const struct box *box, int64_t position, int64_t *coordinates);
/* Splits elements [first, first + count) of a box into boxes, in order, and returns how many. */
int box_split_range(const struct box *box, int64_t first, int64_t count, struct box parts[MAX_RANGE_BOXES]);
/* Takes the elements of `taken` out of a list of boxes. */
void boxes_subtract(boxes *list, const struct box *taken);
