/* For the files that each make one kind of export. */
#pragma once

#include "export/export.h"
#include "export/torch_file.h"

typedef VEC(const struct member *) members;

struct export_file *export_add(struct export *export, const char *name,
                               void (*build)(const struct export *, const struct export_file *, struct vfile *),
                               const void *subject);
void export_add_text(struct export *export, const char *name, const char *text);
/* A copy of a file; `is_original` if it is one of the checkpoint's. */
void export_add_copy(struct export *export, const char *name, struct file *file, bool is_original);
/* The export frees it. */
struct file *export_open(struct export *export, const char *folder, const char *name);
json_t *export_keep(struct export *export, json_t *value);
void export_note(struct export *export, const char *format, ...) PRINTF_LIKE(2);

enum { CARRIES_MODEL = 1, CARRIES_OPTIMIZER = 2, CARRIES_EXTRAS = 4 };
/* Refuses an export that would silently lack what damage has taken, and notes what else it will lack. */
void export_check(struct export *export, unsigned carries);

bool has_states(const struct view *view);
bool has_optimizer(const struct view *view);
/* The present tensors of one role. */
void members_of(const struct view *view, enum role role, members *list);
/* A tensor, or the Python number that it was saved as. */
void write_member(struct torch_writer *writer, const struct member *member);

void plan_model_safetensors(struct export *export);
void plan_optim_safetensors(struct export *export);
void plan_hf(struct export *export);
void plan_state(struct export *export);
void plan_optimizer(struct export *export);
void plan_dcp(struct export *export);
void plan_universal(struct export *export);
bool offers_optimizer(const struct view *view);
bool offers_universal(const struct view *view);
