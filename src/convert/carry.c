#include "convert/carry.h"

#include <math.h>

#include "base/checked.h"
#include "codec/pickle_build.h"
#include "codec/pickle_write.h"
#include "convert/schedule.h"
#include "convert/scheduler.h"
#include "model/optax.h"
#include "model/steps.h"
#include "tensor/cast.h"
#include "tensor/derive.h"
#include "tensor/region.h"

// clang-format off
/* A script's own settings. Some keep counts of the run among them, so a difference from the source's is reported. */
#define SETTINGS "args", "*_args", "config", "*_config", "hyper_param*", "*_hyper_parameters", "hparams"

static const char *const JOB_NAMES[] = {
    SETTINGS, "hparams_name", "version", "checkpoint_version", "pytorch-lightning_version", "torch_version",
    "*world_size", "rank", "num_workers",
    /* Hugging Face's Trainer, and the files of a model. */
    "train_batch_size", "max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps",
    "is_*_process_zero", "is_hyper_param_search", "trial_*",
    "*config.json", "*.index.json", "*.py", "*.md", "*.jinja", "*token*.json", "*.model", "vocab.*", "merges.txt",
    /* DeepSpeed's engine. */
    "ds_version", "*param_shapes", "shared_params", "buffer_names", "sparse_tensor_module_names", "num_experts",
    "checkpoint_parallel_dimensions", "universal_checkpoint_info", "zero_stage", "partition_count", "*_paddings",
    "param_slice_mappings", "clip_grad", "dynamic_loss_scale", "overflow",
    NULL,
};
// clang-format on

enum rule { RULE_NONE, RULE_STEP, RULE_PER_STEP, RULE_EPOCH, RULE_ZERO, RULE_EMPTY, RULE_DROP };

/* What becomes of a value that the source has under no such key. The patterns match a site's name, after a dot. */
static const struct {
    enum rule rule;
    const char *const *patterns;
} RULES[] = {
    {RULE_STEP, (const char *const[]){"*.global_step", "*.global_steps", "*.step", "*.steps", "*.iteration", "*.iter",
                                      "*.iter_num", "*._batches_that_stepped", "*.optim_progress.optimizer.*.total.*",
                                      "*.optim_step_progress.total.*", NULL}},
    {RULE_PER_STEP, (const char *const[]){"*.global_samples", "*tokens_seen", "*.consumed_*samples", "*.total_flos",
                                          "*.fit_loop.epoch_loop.batch_progress.total.*", NULL}},
    {RULE_EPOCH, (const char *const[]){"*.epoch", NULL}},
    {RULE_ZERO, (const char *const[]){"*.skipped_steps", NULL}},
    {RULE_EMPTY,
     (const char *const[]){"*.log_history", "*.best_metric", "*.best_global_step", "*.best_model_checkpoint", NULL}},
    {RULE_DROP, (const char *const[]){"*.callbacks.ModelCheckpoint*", "*.callbacks.EarlyStopping*", NULL}},
};

bool describes_job(const char *name)
{
    return text_matches_any(name, JOB_NAMES);
}

static enum rule rule_of(struct arena *arena, const char *name)
{
    name = arena_format(arena, ".%s", name);
    for (size_t i = 0; i < COUNT_OF(RULES); i++)
        if (text_matches_any(name, RULES[i].patterns))
            return RULES[i].rule;
    return RULE_NONE;
}

/* The Trainer writes DeepSpeed's scheduler into a file of its own too. Any other second site is a second scheduler. */
static void note_scheduler_site(struct report *report, const struct site *site, bool is_borrowed)
{
    if (!report)
        return;
    report->has_scheduler = true;
    if (!is_borrowed || site->is_file)
        return;
    if (report->scheduler_site && !text_is(report->scheduler_site, site->name))
        report_inexact(report, "the template has the schedulers %s and %s, and the source has only one",
                       report->scheduler_site, site->name);
    report->scheduler_site = arena_strdup(&report->arena, site->name);
}

static void enter_scheduler(struct carrier *carrier, struct site *site, struct cursor own)
{
    const struct fit *fit = carrier->fit;
    double position = 0;
    bool is_elsewhere = !is_scheduler(site->source) && !is_scheduler(site->source_of_rank);
    if (!is_scheduler(site->source))
        site->source = !is_elsewhere                                                           ? site->source_of_rank
                       : fit->scheduler_count == 1 && fit->source->from->optimizers.count <= 1 ? fit->scheduler
                                                                                               : (struct cursor){0};
    site->source_of_rank = (struct cursor){0};
    site->kind = SITE_SCHEDULER;
    note_scheduler_site(carrier->report, site, is_elsewhere && cursor_exists(site->source));
    cursor_number(cursor_child(own, "last_epoch"), &position);
    const char *mismatch = cursor_exists(site->source) ? scheduler_mismatch(site->source, own, carrier->arena) : NULL;
    if (mismatch)
        report_inexact(carrier->report,
                       "the source and the template have different schedulers: only one of them has `%s`", mismatch);
    else if (!cursor_exists(site->source) && fit->scheduler_count)
        report_inexact(carrier->report,
                       "the source has several schedulers or optimizers, and none under the key %s, so the template's "
                       "could only be moved to the source's step",
                       site->name);
    else if (!cursor_exists(site->source) && fit->has_no_template)
        report_note(carrier->report, "has a scheduler at the source's step, though the source saved none; the new "
                                     "job's schedule sets the rate from there");
    else if (!cursor_exists(site->source) && (fit->step != 0 || position != 0))
        report_inexact(
            carrier->report,
            "the source has no scheduler's state, so the template's could only be moved to the source's step");
    if (mismatch) {
        report_taken(carrier->report, site->source.entry);
        site->source = (struct cursor){0};
    }
}

static struct site settle(struct carrier *carrier, struct site site, struct cursor own)
{
    if (site.kind == SITE_RUN && describes_job(site.key)) {
        site.kind = SITE_JOB;
        if (text_matches_any(site.key, (const char *const[]){SETTINGS, NULL}) && !text_is(site.key, "ds_config") &&
            cursor_exists(site.source) &&
            (site.source.folder || own.folder || !value_equal(site.source.value, own.value)))
            report_note(carrier->report, "keeps the template's `%s` as the new job's settings, and not the source's",
                        site.name);
    }
    if (site.kind != SITE_RUN)
        return site;
    if (is_scheduler(own))
        enter_scheduler(carrier, &site, own);
    else if (!site.new_from && !cursor_exists(site.source) && !cursor_exists(site.source_of_rank))
        site.new_from = site.name;
    if (site.new_from && rule_of(carrier->arena, site.name) == RULE_DROP)
        site.kind = SITE_DROPPED;
    return site;
}

/* A label may hold the world size, as verl's do, and the Trainer numbers its files only if there are several ranks. */
static struct cursor find_label(struct carrier *carrier, const char *label)
{
    static const char size[] = "world_size_";
    struct cursor folder = cursor_at_extras(carrier->fit->source);
    const char *name = label;
    for (const char *slash; (slash = strchr(name, '/')); name = slash + 1)
        folder = cursor_child(folder, arena_strndup(carrier->arena, name, (size_t)(slash - name)));
    const char *sized = strstr(name, size);
    const char *spellings[] = {name, arena_format(carrier->arena, "%s_0", name),
                               text_has_suffix(name, "_0") ? arena_strndup(carrier->arena, name, strlen(name) - 2)
                                                           : name,
                               sized ? arena_format(carrier->arena, "%.*s%s%lld", (int)(sized - name), name, size,
                                                    (long long)carrier->fit->source->from->traits.world_size)
                                     : name};
    for (size_t i = 0; *label && i < COUNT_OF(spellings); i++)
        if (cursor_exists(cursor_child(folder, spellings[i])))
            return cursor_child(folder, spellings[i]);
    return *label ? (struct cursor){0} : folder;
}

struct site site_of_file(struct carrier *carrier, const char *label, int64_t rank, struct cursor own)
{
    struct site site = {
        .name = label, .key = text_last(label, '/'), .source = find_label(carrier, label), .is_file = true};
    if (rank != NONE)
        site.source_of_rank = cursor_child(site.source, arena_format(carrier->arena, "rank%lld", (long long)rank));
    return settle(carrier, site, own);
}

/* The keys of a second state dict, such as an average of the weights, carry the wrappers of their job. */
static struct cursor child_in_any_spelling(struct carrier *carrier, struct cursor parent, const char *key)
{
    static const char *const wrappers[] = {"module.", "_orig_mod."};
    struct cursor child = cursor_child(parent, key);
    for (size_t i = 0; parent.folder && !cursor_exists(child) && i < COUNT_OF(wrappers); i++)
        child =
            cursor_child(parent, text_after(key, wrappers[i]) ? text_after(key, wrappers[i])
                                                              : arena_format(carrier->arena, "%s%s", wrappers[i], key));
    return child;
}

struct site site_below(struct carrier *carrier, const struct site *parent, const char *key, struct cursor own)
{
    struct site site = *parent;
    site.name = arena_format(carrier->arena, "%s%s%s", parent->name, *parent->name ? "." : "", key);
    site.key = key;
    site.is_file = false;
    site.source = child_in_any_spelling(carrier, parent->source, key);
    site.source_of_rank = cursor_child(parent->source_of_rank, key);
    if (text_is(key, "loss_scaler")) { /* DeepSpeed's lies among the layout of its optimizer, which is the job's. */
        site.source = cursor_exists(site.source)
                          ? site.source
                          : cursor_child(cursor_child(cursor_at_extras(carrier->fit->source), "optimizer"), key);
        site.kind = value_is_true(value_field(own.value, "dynamic")) ? SITE_RUN : SITE_JOB;
        site.new_from = NULL;
    }
    return settle(carrier, site, own);
}

bool carry_accepts(struct carrier *carrier, struct cursor source)
{
    bool is_object = value_obstacle(source.value, UNPICKLER_WEIGHTS_ONLY);
    if (value_kind(source.value) == VALUE_ABSENT ||
        (is_object && (carrier->is_plain || value_obstacle(source.value, UNPICKLER_FREE))))
        return false;
    report_taken(carrier->report, source.entry);
    return true;
}

static struct cursor source_at(const struct site *site)
{
    return cursor_exists(site->source_of_rank) ? site->source_of_rank : site->source;
}

static bool find_epoch(const struct fit *fit, double *epoch)
{
    struct cursor extras = cursor_at_extras(fit->source);
    return cursor_number(cursor_child(extras, "epoch"), epoch) ||
           cursor_number(cursor_child(cursor_child(extras, "trainer_state"), "epoch"), epoch);
}

/* Works out a count from the source's step. A script may count from 0 or from 1, which the template shows. */
static bool work_out(struct carrier *carrier, const struct site *site, double own, double *number)
{
    const struct fit *fit = carrier->fit;
    enum rule rule = site->kind != SITE_SCHEDULER  ? rule_of(carrier->arena, site->name)
                     : scheduler_counts(site->key) ? RULE_STEP
                                                   : RULE_NONE;
    double offset = fit->template_step < 0 ? 0 : own - fit->template_step;
    if (text_is(site->key, "_step_count") && cursor_number(cursor_child(fit->scheduler, "last_epoch"), number))
        return ++*number >= 0;
    if (rule == RULE_ZERO || (rule == RULE_EPOCH && find_epoch(fit, number))) {
        *number = rule == RULE_ZERO ? 0 : *number;
        return true;
    }
    if (rule == RULE_STEP && fit->step < 0)
        report_inexact(carrier->report, "nothing in the source tells its step, so %s would be the template's",
                       site->name);
    bool is_near = rule == RULE_STEP && fabs(offset) <= 1;
    bool is_proportional =
        (rule == RULE_PER_STEP || (rule == RULE_EPOCH && own != floor(own))) && fit->template_step > 0 && own != 0;
    /* A template that was saved before its first step does not show how many samples a step takes. */
    double batch = rule == RULE_PER_STEP && text_has_suffix(site->key, "samples") && fit->template_step == 0
                       ? (double)batch_of(fit->source)
                       : 0;
    if (fit->step < 0 || !(is_near || is_proportional || batch > 0))
        return false;
    *number = is_near ? fit->step + offset : is_proportional ? own * fit->step / fit->template_step : batch * fit->step;
    if (site->kind == SITE_RUN && (!is_near || offset != 0))
        report_worked_out(carrier->report, site->name);
    return true;
}

static bool find_number(struct carrier *carrier, const struct site *site, double own, double *number)
{
    bool is_saved = cursor_number(source_at(site), number);
    if (!is_saved && !work_out(carrier, site, own, number))
        return false;
    report_taken(carrier->report, is_saved ? source_at(site).entry : NULL);
    return true;
}

static void keep(struct carrier *carrier, const struct site *site)
{
    if (site->kind == SITE_RUN)
        report_from_template(carrier->report, site->new_from ? site->new_from : site->name);
}

/* A count, such as the Trainer's fractional epoch, stays a whole number where the template has one. */
static bool is_alike(struct value ours, struct value own, bool is_count)
{
    double unused;
    if (!value_is_set(own) || !value_is_set(ours))
        return value_is_set(own) || !is_scheduler(cursor_at_value(ours));
    if (value_number(own, &unused))
        return value_number(ours, &unused) &&
               !(is_count && value_kind(own) == VALUE_INT && value_kind(ours) == VALUE_FLOAT);
    if (value_is_sequence(own) || value_is_dict(own))
        return value_is_sequence(own) ? value_is_sequence(ours) : value_is_dict(ours);
    return value_kind(ours) == value_kind(own) &&
           (value_kind(own) != VALUE_OBJECT || text_is(value_class(ours), value_class(own)));
}

struct value carry_value(struct carrier *carrier, const struct site *site, struct value own)
{
    struct cursor source = source_at(site);
    double number, carried;
    if (site->kind == SITE_JOB)
        return own;
    const char *doubt = NULL;
    struct value list = site->kind == SITE_SCHEDULER
                            ? scheduler_group_list(carrier->fit, site->key, source.value, own, carrier->heap, &doubt)
                            : (struct value){0};
    if (doubt)
        report_inexact(carrier->report, "%s %s", site->name, doubt);
    if (value_is_set(list) && carry_accepts(carrier, (struct cursor){.entry = source.entry, .value = list}))
        return list;
    if (is_alike(source.value, own, rule_of(carrier->arena, site->name) == RULE_EPOCH) &&
        carry_accepts(carrier, source))
        return source.value;
    if (value_number(own, &number) && find_number(carrier, site, number, &carried))
        return value_kind(own) == VALUE_INT && fabs(carried) < 0x1p62 &&
                       (!cursor_tensor(source) || carried == floor(carried))
                   ? value_new_int(carrier->heap, (int64_t)carried)
                   : value_new_float(carrier->heap, carried);
    if (rule_of(carrier->arena, site->name) == RULE_EMPTY) {
        report_taken(carrier->report, NULL);
        return value_is_sequence(own) ? value_new_list(carrier->heap, NULL, 0) : value_new_none(carrier->heap);
    }
    if (site->kind == SITE_SCHEDULER && cursor_exists(source) && !scheduler_can_lack(site->key))
        report_inexact(carrier->report, "%s has another form in the source, and would be the template's", site->name);
    if (value_is_set(own) && (value_length(own) || !(value_is_dict(own) || value_is_sequence(own))))
        keep(carrier, site);
    return own;
}

struct tensor *carry_tensor(struct carrier *carrier, const struct site *site, struct tensor *own)
{
    struct tensor *given = cursor_tensor(source_at(site));
    struct region region = region_whole(own);
    uint8_t element[MAX_ELEMENT_BYTES];
    double number, carried;
    struct error ignored;
    if (site->kind == SITE_JOB && (!dtype_is_float(own->dtype) || region_count(&region) <= 1))
        return own;
    if (given && (carrier->may_reshape || shape_equal(&given->shape, &own->shape)) &&
        (given->dtype == own->dtype || (dtype_is_float(given->dtype) && cast_is_target(own->dtype)))) {
        report_taken(carrier->report, source_at(site).entry);
        return tensor_cast(carrier->arena, given, own->dtype);
    }
    if (region_count(&region) == 1 && region_read_number(&region, &number, &ignored) == 0 &&
        find_number(carrier, site, number, &carried) &&
        cast_from_double(element, own->dtype, dtype_is_float(own->dtype) ? carried : floor(carried)))
        return tensor_constant(carrier->arena, own->dtype, &own->shape, element);
    if (dtype_is_float(own->dtype) && (region_count(&region) > 1 || site->kind == SITE_SCHEDULER))
        report_inexact(carrier->report,
                       "the source has nothing for %s, which would keep what the template's run has trained",
                       site->new_from ? site->new_from : site->name);
    keep(carrier, site);
    return own;
}

/* Beside a sharded save, the Trainer writes the weights once more. */
static bool is_second_copy(const struct model *model, const struct entry *extra)
{
    static const char *const files[] = {"extra/model/*", "extra/pytorch_model*", "extra/adapter_model/*", NULL};
    return extra->tensor && model->weight_count && text_matches_any(extra->path, files);
}

void carry_forgive(const struct fit *fit, struct report *report)
{
    for (size_t i = 0; i < fit->source->extras.count; i++) {
        const struct entry *extra = model_extra_at(fit->source, (int64_t)i);
        if (!extra)
            continue;
        bool is_empty =
            !extra->tensor &&
            (!value_is_set(extra->value) ||
             ((value_is_dict(extra->value) || value_is_sequence(extra->value)) && !value_length(extra->value)));
        bool is_fixed_scale = extra->topic == TOPIC_LOSS_SCALE &&
                              value_kind(value_field(extra->value, "dynamic")) == VALUE_BOOL &&
                              !value_is_true(value_field(extra->value, "dynamic"));
        enum rule rule = fit->source->from->traits.is_pytree && optax_is_count(extra)
                             ? RULE_STEP
                             : rule_of(&report->arena, text_last(extra->path, '/'));
        double count = 0;
        entry_number(extra, &count);
        bool is_forgiven = is_empty || is_fixed_scale || is_second_copy(fit->source, extra) || rule == RULE_PER_STEP ||
                           rule == RULE_ZERO || (rule == RULE_STEP && fabs(count - fit->step) <= 1);
        for (char *rest = arena_strdup(&report->arena, extra->path), *name; (name = strsep(&rest, "/"));)
            is_forgiven |= (describes_job(name) &&
                            !(extra->tensor && dtype_is_float(extra->tensor->dtype) && extra->tensor->shape.ndim)) ||
                           text_is(name, "param_groups");
        if (is_forgiven)
            map_put(&report->taken, extra->root_path, extra);
    }
}
