/* What the files that each plan one kind of export share. This header is private to src/export. */
#pragma once

#include "codec/pickle_build.h"
#include "export/export.h"
#include "export/torch_file.h"
#include "model/groups.h"

/* export.c: adding files. */
typedef void file_builder(const struct export *export, const struct export_file *file, struct vfile *out);
struct export_file *export_add(struct export *export, const char *name, file_builder *build, const void *subject);
struct export_file *export_add_text(struct export *export, const char *name, const char *text);
/* Adds a torch.save of a value that export_carry_value() has accepted. */
void export_add_value(struct export *export, const char *name, struct value value, enum unpickler unpickler);
/* Adds a copy of a file; `is_original` if that is one of the checkpoint's. */
void export_add_copy(struct export *export, const char *name, struct file *file, bool is_original);
/* Opens a file that the checkpoint does not list. The export frees it. */
struct file *export_open(struct export *export, const char *folder, const char *name);

/* account.c: an export is exact, or says what it lacks, or is refused. A plan reports each entry that it carries, and
 * export_account() then speaks for all the others, so that nothing can be left out in silence. */
void export_carry(struct export *export, const struct entry *entry);
/* Says that an entry is left out. The format continues "leaves out PATH". */
void export_leave_out(struct export *export, const struct entry *entry, const char *format, ...) PRINTF_LIKE(3);
void export_note(struct export *export, const char *format, ...) PRINTF_LIKE(2);
/* Every read of the export fails with the first of these reasons. */
void export_refuse(struct export *export, const char *format, ...) PRINTF_LIKE(2);
/* For what the loader would take without complaint and then get wrong. It is refused, or with --inexact noted. */
void export_refuse_inexact(struct export *export, const char *format, ...) PRINTF_LIKE(2);
/* Carries a value with all the entries that it refers to, if it and its key can be written for that unpickler.
 * Otherwise it returns false, and counts the value as left out under the key that `owner` has it by. */
bool export_carry_value(struct export *export, struct value value, enum unpickler unpickler, const char *owner,
                        struct value key);
void export_account(struct export *export);

/* state_dict.c: the dicts of an optimizer, made in the export's heap with a reference for each entry. */
/* A parameter's states in the form that they were saved in. */
struct value states_value(struct export *export, const struct param *param, enum unpickler unpickler);
/* The state dict, keyed by position or by FQN. */
struct value optimizer_value(struct export *export, bool by_position);
/* A group's dict without the options that cannot be written; `tensors` gives tensor options their saved form. */
struct value writable_group(struct export *export, struct value group, struct value tensors, enum unpickler unpickler);

void plan_model_safetensors(struct export *export);
void plan_optim_safetensors(struct export *export);
void plan_hf(struct export *export);
void plan_state(struct export *export);
void plan_optimizer(struct export *export);
void plan_dcp(struct export *export);
void plan_universal(struct export *export);
void plan_resume(struct export *export);
const char *obstacle_to_optim_safetensors(const struct model *model);
const char *obstacle_to_optimizer(const struct model *model);
const char *obstacle_to_universal(const struct model *model);
