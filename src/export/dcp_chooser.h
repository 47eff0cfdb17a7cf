/* Shared by the two files that choose the keys of the dcp/ export. */
#pragma once

#include "export/dcp.h"

struct chooser {
    struct export *export;
    struct pickle *heap;
    struct dcp_plan *plan;
    const struct model *model, *template; /* the template is NULL for the default keys */
    struct map template_keys;             /* by the path of the entry that each became */
    struct map taken;
    struct container weights;
    VEC(struct saved_optimizer) optimizers;
};

/* dcp_keys.c */
/* A container, or any place below one. */
struct container container_below(struct chooser *chooser, struct container place, struct value step);
struct container container_below_name(struct chooser *chooser, struct container place, const char *name);
const char *joined_steps(struct chooser *chooser, struct value steps);
const char *full_key_name(struct chooser *chooser, const char *folder, const char *key);
/* A key without a name gets the one that its steps give. */
void chooser_add(struct chooser *chooser, struct out_key key);
struct out_key repeat_key(const struct flat_key *known);
/* The value must have been accepted by export_carry_value(). */
void chooser_add_value(struct chooser *chooser, struct container place, struct value value);

/* dcp_items.c */
/* Whether the items that hold the saved groups can be copied as they are. */
bool chooser_can_keep_groups(struct chooser *chooser);
void chooser_add_items(struct chooser *chooser, bool keeps_groups);
