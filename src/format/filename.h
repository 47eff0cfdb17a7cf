/* What the name of a file or folder says of it, by the customs that trainers share. Letter case is ignored. */
#pragma once

#include "format/saved.h"

enum { PRIORITY_UNUSUAL = 1000 };

/* Whether the name is that of a model, an optimizer, or something saved beside them. */
enum part_role filename_role(const char *name);
/* The name's place, from 1, among those under which loaders look for a model; otherwise PRIORITY_UNUSUAL. */
int filename_priority(const char *name);
/* Whether a sub-folder of this name holds only a model, or only an optimizer. */
bool filename_is_part_folder(const char *name);

/* Whether the name ends as files of tensors do, such as in .pt or .safetensors. */
bool filename_has_data_suffix(const char *name);
/* The length of the name without such a suffix. */
size_t filename_stem_length(const char *name);

/* A number within a name. */
struct name_number {
    size_t start, end; /* The offsets of its digits. */
    int value;
    int padding; /* Its width, if it starts with a zero; otherwise 0. */
};

/* Finds the first number of at most six digits that has `before` in front of it and `after` behind it. If `before`
 * starts with a letter, it must start a word. */
bool filename_number(const char *name, const char *before, const char *after, struct name_number *number);
/* The name without its data suffix, without the bytes from `start` to `end`, and without the separators before those.
 * It is "ranks" if nothing else is left. */
const char *filename_stem_without(struct arena *arena, const char *name, size_t start, size_t end);
