/* The layouts that `convert --to` writes without a template. */
#include "base/checked.h"
#include "codec/pickle_json.h"
#include "convert/schedule.h"
#include "export/hf_assets.h"
#include "export/pytree.h"
#include "export/resume.h"
#include "model/masters.h"

static const char CALLBACKS[] = "{\"TrainerControl\": {\"args\": {}, \"attributes\": {}}}";

static int64_t world_size(const struct export *export)
{
    return export->options->world_size ? export->options->world_size : export->source->from->traits.world_size;
}

/* The Trainer's schedulers are all a LambdaLR, whose state is little more than its step. */
static void add_scheduler(struct export *export, const char *name)
{
    struct pickle *heap = export->values;
    struct value blank = value_new_dict(heap, NULL, 0), none = value_new_none(heap);
    struct value pair = value_new_list(heap, (struct value[]){none, none}, 2);
    dict_add(heap, blank, "base_lrs", pair);
    dict_add(heap, blank, "last_epoch", value_new_int(heap, 0));
    dict_add(heap, blank, "_step_count", value_new_int(heap, 1));
    dict_add(heap, blank, "_last_lr", pair);
    dict_add(heap, blank, "lr_lambdas", pair);
    struct rewriter *rewriter = export_rewriter(export, &export->conversion->fit, &export->conversion->report);
    export_add_value(export, name, rewrite(rewriter, "scheduler", blank), UNPICKLER_WEIGHTS_ONLY);
}

/* A resumed Trainer takes these from its state, whatever its arguments say. */
static struct value with_intervals(struct export *export, struct value state)
{
    static const struct {
        const char *megatrons, *trainers;
    } keys[] = {{"log_interval", "logging_steps"}, {"eval_interval", "eval_steps"}, {"save_interval", "save_steps"}};
    struct buffer told = {0};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        if (value_is_set(value_get(state, keys[i].trainers)))
            continue;
        int64_t steps = value_int_or(value_get(megatron_args(export->source), keys[i].megatrons), 0);
        if (steps > 0)
            state = dict_with(export->values, state, keys[i].trainers, value_new_int(export->values, steps));
        buffer_printf(&told, "%s%s %lld (%s)", told.length ? ", " : "", keys[i].trainers,
                      (long long)(steps > 0 ? steps : 500), steps > 0 ? "Megatron's" : "the default");
    }
    if (told.length)
        report_note(&export->conversion->report,
                    "makes a resumed Trainer take %s, whatever its arguments; set others in trainer_state.json, or use "
                    "--like",
                    buffer_text(&told));
    buffer_free(&told);
    return state;
}

/* Before release 5, the Trainer takes its batch size for each device from this file. */
static void add_trainer_state(struct export *export, const char *name)
{
    struct pickle *heap = export->values;
    struct report *report = &export->conversion->report;
    struct cursor extras = cursor_at_extras(export->source), saved = cursor_child(extras, "trainer_state");
    struct value state = value_is_dict(saved.value) ? saved.value : value_new_dict(heap, NULL, 0);
    int64_t before = export->source->from->traits.world_size, after = export->options->world_size, total;
    int64_t batch = value_int_or(
        value_get(state, "train_batch_size"),
        value_int_or(cursor_child(cursor_child(extras, "ds_config"), "train_micro_batch_size_per_gpu").value, 0));
    for (int64_t rank = 0;
         cursor_exists(cursor_child(extras, arena_format(&export->arena, "rng_state_%lld", (long long)rank))); rank++)
        before = rank + 1;
    if (after && checked_mul(batch, max_i64(before, 1), &total) && total % after == 0)
        batch = total / after;
    if (batch <= 0 && after && batch_of(export->source) % after == 0)
        batch = batch_of(export->source) / after;
    if (batch <= 0)
        report_note(report, "says train_batch_size 1 in trainer_state.json, since the source does not tell it; "
                            "transformers 4 would train with that, so correct it there, or use --like");
    state = with_intervals(export, state);
    if (export->conversion->fit.step < 0)
        report_refusal(report, "nothing in the source tells its step");
    if (!value_is_set(value_get(state, "stateful_callbacks"))) /* The Trainer looks its own up when it next saves. */
        state = dict_with(heap, state, "stateful_callbacks",
                          value_parse_json(heap, CALLBACKS, strlen(CALLBACKS), name, &(struct error){0}));
    state = dict_with(heap, state, "global_step", value_new_int(heap, (int64_t) export->conversion->fit.step));
    export_add_json(export, name, dict_with(heap, state, "train_batch_size", value_new_int(heap, max_i64(batch, 1))));
    report_taken(report, saved.entry);
}

/* The Trainer numbers its files of generators only if there are several ranks. They cannot be renamed from one kind to
 * the other, since a GPU's generator then has another form too. */
static void add_generators(struct export *export)
{
    static const char *const copied[] = {"rng_state.pth", "rng_state_*.pth", "scaler.pt", NULL};
    int64_t ranks = export->options->world_size, rank, served = 0;
    bool has_generators = false;
    vec_each (file, &export->source->from->files->files) {
        const char *name = text_after((*file)->name, "../") ? text_after((*file)->name, "../") : (*file)->name;
        bool is_numbered = text_scan(name, "rng_state_#.pth", &rank);
        if (!text_matches_any(name, copied) || (*file)->fault || (ranks && is_numbered && rank >= ranks))
            continue;
        const char *output = arena_format(&export->arena, "resume/%s", name);
        if (!export_add_edited_file(export, output))
            export_add_copy(export, output, *file, false);
        export_take(export, arena_format(&export->arena, "extra/%.*s", (int)strcspn(name, "."), name));
        has_generators |= text_after(name, "rng_state") != NULL;
        served += ranks == 1 ? text_is(name, "rng_state.pth") : is_numbered;
    }
    if (has_generators && served < ranks)
        report_note(&export->conversion->report,
                    "lacks the random number generators of %lld of the %lld ranks, which start from the job's seed",
                    (long long)(ranks - served), (long long)ranks);
}

static void add_trainer_files(struct export *export)
{
    add_scheduler(export, "resume/scheduler.pt");
    add_trainer_state(export, "resume/trainer_state.json");
    add_generators(export);
}

static void plan_to_hf(struct export *export)
{
    export_switch_to(export, plain_model(export, (struct plain_form){.ties_once = true, .saved_experts = true}), 0);
    plan_hf(export);
}

static bool has_frozen_weight(const struct model *model)
{
    model_each_param (param, model)
        if (param->weight && param->weight->tied_to == NONE && !param_is_optimized(param))
            return true;
    return false;
}

/* Ids get their names from a config.json only if it says which release wrote it, which one made from arguments does
 * not. Nor does it say which weights are frozen. */
static void add_names(struct export *export)
{
    struct buffer text = {0};
    param_list trained = {0};
    bool has_names = true;
    model_optimized(export->model, &trained);
    vec_each (param, &trained) {
        buffer_printf(&text, "%s\n", (*param)->fqn);
        has_names &= !fqn_is_id((*param)->fqn);
    }
    bool has_release = value_is_set(value_get(export_config(export), "transformers_version"));
    if (has_names && (!has_release || (trained.count && has_frozen_weight(export->model))))
        export_add_text(export, "resume/ckptfs.names", buffer_text(&text));
    buffer_free(&text);
    vec_free(&trained);
}

static void plan_to_trainer(struct export *export)
{
    struct plain_form form = {
        .has_optimizer = true, .has_trainer_groups = true, .needs_order = true, .ties_once = true};
    export_switch_to(export, plain_model(export, form), 0);
    plan_hf(export);
    export_add_value(export, "resume/optimizer.pt", optimizer_value(export, true), UNPICKLER_OF_OPTIMIZER);
    add_names(export);
    add_trainer_files(export);
}

static void plan_to_trainer_fsdp(struct export *export)
{
    struct plain_form form = {.has_optimizer = true,
                              .has_trainer_groups = true,
                              .weights_folder = "pytorch_model_fsdp_0",
                              .optimizer_folder = "optimizer_0"};
    export_switch_to(export, plain_model(export, form), world_size(export));
    if (!model_find(export->source->saved, "extra/adapter_config"))
        hf_check_names(export, settings_json(export_config(export), &export->arena));
    plan_dcp(export);
    add_trainer_files(export);
}

/* A DCP source keeps its keys, so that its own script loads it. Any other gets `scheduler` and `step` beside the usual.
 */
static void plan_to_dcp(struct export *export)
{
    struct conversion *conversion = export->conversion;
    const struct model *source = export->source;
    if (source->from->keys.count && !source->master_count) {
        export_switch_to(export, source, export->options->world_size);
        export->keeps_keys = true;
    } else {
        export_switch_to(export, plain_model(export, (struct plain_form){.has_optimizer = true}), world_size(export));
        export->more_items = value_new_dict(export->values, NULL, 0);
        if (value_is_dict(conversion->fit.scheduler.value) &&
            !value_obstacle(conversion->fit.scheduler.value, UNPICKLER_FREE)) {
            dict_add(export->values, export->more_items, "scheduler", conversion->fit.scheduler.value);
            report_taken(&conversion->report, conversion->fit.scheduler.entry);
        }
        if (conversion->fit.step >= 0)
            dict_add(export->values, export->more_items, "step",
                     value_new_int(export->values, (int64_t)conversion->fit.step));
    }

    plan_dcp(export);
}

static void plan_to_universal(struct export *export)
{
    const char *obstacle =
        model_has_optimizer(export->source) ? obstacle_to_universal(export->source) : "the source has no optimizer";
    struct error stale;
    if (obstacle) {
        export_refuse(export, "%s", obstacle);
        return;
    }
    if (masters_check_sample(export->source, &stale) < 0)
        export_refuse_inexact(export, "%s", stale.text);
    plan_universal(export);
    struct fit *fit = &export->conversion->fit;
    if (!model_find(export->source, "extra/trainer_state") || !value_is_dict(fit->scheduler.value) ||
        value_obstacle(fit->scheduler.value, UNPICKLER_WEIGHTS_ONLY))
        return;
    export_add_value(export, "resume/scheduler.pt", fit->scheduler.value, UNPICKLER_WEIGHTS_ONLY);
    report_taken(&export->conversion->report, fit->scheduler.entry);
    add_trainer_state(export, "resume/trainer_state.json");
    add_generators(export);
}

const struct target TARGETS[TARGET_COUNT] = {
    {.name = "hf", .holds = HOLDS_WEIGHTS, .plan = plan_to_hf, .arch = ARCH_HF},
    {.name = "trainer", .holds = HOLDS_ALL, .plan = plan_to_trainer, .arch = ARCH_HF_FUSED},
    {.name = "trainer-fsdp", .holds = HOLDS_ALL, .plan = plan_to_trainer_fsdp, .arch = ARCH_HF_FUSED},
    {.name = "dcp", .holds = HOLDS_ALL, .plan = plan_to_dcp},
    {.name = "megatron", .holds = HOLDS_ALL, .plan = plan_megatron, .arch = "megatron"},
    {.name = "universal", .holds = HOLDS_ALL, .plan = plan_to_universal},
    {.name = "orbax", .holds = HOLDS_ALL, .plan = plan_to_orbax},
};
