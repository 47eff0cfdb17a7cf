/* Makes the value of one new file from the value of the template's file. Its classes, keys and order stay. Its weights,
 * states and groups become the fitted ones, and carry.h decides about the rest. */
#pragma once

#include "codec/pickle_copy.h"
#include "codec/torchsave.h"
#include "convert/carry.h"
#include "convert/refill.h"

/* A tensor of the new file. In the value, a reference has its number for a path. */
struct held_tensor {
    struct tensor *tensor;
    const char *name; /* for errors */
    bool is_number;
};

struct rewriter {
    struct carrier carrier;
    const struct locations *locations; /* NULL where the value holds no weights or states */
    struct torchsave *save;            /* NULL for a value without tensors */
    int64_t rank;                      /* of the file, or NONE */
    bool holds_copy;                   /* the file has the weights a second time, under their names */
    VEC(struct held_tensor) held;

    struct map ties;      /* the references that stand for the template's arrays */
    struct value buffers; /* while in the state dict of a ZeRO optimizer, that dict */
    uint64_t steps;
};

/* Set the carrier and what else applies, and zero the rest. The result is in the carrier's heap. */
struct value rewrite(struct rewriter *rewriter, const char *label, struct value value);
/* The same for a value that lies deeper, such as an item of a DCP folder. */
struct value rewrite_at(struct rewriter *rewriter, const struct site *site, struct value value, int depth);
/* Gives the values for one array of the template. */
struct tensor *rewrite_array(struct rewriter *rewriter, const struct site *site, const struct array *array) NEVER_NULL;
void rewriter_free(struct rewriter *rewriter);
const struct held_tensor *rewriter_referent(const struct rewriter *rewriter, const char *path);

/* The rest is shared with rewrite_optimizer.c. */
struct value rewriter_hold(struct rewriter *rewriter, struct held_tensor held);
/* False unless the value is one plain tensor. */
bool rewriter_array(struct torchsave *save, struct value value, struct array *array);
/* Copies a value of any class, with each tensor in it rewritten. */
struct value rewrite_object(struct rewriter *rewriter, const struct site *site, struct value value);
/* Gives an absent value unless this is the state dict of one of the template's optimizers, or a part of it. */
struct value rewrite_optimizer(struct rewriter *rewriter, const struct site *site, struct value value, int depth);
/* The list of a ZeRO optimizer's flat masters, if the dict has one. */
struct value flat_masters(struct value dict);
/* A dict or list of the class and attributes of `like`, with the members of a plain one. */
struct value container_like(struct pickle *heap, struct value like, struct value members);
