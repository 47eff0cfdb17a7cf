/* resume/, the folder that another trainer resumes from: the source's values in the layout of --like or of --to. */
#include "export/resume.h"

#include "base/checked.h"
#include "convert/carry.h"
#include "convert/from_megatron.h"
#include "convert/schedule.h"
#include "export/pytree.h"
#include "model/groups.h"
#include "model/optax.h"
#include "tensor/derive.h"

const struct model *export_keep(struct export *export, const struct model *model)
{
    model_keep(&export->arena, model);
    return model;
}

void export_take(struct export *export, const char *glob)
{
    for (size_t i = 0; i < export->source->extras.count; i++) {
        const struct entry *extra = model_extra_at(export->source, (int64_t)i);
        if (extra && glob_matches(glob, extra->path))
            report_taken(&export->conversion->report, extra);
    }
}

static void free_view(void *view)
{
    view_free(view);
}

void export_switch_to(struct export *export, const struct model *model, int64_t ranks)
{
    struct spec spec = {0};
    struct error never;
    if (ranks)
        spec_parse(&spec, arena_format(&export->arena, "dim0=%lld", (long long)ranks), ",", &never);
    struct view *view = view_make(model, &spec, &never);
    arena_defer(&export->arena, free_view, view);
    export->view = view;
    export->model = model;
}

/* What no file has had a place for would be lost without a word, so it is looked for here, once for all layouts. */
static void check_all_written(struct export *export)
{
    struct report *report = &export->conversion->report;
    const struct model *model = export->model;
    entry_list entries = {0};
    model_entries(model, &entries);
    vec_each (each, &entries) {
        const struct entry *entry = *each;
        if (entry->role != ROLE_EXTRA && shape_count(&entry->tensor->shape) &&
            !map_get(&report->written, entry->path) && !map_get(&export->accounted, entry->root_path))
            report_refusal(report, "the template's files have no place for %s%s", entry->path,
                           entry->stored ? " that can be rewritten" : "; save the template after a step");
    }
    vec_free(&entries);
    for (size_t g = 0; !model->from->keys.count && g < model->groups.count; g++)
        if (!map_get(&report->written, arena_format(&export->arena, "group %zu", g)))
            report_refusal(report, "the template keeps its optimizer's groups in a form that cannot be rewritten; save "
                                   "optimizer.state_dict()");
}

static void plan_like(struct export *export)
{
    struct conversion *conversion = export->conversion;
    struct report *report = &conversion->report;
    fit_model(&conversion->fit, report);
    if (!conversion->fit.model)
        return;
    export_switch_to(export, conversion->fit.model, 0);
    if (export->model->from->traits.is_pytree) {
        mirror_pytrees(export);
        check_all_written(export);
        return;
    }
    locations_find(&conversion->locations, &conversion->fit, report);
    if (export->model->from->keys.count)
        plan_dcp(export);
    mirror_template(export);
    check_all_written(export);
    if (cursor_exists(conversion->fit.scheduler) && !report->has_scheduler && model_has_optimizer(export->model))
        report_inexact(report, "the template has no scheduler, so the source's would be lost");
    map_free(&export->accounted); /* It has the template's paths, and the account is of the source's. */
}

static void note_list(struct export *export, const char *heading, const strings *list)
{
    struct buffer names = {0};
    list_some(&names, list);
    if (list->count)
        export_note(export, "%s: %s", heading, buffer_text(&names));
    buffer_free(&names);
}

static void say_report(struct export *export, const struct report *report)
{
    const struct difference *first = report->differences.at;
    if (report->differences.count)
        export_refuse(export,
                      "the source and the template differ in %zu way%s, such as the %s of %s (%s, against %s); `ckptfs "
                      "convert --dry-run` lists them",
                      report->differences.count, report->differences.count == 1 ? "" : "s", first->what, first->name,
                      first->in_source, first->in_template);
    if (report->refusal)
        export_refuse(export, "%s", report->refusal);
    vec_each (line, &report->inexact)
        export_refuse_inexact(export, "%s", *line);
    vec_each (line, &report->notes)
        export_note(export, "%s", *line);
    note_list(export, "takes from the template what the source lacks", &report->from_template);
    note_list(export, "works out from the source's step, as the template counts them", &report->worked_out);
    entry_list entries = {0};
    model_entries(export->source, &entries);
    vec_each (entry, &entries)
        if (map_get(&report->taken, (*entry)->root_path))
            export_carry(export, *entry);
    vec_free(&entries);
}

static void free_conversion(void *context)
{
    struct conversion *conversion = context;
    locations_free(&conversion->locations);
    report_free(&conversion->report);
    fit_free(&conversion->fit);
}

static void check_source(const struct model *source, struct report *report)
{
    struct error err;
    entry_list entries = {0};
    model_entries(source, &entries);
    vec_each (entry, &entries)
        if ((*entry)->role != ROLE_EXTRA && tensor_is_damaged((*entry)->tensor) &&
            tensor_check((*entry)->tensor, &err) < 0)
            report_refusal(report, "%s: %s", (*entry)->path, err.text);
    vec_free(&entries);
    if ((source->from->traits.lost_weights || source->from->traits.lost_states) && !source->is_filtered)
        report_refusal(report, "%s", problems_first(source->from->problems, &report->arena));
    else if (problems_have_damage(source->from->problems))
        report_inexact(report, "the source is damaged: %s", problems_first(source->from->problems, &report->arena));
    model_each_param (param, source)
        if (param->lost_state && param->state_count)
            report_refusal(report, "%s has lost its state %s; `ckptfs check` says more", param->fqn, param->lost_state);
}

static void note_mapping(void *report, const struct problem *problem)
{
    report_note(report, "%s", problem->text);
}

static void map_source(struct export *export, struct report *report)
{
    const struct target *target = export->options->target;
    struct arch_options options = export->options->arch;
    struct problems notes;
    struct error err;
    if (target && !target->arch)
        return;
    options.only_weights = !(export->holds & HOLDS_OPTIMIZER);
    options.explains = true;
    problems_init(&notes);
    const struct model *mapped = arch_convert(export->source, target ? target->arch : NULL, &options, &notes, &err);
    if (mapped && mapped != export->source)
        problems_each(&notes, note_mapping, report);
    if (mapped)
        export->source = export_keep(export, mapped);
    else
        report_refusal(report, "%s", err.text);
    problems_free(&notes);
}

void plan_resume(struct export *export)
{
    const struct export_options *options = export->options;
    struct conversion *conversion = arena_new(&export->arena, struct conversion);
    struct report *report = &conversion->report;
    export->conversion = conversion;
    export->like = NULL;
    export->holds = options->target ? options->target->holds : HOLDS_ALL;
    if (export->holds & HOLDS_OPTIMIZER) {
        check_source(export->model, report);
        export->source = export_keep(export, prime_in_memory(export->model, export->view->base, report));
        export->source = export_keep(export, optax_to_torch(export->source));
    }
    map_source(export, report);
    bool to_megatron = options->target ? options->target->plan == plan_megatron : saved_by_megatron(options->like);
    if (export->holds & HOLDS_OPTIMIZER && saved_by_megatron(export->source) && !to_megatron)
        export->source =
            export_keep(export, from_megatron(export->source, options->target ? NULL : options->like, report));
    fit_begin(&conversion->fit, export->source,
              options->target ? export->source : export_keep(export, optax_to_torch(options->like)));
    arena_defer(&export->arena, free_conversion, conversion);
    carry_forgive(&conversion->fit, report);
    if (export->holds & HOLDS_OPTIMIZER)
        pytree_check_moments(export->source, options->target ? NULL : conversion->fit.template, report);
    if (export->holds & HOLDS_OPTIMIZER && saved_by_megatron(export->source))
        megatron_forgive(export->source, report);
    export->model = export->source;
    if (!report->refusal && options->target)
        options->target->plan(export);
    else if (!report->refusal && to_megatron && value_is_set(megatron_args(options->like)) &&
             !value_length(options->like->from->weights.steps))
        plan_megatron(export);
    else if (!report->refusal) /* This takes fsdp_dtensor too, and a save of Megatron-Core without arguments. */
        plan_like(export);
    say_report(export, report);
}

/* The first row of which the export has a file counts. */
static const struct {
    const char *const *files;
    const char *call;
} RESUMES[] = {
    {(const char *const[]){"*/latest_universal", NULL},
     "engine.load_checkpoint(%s), or the Trainer's resume_from_checkpoint, with \"checkpoint\": {\"load_universal\": "
     "true} in DeepSpeed's config"},
    {(const char *const[]){"*/trainer_state.json", NULL}, "trainer.train(resume_from_checkpoint=%s)"},
    {(const char *const[]){"*.ckpt", NULL}, "trainer.fit(model, ckpt_path=%s)"},
    {(const char *const[]){"*/latest", NULL}, "engine.load_checkpoint(%s)"},
    {(const char *const[]){"*/pytorch_model_fsdp*", "*/random_states_*", NULL}, "accelerator.load_state(%s)"},
    {(const char *const[]){"*/*/_METADATA", NULL},
     "manager.restore(STEP, args=...), where %s is the folder STEP of the CheckpointManager's directory"},
    {(const char *const[]){"*/_METADATA", NULL},
     "checkpointer.restore(%s, state); a CheckpointManager finds it as STEP/default, or as STEP/NAME in a Composite"},
    {(const char *const[]){"*.metadata", NULL}, "dcp.load(state, checkpoint_id=%s)"},
    {(const char *const[]){"*/model_world_size_*", NULL},
     "manager.load_checkpoint(%s); for verl's resume_from_path it must be global_step_N/actor"},
    {(const char *const[]){"*_group.bin", NULL},
     "booster.load_model and booster.load_optimizer, from the folders in %s"},
    {(const char *const[]){"*/adapter_config.json", NULL}, "PeftModel.from_pretrained(base, %s)"},
    {(const char *const[]){"*/config.json", NULL}, "from_pretrained(%s)"},
    {(const char *const[]){"*", NULL}, "the new job's own loading code, from %s"},
};

void export_describe_resume(const struct export *export, const char *path, struct buffer *out)
{
    if (export->conversion->flags) {
        buffer_puts(out, "--load ");
        json_write_string(out, path);
        buffer_puts(out, export->conversion->flags);
        return;
    }
    for (size_t i = 0; i < COUNT_OF(RESUMES); i++) {
        vec_each (file, &export->files) {
            if (!text_matches_any((*file)->name, RESUMES[i].files))
                continue;
            const char *place = strstr(RESUMES[i].call, "%s");
            buffer_add(out, RESUMES[i].call, (size_t)(place - RESUMES[i].call));
            json_write_string(out, path);
            buffer_puts(out, place + strlen("%s"));
            return;
        }
    }
}
