#include <stdarg.h>
#include <stdio.h>

#include "base/checked.h"
#include "export/exporter.h"

static bool has_role(const struct view *view, enum role role)
{
    vec_each (member, &view->members)
        if (member->entry->role == role && member_is_present(member))
            return true;
    return false;
}

static bool has_weights(const struct view *view)
{
    return has_role(view, ROLE_MODEL);
}

bool has_states(const struct view *view)
{
    return has_role(view, ROLE_STATE);
}

bool has_optimizer(const struct view *view)
{
    return has_states(view) ||
           (json_array_size(view->groups) && !view->spec.only.count && !globs_match(&view->spec.skip, "optim/"));
}

static bool has_either(const struct view *view)
{
    return has_weights(view) || has_optimizer(view);
}

const struct export_kind EXPORT_KINDS[] = {
    {"dcp", true, has_either, plan_dcp},
    {"hf", true, has_weights, plan_hf},
    {"model.safetensors", false, has_weights, plan_model_safetensors},
    {"optim.safetensors", false, has_states, plan_optim_safetensors},
    {"optimizer.pt", false, offers_optimizer, plan_optimizer},
    {"state.pt", false, has_either, plan_state},
    {"universal", true, offers_universal, plan_universal},
};
const size_t EXPORT_KIND_COUNT = COUNT_OF(EXPORT_KINDS);

struct export *export_make(const struct export_kind *kind, const struct view *view,
                           const struct export_options *options)
{
    struct export *export = xcalloc(1, sizeof *export);
    export->view = view;
    export->options = options;
    kind->plan(export);
    return export;
}

void export_free(struct export *export)
{
    if (!export)
        return;
    if (export->free_plan)
        export->free_plan(export->plan);
    vec_each (file, &export->opened)
        file_free(*file);
    vec_each (value, &export->values)
        json_decref(*value);
    map_free(&export->nested);
    vec_free(&export->opened);
    vec_free(&export->values);
    vec_free(&export->files);
    vec_free(&export->notes);
    arena_free(&export->arena);
    free(export);
}

struct vfile *export_build(const struct export *export, struct export_file *file)
{
    struct vfile *out = vfile_new();
    file->build(export, file, out);
    file->size_plus_one = vfile_finish(out) + 1;
    if (export->refusal && !out->refusal)
        out->refusal = xstrdup(export->refusal);
    return out;
}

uint64_t export_size(const struct export *export, struct export_file *file)
{
    if (!file->size_plus_one)
        vfile_free(export_build(export, file));
    return file->size_plus_one - 1;
}

struct export_file *export_add(struct export *export, const char *name,
                               void (*build)(const struct export *, const struct export_file *, struct vfile *),
                               const void *subject)
{
    struct export_file *file = arena_new(&export->arena, struct export_file);
    *file = (struct export_file){arena_strdup(&export->arena, name), build, subject};
    vec_push(&export->files, file);
    return file;
}

static void build_text(const struct export *export, const struct export_file *file, struct vfile *out)
{
    (void)export;
    buffer_puts(&out->bytes, file->subject);
}

void export_add_text(struct export *export, const char *name, const char *text)
{
    export_add(export, name, build_text, arena_strdup(&export->arena, text))->completes = true;
}

static void build_copy(const struct export *export, const struct export_file *file, struct vfile *out)
{
    (void)export;
    vfile_add_window(out, window_whole((struct file *)file->subject));
}

void export_add_copy(struct export *export, const char *name, struct file *file, bool is_original)
{
    export_add(export, name, build_copy, file)->original = is_original ? file : NULL;
}

struct file *export_open(struct export *export, const char *folder, const char *name)
{
    vec_push(&export->opened, file_new(folder, name));
    return export->opened.at[export->opened.count - 1];
}

json_t *export_keep(struct export *export, json_t *value)
{
    vec_push(&export->values, value);
    return value;
}

void export_note(struct export *export, const char *format, ...)
{
    char text[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    vec_push(&export->notes, arena_strdup(&export->arena, text));
}

struct tally {
    size_t count;
    const char *first;
};

static void count(struct tally *tally, bool counts, const char *path)
{
    if (counts && tally->count++ == 0)
        tally->first = path;
}

void export_check(struct export *export, unsigned carries)
{
    const struct view *view = export->view;
    const struct catalog *catalog = view->snapshot->catalog;
    struct tally extras = {0}, missing = {0}, unnamed = {0};
    bool picked = view->spec.only.count || view->spec.skip.count; /* the user has said what is wanted */
    if (!picked && ((carries & CARRIES_MODEL && catalog_fact(catalog, "lost_model")) ||
                    (carries & CARRIES_OPTIMIZER && catalog_fact(catalog, "lost_optimizer"))))
        export->refusal = arena_format(&export->arena,
                                       "it would lack tensors that are lost or could not be put together (%s). A view "
                                       "with only= or skip= exports what is left",
                                       problems_first(&view->snapshot->catalog->problems, &export->arena));
    vec_each (member, &view->members) {
        count(&extras, member->entry->role == ROLE_EXTRA && !map_get(&export->nested, member->path), member->path);
        count(&missing, member->entry->origin == ORIGIN_MISSING, member->path);
        count(&unnamed, member->entry->named_by == NAMED_NONE, member->path);
    }
    if (extras.count &&
        (carries & (CARRIES_MODEL | CARRIES_OPTIMIZER | CARRIES_EXTRAS)) == (CARRIES_MODEL | CARRIES_OPTIMIZER))
        export_note(export, "does not carry the %zu items under extra/, such as %s", extras.count, extras.first);
    if (missing.count && carries & CARRIES_OPTIMIZER)
        export_note(export, "lacks %zu missing states, such as %s; `ckptfs prime` makes them", missing.count,
                    missing.first);
    if (unnamed.count && carries & CARRIES_OPTIMIZER)
        export_note(export, "has %zu states without a parameter's name, such as %s; name them with --names",
                    unnamed.count, unnamed.first);
}

void members_of(const struct view *view, enum role role, members *list)
{
    vec_each (member, &view->members)
        if (member->entry->role == role && member_is_present(member))
            vec_push(list, member);
}

void write_member(struct torch_writer *writer, const struct member *member)
{
    (member->entry->is_number ? torch_writer_number : torch_writer_tensor)(writer, &member->whole, member->path);
}
