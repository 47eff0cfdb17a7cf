#include "export/exporter.h"
#include "export/pytree.h"

const struct export_kind EXPORT_KINDS[EXPORT_KIND_COUNT] = {
    {.name = "dcp", .is_folder = true, .holds = HOLDS_ALL, .masters = MASTERS_AS_STATES, .plan = plan_dcp},
    {.name = "hf", .is_folder = true, .holds = HOLDS_WEIGHTS, .forgives_lacks = true, .plan = plan_hf},
    {.name = "model.safetensors", .holds = HOLDS_WEIGHTS, .plan = plan_model_safetensors},
    {.name = "optim.safetensors",
     .holds = HOLDS_OPTIMIZER,
     .obstacle = obstacle_to_optim_safetensors,
     .plan = plan_optim_safetensors},
    {.name = "optimizer.pt",
     .holds = HOLDS_OPTIMIZER,
     .obstacle = obstacle_to_optimizer,
     .masters = MASTERS_AS_STATES,
     .plan = plan_optimizer},
    {.name = "resume",
     .is_folder = true,
     .is_conversion = true,
     .holds = HOLDS_ALL,
     .forgives_lacks = true,
     .plan = plan_resume},
    {.name = "state.pt", .holds = HOLDS_ALL, .masters = MASTERS_AS_STATES, .plan = plan_state},
    {.name = "universal",
     .is_folder = true,
     .holds = HOLDS_ALL,
     .obstacle = obstacle_to_universal,
     .masters = MASTERS_AS_WEIGHTS,
     .forgives_lacks = true,
     .plan = plan_universal},
};

const struct export_kind *export_kind_named(const char *name)
{
    for (const struct export_kind *kind = EXPORT_KINDS; kind < EXPORT_KINDS + EXPORT_KIND_COUNT; kind++)
        if (text_is(kind->name, name))
            return kind;
    return NULL;
}

const char *export_absence(const struct export_kind *kind, const struct model *model,
                           const struct export_options *options)
{
    static const char *const lacks[][2] = {
        [HOLDS_WEIGHTS] = {"the checkpoint has no weights under model/; if they are under extra/, try --model-key",
                           "the view leaves out every weight"},
        [HOLDS_OPTIMIZER] = {"the checkpoint has no optimizer; `ckptfs prime --optimizer NAME` makes one",
                             "the view leaves out the optimizer"},
        [HOLDS_ALL] = {"the checkpoint has neither weights nor an optimizer; problems.txt may say why",
                       "the view leaves out every weight and state"},
    };
    unsigned has = (model->weight_count ? HOLDS_WEIGHTS : 0) | (model_has_optimizer(model) ? HOLDS_OPTIMIZER : 0);
    unsigned had =
        (model->saved->weight_count ? HOLDS_WEIGHTS : 0) | (model_has_optimizer(model->saved) ? HOLDS_OPTIMIZER : 0);
    if (kind->is_conversion && !options->like && !options->target)
        return "it needs --like TEMPLATE, a checkpoint that the new job has saved";
    if (!(has & kind->holds))
        return lacks[kind->holds][model->is_filtered && had & kind->holds];
    return kind->obstacle ? kind->obstacle(model) : NULL;
}

struct export *export_make(const struct export_kind *kind, const struct view *view,
                           const struct export_options *options)
{
    struct export *export = xmalloc(sizeof *export);
    *export = (struct export){.kind = kind,
                              .view = view,
                              .model = view->model,
                              .source = view->model,
                              .like = options->like,
                              .holds = kind->holds,
                              .options = options,
                              .values = pickle_new()};
    if (options->torch_states)
        pytree_use_torch_states(export);
    kind->plan(export);
    export_account(export);
    map_free(&export->accounted);
    for (size_t i = 0; kind->is_folder && i < export->files.count; i++)
        path_tree_add(&export->tree, strchr(export->files.at[i]->name, '/') + 1, export->files.at[i], true);
    return export;
}

void export_free(struct export *export)
{
    if (!export)
        return;
    path_tree_free(&export->tree);
    pickle_free(export->values);
    vec_free(&export->files);
    vec_free(&export->notes);
    vec_free(&export->side_files);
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

struct export_file *export_add(struct export *export, const char *name, file_builder *build, const void *subject)
{
    struct export_file *file = arena_new(&export->arena, struct export_file);
    *file = (struct export_file){.name = arena_strdup(&export->arena, name), .build = build, .subject = subject};
    vec_push(&export->files, file);
    return file;
}

static void build_text(const struct export *export, const struct export_file *file, struct vfile *out)
{
    (void)export;
    buffer_puts(&out->bytes, file->subject);
}

struct export_file *export_add_text(struct export *export, const char *name, const char *text)
{
    struct export_file *file = export_add(export, name, build_text, arena_strdup(&export->arena, text));
    file->completes = true;
    return file;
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

struct pickled {
    struct value value;
    enum unpickler unpickler;
};

static void build_value(const struct export *export, const struct export_file *file, struct vfile *out)
{
    const struct pickled *pickled = file->subject;
    struct torch_writer writer;
    torch_writer_begin(&writer);
    torch_writer_value(&writer, export->model, pickled->value, pickled->unpickler);
    torch_writer_end(&writer, out);
}

void export_add_value(struct export *export, const char *name, struct value value, enum unpickler unpickler)
{
    struct pickled pickled = {.value = value, .unpickler = unpickler};
    export_add(export, name, build_value, arena_copy(&export->arena, &pickled, sizeof pickled));
}

static void free_file(void *file)
{
    file_free(file);
}

struct file *export_open(struct export *export, const char *folder, const char *name)
{
    struct file *file = file_new(folder, name);
    arena_defer(&export->arena, free_file, file);
    vec_push(&export->side_files, file->path);
    return file;
}
