/* The four forms of one tensor's file, both ways. */
#pragma once

#include "export/vfile.h"

enum form { FORM_NPY, FORM_BIN, FORM_SAFETENSORS, FORM_PT, FORM_COUNT };

/* With the dot. */
const char *form_suffix(enum form form);
/* The form that a name ends in; FORM_COUNT if none. */
enum form form_of_name(const char *name);
bool form_holds(enum form form, const struct region *region);

/* `key` names the tensor inside a safetensors file; `path` is for errors, and is borrowed. */
struct vfile *form_make(enum form form, const struct region *region, const char *key, const char *path) NEVER_NULL;

/* Makes a tensor of what a user wrote in this form. A .bin file says nothing of itself, so `like` does. */
int form_read(enum form form, struct window window, const struct region *like, struct tensor *value,
              struct arena *arena, struct error *err);
