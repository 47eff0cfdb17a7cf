/* What format readers produce: the checkpoint as it was saved, a tree of items for each of its parts. The leaves are
 * tensors made of pieces, or other values in their saved form. Readers give no meaning to names; the naming does. */
#pragma once

#include "base/json.h"
#include "codec/pickle_build.h"
#include "model/parallel_cut.h"
#include "store/fileset.h"
#include "tensor/tensor.h"

struct item {
    const char *name;
    const char *key; /* the key in the checkpoint, where that is not the path joined by dots */
    struct item *parent, *first, *last, *next;
    struct tensor *tensor; /* several items may share one */
    struct value value;    /* It is absent for a tensor or a container. */
    /* The key or position under which its parent held it, in its saved type. Absent means the text `name`. */
    struct value saved_name;
    /* For an item with children, an empty container of its class and attributes, for value_new_like. Absent means a
     * plain dict. It is opaque for an object that cannot be built again. */
    struct value container;
    /* For what was saved as a tensor and cannot be shown as a dense one, its class or kind; otherwise NULL. */
    const char *not_dense;
    /* It is a tensor subclass, and its children are the tensors that hold its values. value_new_like makes the subclass
     * from `container` and the children's names and values. */
    bool in_parts;
    bool is_side_root; /* It is the root of a part whose file name says that it is neither model nor optimizer. */
    bool sharded;      /* Rank files recorded how it is cut. */
    bool lost;         /* Its name is known, and nothing else. */
    bool is_unlisted;  /* What it holds is shown elsewhere, so under extra/ it opens without being listed. */

    const char *former_name;        /* For a weight, the name under which an earlier release showed it; or NULL. */
    const struct parallel_cut *cut; /* It may be set for the dict of a parameter's states. */

    struct claims *claims; /* what files have said of it, until that is settled */
    const char *path;      /* where the naming has put it */
};

#define item_each(child, parent) for (struct item *child = item_first(parent); child; child = child->next)

static inline struct item *item_first(const struct item *parent)
{
    return parent ? parent->first : NULL;
}

/* What a part's file name says of it. */
enum part_role { PART_MAIN, PART_OPTIMIZER, PART_SIDE };

struct part {
    const char *label; /* the folder under extra/ for what is not model or optimizer; "" for none */
    enum part_role role;
    struct item *root;
    bool ordered;    /* items are in the model's own order */
    bool incomplete; /* a lost file may have held items that nothing else names */
    bool from_ranks;
    size_t order; /* of its unit: the likeliest model comes first */
    /* A dict of safetensors' __metadata__, less the keys that ckptfs consumes; where files differ, the first counts.
     * It is absent if no file has any other key. */
    struct value metadata;
};

/* A key of a DCP folder, kept so that an export can repeat it. */
struct dcp_key {
    const char *folder, *key;
    struct item *item;
    struct packed bytes; /* a bytes item; no file for a tensor */
    struct value steps;  /* Its path in the state dict, as a tuple of text and ints; absent if none was saved. */
};

/* One rank's own value of a DCP key, where each rank has metadata of its own and their values differ. */
struct dcp_rank_key {
    size_t key; /* Its place in saved->dcp_keys, which has the first rank's value. */
    int rank;
    struct item *item;   /* It lies in a side part, below rank<N>. */
    struct packed bytes; /* A bytes item; it has no file for a tensor. */
};

struct saved {
    struct fileset *files;
    struct problems *problems;
    const char *format;
    const char *writer;    /* A framework that has left its mark in files of a general format. It replaces `format`. */
    int64_t world_size;    /* 0 if nothing records it */
    bool lost_optimizer;   /* states are lost or could not be named, though the model may be whole */
    bool order_unreliable; /* the groups do not list parameters in one optimizer's own order */
    bool shares_step;      /* One step count serves a whole group, as in ZeRO. */
    bool counts_in_ints;   /* The optimizers of its loader keep their steps as Python ints. */
    bool assets_in_parent; /* config.json and the tokenizer may lie in the folder above the root. */
    bool is_pytree;        /* As in struct traits. */

    /* A reader that knows its containers declares them here, and both then lie in `model_part`. Without a
     * `model_part` they are left to be found by their keys. The optimizer is NULL if none was saved. It is the model
     * itself if its states lie among the weights, as "optimizer.state.<state>.<name>". */
    struct item *model, *optimizer;
    struct part *model_part;
    struct value groups; /* The declared optimizer's groups, where no item has them with their members; or absent. */

    VEC(struct part *) parts;
    VEC(struct dcp_key) dcp_keys;
    VEC(struct dcp_rank_key) dcp_rank_keys;
    struct error first_loss; /* why the first unreadable file was so */

    struct pickle *values; /* The one heap of every value in the parts, items and keys. */
    struct arena arena;
    struct map children;
    VEC(struct item *) items;
    VEC(struct tensor *) tensors;
    size_t piece_count;
};

void saved_init(struct saved *saved, struct fileset *files, struct problems *problems);
void saved_free(struct saved *saved);

struct part *saved_add_part(struct saved *saved, const char *label, enum part_role role);
void saved_sort_parts(struct saved *saved);
/* NULL if there is none, or for a NULL parent. */
struct item *saved_find(const struct saved *saved, const struct item *parent, const char *name);
/* Finds or makes it. */
struct item *saved_child(struct saved *saved, struct item *parent, const char *name);
/* Always makes one, changing the name if that is taken. */
struct item *saved_new_child(struct saved *saved, struct item *parent, const char *name);
struct tensor *saved_new_tensor(struct saved *saved, enum dtype dtype, const struct shape *shape);
struct tensor *saved_tensor_of(struct saved *saved, const struct array *array, int rank);
/* Sets the item's `not_dense`, and notes that what was saved of it is under extra/. */
void saved_note_not_dense(struct saved *saved, struct item *item, const char *kind);
/* Records that a file, or some of it, could not be read. */
void saved_note_loss(struct saved *saved, const struct error *err);
/* Fails if one table alone has more keys than a checkpoint may, which spares making them first. */
int saved_check_keys(size_t count, const char *file, struct error *err);
/* Fails past the limits on items and pieces. */
int saved_check_size(const struct saved *saved, size_t more_pieces, const char *file, struct error *err);

/* Appends the names from below `top` (NULL for the part's root) down to the item, joined by dots. */
void item_dotted(const struct item *item, const struct item *top, struct buffer *out);
