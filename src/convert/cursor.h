/* A cursor points at a place among a model's extras. It descends alike through the folders under extra/ and through the
 * dicts and lists of a plain value, so it finds a key whether or not the trainer flattened its state. */
#pragma once

#include "model/model.h"

/* All zeros points at nothing, and so do its children. */
struct cursor {
    const struct model *model;
    const struct path_node *folder; /* set for a folder; the rest is then empty */
    const struct entry *entry;      /* the extra that it is, or is within; NULL for a value of no model */
    struct value value;             /* absent for a tensor */
};

struct cursor cursor_at_extras(const struct model *model);
struct cursor cursor_at_value(struct value value);
/* Takes a key or a position, as text. */
struct cursor cursor_child(struct cursor parent, const char *name);
/* Appends the names of a folder's or a container's members. They are made in the arena if need be. */
void cursor_names(struct cursor parent, struct arena *arena, strings *names);

bool cursor_exists(struct cursor cursor);
/* NULL unless it points at a tensor. */
struct tensor *cursor_tensor(struct cursor cursor);
/* Takes a number, or a tensor of one element. */
bool cursor_number(struct cursor cursor, double *number);

/* The name of a container's member: its key as text, or its position. */
const char *member_name(struct arena *arena, struct value container, size_t index) NEVER_NULL;
const char *key_text(struct arena *arena, struct value key) NEVER_NULL;
