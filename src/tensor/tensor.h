/* A tensor is either stored or derived from others (see derive.h). A stored tensor is a list of pieces. A piece is a
 * box of the tensor, or a flat range of a box, and a source for its elements. Only the gather reads elements. */
#pragma once

#include "base/arena.h"
#include "base/problems.h"
#include "codec/array.h"

enum { MAX_ELEMENT_BYTES = 16 };

/* The index stores these numbers. */
enum source_kind {
    SOURCE_WINDOW,   /* elements in a file, perhaps compressed */
    SOURCE_ITEM,     /* the piece serialised by itself (codec/item.h), opened when it is first read; see piece_locate */
    SOURCE_LOST,     /* was in this file, and cannot be had */
    SOURCE_DISPUTED, /* overlaps another piece; only the survey sees this, as it drops both */
    SOURCE_CONSTANT, /* one value throughout */
    SOURCE_TENSOR,   /* the same elements of another tensor, cast */
};

struct source {
    uint8_t kind;
    uint8_t packing, fixes; /* as in struct array */
    bool final;             /* if it cannot be read, no later copy may stand in */
    union {
        struct {
            struct window window;
            uint64_t most;            /* what a packed window may unpack to */
            struct inner_range inner; /* as in struct packed */
            uint64_t skip;            /* plain bytes before the first element */
            const int64_t *strides;   /* NULL for C order, which a flat range always has */
        };
        uint8_t constant[MAX_ELEMENT_BYTES];
        struct tensor *tensor;
    };
};

struct piece {
    const int64_t *start, *size;
    int64_t flat_start, flat_count; /* the elements of the box that it holds; a negative count is all of them */
    int32_t rank;                   /* that wrote it */
    uint32_t copy; /* pieces of one copy are disjoint; an element comes from the lowest copy that can give it */
    struct source source;
    _Atomic(struct source *) located; /* an item's window, once found */
};

/* Fills in a tensor's pieces when they are first needed. It is never called for two tensors at once. */
struct piece_loader {
    int (*load)(struct tensor *tensor, struct error *err);
};

struct tensor {
    enum dtype dtype;
    atomic_bool damaged; /* set by the survey and by a failed read; ask tensor_is_damaged() */
    struct shape shape;
    const struct derivation *derivation; /* NULL for a stored tensor; a derived one has no pieces */
    VEC(struct piece) pieces;            /* read them through tensor_pieces() unless you are making them */
    struct piece_loader *loader;         /* NULL unless it is in an index */
    _Atomic(struct layout *) layout;
};

/* Making tensors. Coordinates and strides go into the arena, which must outlive the tensor. */
void tensor_init(struct tensor *tensor, enum dtype dtype, const struct shape *shape);
void tensor_release(struct tensor *tensor);
/* The piece is valid until the next one is added. The box must fit. */
struct piece *tensor_add_piece(struct tensor *tensor, struct arena *arena, const struct box *box, struct source source,
                               int rank) __attribute__((returns_nonnull));
struct source source_of_array(const struct array *array, struct arena *arena);
/* `value` is one element. */
struct source source_of_constant(const void *value, enum dtype dtype);
/* For pieces from a file, once all are there: numbers the replicas, drops overlaps and sets `damaged`. */
void tensor_survey(struct tensor *tensor, const char *name, struct problems *problems);

/* Reading tensors; safe from any thread. */
int tensor_pieces(struct tensor *tensor, struct error *err);
/* Fails, with the cause, if what is known without reading shows that some element cannot be read. */
int tensor_check(struct tensor *tensor, struct error *err);
uint64_t tensor_bytes(const struct tensor *tensor);
int64_t piece_count(const struct piece *piece, int ndim);
struct box piece_box(const struct piece *piece, int ndim);
/* Its file, or NULL. */
struct file *piece_file(const struct piece *piece);
/* Fails if what is known without reading shows that it cannot be read. */
int piece_check(const struct piece *piece, const struct tensor *tensor, struct error *err);
/* Whether the array that a piece's item holds has the elements that the piece promises. */
bool piece_fits_item(const struct piece *piece, const struct tensor *tensor, const struct array *array);
/* Returns the window of a piece that is an item, or NULL on failure. The piece keeps it. A box is the whole item. A
 * flat range may be part of one, whatever its shape, and `skip` then counts from the item's first element. */
const struct source *piece_locate(struct piece *piece, const struct tensor *tensor, struct error *err);
struct packed source_packed(const struct source *source);
/* Makes a tensor of one piece of another: its box, or 1-D for a flat range. It borrows from that one. */
void tensor_of_piece(struct tensor *part, struct arena *arena, const struct tensor *whole, const struct piece *piece);
