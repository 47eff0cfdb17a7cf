/* What the patterns of a rule mean for real tensors. The own tensor is taken apart into one axis for each factor, cut
 * along the factor that is a sum, and each part has its axes put in the order of its own pattern. */
#pragma once

#include "mapping/mapping.h"
#include "tensor/tensor.h"

struct layout {
    struct shape own, factors;
    int cut; /* the axis of `factors` that is cut, or -1 */
    size_t terms, count;
    int64_t lengths[MOST_PARTS]; /* of the terms; those past `count` are padding */
    struct {
        struct shape shape;
        int order[MAX_AXES]; /* as tensor_permute() takes it */
    } parts[MOST_PARTS];
};

/* Fails unless the patterns fit each other, and gives a pattern to each part that has none. */
int layout_check_rule(struct rule *rule, struct arena *arena, struct error *err);

/* Where the named lengths come from. The config may be NULL. */
struct sizes {
    const struct mapping *mapping;
    const json_t *config;
};

/* Takes a number, a key of the config or a `size`. It is not positive if that is unknown. */
int64_t layout_size(struct sizes sizes, const char *word);
/* The rule must have patterns. `parts` has the shape of each part, or is NULL. `own` may then be NULL, and padding
 * whose length nothing shows is empty. */
int layout_solve(struct layout *layout, const struct rule *rule, struct sizes sizes, const struct shape *own,
                 const struct shape *parts, struct error *err);
/* The length of all the padding, on the axis that is cut. */
int64_t layout_padding(const struct layout *layout);

/* The tensors must have the shapes of the layout, and the parts one dtype. Padding is zeros. */
struct tensor *layout_cut(const struct layout *layout, struct arena *arena, struct tensor *own, size_t part) NEVER_NULL;
struct tensor *layout_join(const struct layout *layout, struct arena *arena, struct tensor **parts) NEVER_NULL;
/* Gives an own tensor of the layout `from` the padding of `to`, which is cut short or filled up with zeros. The two
 * must be of one rule and one config, with one term of padding. */
struct tensor *layout_repad(const struct layout *from, const struct layout *to, struct arena *arena,
                            struct tensor *own) NEVER_NULL;
