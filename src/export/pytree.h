/* Writes Orbax's plainest form, which any release since 0.6 restores on any mesh: a `_METADATA` with the tree, and a
 * folder of uncompressed zarr 2 chunks for each array. This header is private to src/export. */
#pragma once

#include "export/resume.h"

/* pytree.c: `path` is the array's folder, below resume/. */
void pytree_add_array(struct export *export, const char *path, struct tensor *tensor);
/* Adds a leaf to the dict that becomes `tree_metadata`. `keys` is its `key_metadata`. A leaf that is no array or string
 * is an empty container of that type. */
void pytree_add_leaf(struct export *export, struct value leaves, struct value label, struct value keys,
                     const char *type);
void pytree_add_metadata(struct export *export, const char *path, struct value leaves, struct value custom);
/* Says that the optimizer's options are not carried, since a JAX job has them in its code. */
void pytree_note_options(struct export *export);
/* Says what is assumed of `mu` and `nu`. `template` is NULL for a target. */
void pytree_check_moments(const struct model *source, const struct model *template, struct report *report);
/* Gives an export that is no conversion the moments of optax's Adam under torch's names, and its count as their steps.
 */
void pytree_use_torch_states(struct export *export);
void plan_to_orbax(struct export *export);

/* pytree_like.c: adds the files of a template that is a pytree, for the fitted model. */
void mirror_pytrees(struct export *export);
