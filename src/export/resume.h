/* Shared by the files of the resume/ export, which is what `ckptfs convert` writes. */
#pragma once

#include "convert/rewrite.h"
#include "export/exporter.h"

/* It lives as long as its export, and does not change once that is planned. */
struct conversion {
    struct fit fit;
    struct locations locations;
    struct report report;
    const char *flags; /* for Megatron: what follows --load OUT in the line that says how to resume; else NULL */
};

/* resume.c: from now on the export is made of this model, cut among so many ranks if that is not 0. */
void export_switch_to(struct export *export, const struct model *model, int64_t ranks);
/* Takes over the reference to the model, and drops it with the export. */
const struct model *export_keep(struct export *export, const struct model *model);
/* Counts the source's extras that match the glob as carried. */
void export_take(struct export *export, const char *glob);

/* megatron.c: writes a save folder for the job that the template, or else the options, describe. */
void plan_megatron(struct export *export);

/* mirror.c: adds a file for each of the template's, but for those of DCP. */
void mirror_template(struct export *export);

/* mirror_file.c: each adds the rewritten file. They return false, and add nothing, if the file would stay the same. */
struct mirrored {
    struct file *file;
    const char *label; /* its folder under extra/, or "" for a file of the model or the optimizer */
    int64_t rank;      /* or NONE */
    bool holds_copy;   /* as in struct rewriter */
};

bool mirror_torch(struct export *export, const char *name, struct mirrored mirrored);
bool mirror_safetensors(struct export *export, const char *name, struct mirrored mirrored);
bool mirror_json(struct export *export, const char *name, struct mirrored mirrored);
#define FIRST_SHARD_OF_STATES "pytorch_optim-00001.bin"
/* False unless the file is the index of an optimizer that has no states yet. Adds the index and a shard for them. */
bool mirror_empty_index(struct export *export, const char *name, struct file *file);
/* Pickles a value that the rewriter has made. */
void write_rewritten(struct torch_writer *writer, const struct rewriter *rewriter, struct value value);
/* A rewriter that lives as long as the export. */
struct rewriter *export_rewriter(struct export *export, const struct fit *fit, struct report *report) NEVER_NULL;
/* Adds a JSON file as Python would write the value. */
struct export_file *export_add_json(struct export *export, const char *name, struct value value);

/* side_files.c: takes the name in the export of a file that would be copied. If an edit has changed or dropped what the
 * file holds, it writes the file anew, leaves it out or refuses the export, and returns true. */
bool export_add_edited_file(struct export *export, const char *name);
/* For a DCP folder with the source's own items and files: refuses it if one of those would keep an unedited value. */
void export_check_edited_items(struct export *export);

/* plain_model.c: gives the source as a plain optimizer's job has it: masters for weights, and no `fp32` state. */
struct plain_form {
    bool has_optimizer, has_trainer_groups, needs_order;
    bool ties_once, saved_experts; /* as save_pretrained writes them */
    const char *weights_folder, *optimizer_folder;
};

const struct model *plain_model(struct export *export, struct plain_form form);
/* The dict of the model's config.json, or an absent value. */
struct value export_config(struct export *export);
