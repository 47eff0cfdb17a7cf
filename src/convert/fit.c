#include "convert/fit.h"

#include "base/checked.h"
#include "codec/pickle_build.h"
#include "convert/schedule.h"
#include "convert/scheduler.h"
#include "model/architecture.h"
#include "model/edit.h"
#include "model/groups.h"
#include "model/masters.h"
#include "model/priming.h"
#include "model/steps.h"
#include "tensor/cast.h"
#include "tensor/derive.h"
#include "tensor/region.h"

struct fitter {
    struct fit *fit;
    struct report *report;
    struct model_parts parts;
    bool uses_masters, primes_later;
    size_t rounded; /* tensors that lose precision */
    const char *first_rounded;
};

/* A script of one's own may call its count anything, so such names are the last resort. */
static double find_step(const struct model *model)
{
    static const char *const names[] = {"step", "steps", "iteration", "iter_num", "iter"};
    struct trainer_step trainer = model_trainer_step(model);
    double step = trainer.path ? trainer.count : model_optimizer_step(model);
    if (saved_by_megatron(model))
        cursor_number(cursor_child(cursor_at_extras(model), "iteration"), &step);
    for (size_t i = 0; step < 0 && i < COUNT_OF(names); i++)
        cursor_number(cursor_child(cursor_at_extras(model), names[i]), &step);
    if (step < 0)
        cursor_number(cursor_child(scheduler_find(model), "last_epoch"), &step);
    if (step < 0 && !model->state_count && (!model->groups.count || group_has_option(group_options(model, 0), "betas")))
        return 0;
    return step >= 0 && step < 0x1p53 ? step : -1;
}

/* Whether a state shows that there has been a gradient. Weight decay that is added to the gradient hides that. */
static bool shows_gradient(const struct model *model)
{
    enum { MOST_READ = 4096 };
    model_each_param (param, model) {
        struct value options = group_options(model, param->group);
        const struct entry *state =
            param_state(param, "exp_avg") ? param_state(param, "exp_avg") : param_state(param, "square_avg");
        if (!state || (option_is_on(options, "weight_decay") && !option_is_on(options, "decoupled_weight_decay")))
            continue;
        float values[MOST_READ];
        struct error ignored;
        struct region region = region_whole(state->tensor);
        size_t count = (size_t)min_i64(region_count(&region), MOST_READ);
        if (region_read(&region, DT_FLOAT32, 0, count * sizeof *values, values, &ignored) < 0)
            return false;
        for (size_t i = 0; i < count; i++)
            if (values[i] != 0)
                return true;
    }
    return false;
}

/* DCP's get_state_dict makes an optimizer's states by a step with zero gradients, which is no step of the run. The
 * moments show that, and so does a scheduler that has not moved, if the source's moves with each step. */
static double find_template_step(const struct model *template, const struct model *source)
{
    double step = find_step(template), position = -1, of_source = -1;
    if (step != 1 || model_trainer_step(template).path || !template->from->keys.count)
        return step;
    cursor_number(cursor_child(scheduler_find(template), "last_epoch"), &position);
    cursor_number(cursor_child(scheduler_find(source), "last_epoch"), &of_source);
    double counted = -1;
    cursor_number(cursor_child(cursor_at_extras(template), "step"), &counted);
    return position != 1 && counted != 1 &&
                   ((position == 0 && of_source == find_step(source)) || !shows_gradient(template))
               ? 0
               : 1;
}

void fit_begin(struct fit *fit, const struct model *source, const struct model *template)
{
    *fit = (struct fit){.source = source,
                        .template = template,
                        .step = find_step(source),
                        .template_step = find_template_step(template, source),
                        .scheduler = scheduler_find(source),
                        .scheduler_count = scheduler_count(source),
                        .heap = pickle_new()};
}

void fit_free(struct fit *fit)
{
    map_free(&fit->weights);
    arena_free(&fit->arena);
    pickle_free(fit->heap);
}

static void free_parts(void *context)
{
    struct model_parts *parts = context;
    parts->from = (struct provenance){0};
    model_parts_free(parts);
}

const struct model *assemble_in(struct arena *arena, struct model_parts *parts)
{
    struct model_parts *kept = arena_copy(arena, parts, sizeof *parts);
    *parts = (struct model_parts){0};
    arena_defer(arena, free_parts, kept);
    struct model *model = model_assemble(kept, arena);
    model_keep(arena, model);
    return model;
}

static const struct model *edited(const struct model *base, struct edit edit)
{
    struct editor *editor = editor_begin(base, NULL);
    struct error never;
    editor_apply(editor, &edit, &never);
    return editor_end(editor, 0);
}

const struct model *prime_in_memory(const struct model *model, const struct model *base, struct report *report)
{
    size_t count = 0;
    const char *first = NULL;
    struct iter_witnesses witnesses = {0};
    struct asking asking = {.witnesses = &witnesses};
    struct editor *editor = editor_begin(model, NULL);
    model_each_param (param, model) {
        initial_states plan = {0};
        struct error ignored;
        if (param->unplannable && !fqn_is_id(param->fqn)) /* The template may show an id's shape. */
            report_refusal(report, "%s", param->unplannable);
        if (param->missing_count && count++ == 0)
            first = param->fqn;
        if (param->missing_count)
            plan_missing(base, model_param_at(base, param->number), &asking, &plan, &ignored);
        vec_each (state, &plan)
            if (state->inexact)
                report_inexact(report, "%s has no %s, and %s", param->fqn, state->name, state->inexact);
            else if (state->caveat)
                report_note(report, "primes %s: %s", state->name, state->caveat);
        editor_apply(editor, &(struct edit){.kind = EDIT_PRIME, .priming = {.number = param->number, .plan = &plan}},
                     &ignored);
        vec_free(&plan);
    }
    if (count)
        report_note(report, "gives a fresh optimizer's state to %zu parameters that have none, such as %s", count,
                    first);
    return editor_end(editor, 0);
}

/* Appends an entry of the template with these values. It reports a shape or dtype that does not fit. */
static void add_entry(struct fitter *fitter, struct entry entry, struct tensor *values, enum dtype dtype)
{
    const struct shape *wanted = entry.tensor ? &entry.tensor->shape : &values->shape;
    struct arena *arena = &fitter->fit->arena;
    uint8_t element[MAX_ELEMENT_BYTES];
    double number;
    if (entry.state && shape_count(wanted) == 1 && values->dtype != dtype &&
        entry_number(&(struct entry){.tensor = values}, &number) && cast_from_double(element, dtype, number))
        values = tensor_constant(arena, dtype, wanted, element);
    if (!shape_equal(&values->shape, wanted))
        report_difference(fitter->report, (struct difference){"shape", entry.path, shape_text(&values->shape).text,
                                                              shape_text(wanted).text});
    else if (values->dtype != dtype && !(dtype_is_float(values->dtype) && cast_is_target(dtype) &&
                                         dtype_size(values->dtype) > 1 && dtype_size(dtype) > 1))
        report_difference(fitter->report,
                          (struct difference){"dtype", entry.path, dtype_name(values->dtype), dtype_name(dtype)});
    else
        entry.tensor = tensor_cast(arena, values, dtype);
    entry.pool = NULL;
    entry.origin = ORIGIN_SAVED;
    if (entry.tensor)
        vec_push(&fitter->parts.entries, entry);
}

static void count_rounding(struct fitter *fitter, const char *path, enum dtype from, enum dtype to)
{
    if (from != to && dtype_size(from) >= dtype_size(to) && fitter->rounded++ == 0)
        fitter->first_rounded =
            arena_format(&fitter->fit->arena, "%s, from %s to %s", path, dtype_name(from), dtype_name(to));
}

/* The source's own weight is kept where the dtypes agree, since its next forward pass would have used that. */
static void add_weight(struct fitter *fitter, const struct param *param, const struct pair *pair)
{
    enum dtype dtype = param->weight->tensor->dtype;
    bool is_own = !pair->master || (pair->weight->dtype == dtype && pair->master->dtype != dtype);
    fitter->uses_masters |= !is_own;
    if (!param_master(fitter->fit->template, param))
        count_rounding(fitter, param->weight->path, (pair->master ? pair->master : pair->weight)->dtype, dtype);
    add_entry(fitter, *param->weight, is_own ? pair->weight : pair->master, dtype);
}

/* Leaves out the masters, and `step`, which some optimizers keep in their groups. */
static const char *state_names(struct arena *arena, const struct param *param)
{
    struct buffer text = {0};
    strings names = {0};
    for (size_t i = 0; i < param->state_count; i++)
        if (!text_is(param->states[i]->state, MASTER) && !text_is(param->states[i]->state, "step"))
            vec_push(&names, param->states[i]->state);
    strings_sort(&names);
    vec_each (name, &names)
        buffer_printf(&text, "%s%s", text.length ? " " : "", *name);
    const char *kept = arena_strdup(arena, buffer_text(&text));
    buffer_free(&text);
    vec_free(&names);
    return kept;
}

/* Gives a state that the template has not made yet the type that its optimizer would. */
static void add_new_state(struct fitter *fitter, const struct param *param, const struct entry *state)
{
    const struct fit *fit = fitter->fit;
    const struct param *named = fit->pairs[param->number].named;
    const struct entry *stepped = param_state(param, MASTER) ? param_state(param, MASTER) : named->weight;
    struct entry entry = {.role = ROLE_STATE,
                          .number = param->number,
                          .path = path_of_state(&fitter->fit->arena, param->fqn, state->state),
                          .state = state->state,
                          .is_number = state->is_number,
                          .tied_to = NONE,
                          .saved_key = ""};
    enum dtype dtype = state->tensor->dtype;
    if (text_is(state->state, "step")) {
        entry.is_number = group_has_option(group_options(fit->template, param->group), "bias_correction") ||
                          (state->is_number && !fit->source->from->traits.counts_in_ints);
        dtype = entry.is_number ? DT_INT64 : DT_FLOAT32;
    } else if (stepped && state->tensor->shape.ndim && dtype_is_float(dtype) &&
               dtype_size(dtype) < dtype_size(stepped->tensor->dtype)) {
        dtype = stepped->tensor->dtype;
    }
    add_entry(fitter, entry, state->tensor, dtype);
}

static struct tensor *step_of_group(struct fitter *fitter, const struct param *owner)
{
    double step;
    if (!value_number(value_get(group_options(fitter->fit->source, owner->group), "step"), &step))
        step = fitter->fit->step;
    if (step < 0)
        report_refusal(fitter->report,
                       "the template's optimizer counts its steps, and nothing in the source gives that count");
    return tensor_constant(&fitter->fit->arena, DT_FLOAT64, &(struct shape){0}, &step);
}

static void add_states(struct fitter *fitter, const struct param *param, const struct pair *pair)
{
    const struct param *owner = pair->owner && param_is_optimized(pair->owner) ? pair->owner : NULL;
    const char *wanted = state_names(&fitter->fit->arena, param),
               *had = owner ? state_names(&fitter->fit->arena, owner) : "";
    bool has_stepped = *wanted || param_state(param, "step");
    fitter->primes_later |= owner && owner->unplannable;
    owner = owner && owner->unplannable ? NULL : owner;
    if (owner && has_stepped && !text_is(wanted, had))
        report_difference(fitter->report,
                          (struct difference){"optimizer", "states", *had ? had : "none", *wanted ? wanted : "none"});
    for (size_t i = 0; i < param->state_count; i++) {
        const struct entry *state = param->states[i], *given = param_state(owner, state->state);
        struct tensor *values = given ? given->tensor : NULL;
        if (text_is(state->state, MASTER)) {
            fitter->uses_masters |= values || pair->master;
            values = values ? values : pair->master ? pair->master : pair->weight;
        } else if (owner && !given && text_is(state->state, "step")) {
            values = step_of_group(fitter, owner);
        }
        if (values && values->shape.ndim)
            count_rounding(fitter, state->path, values->dtype, state->tensor->dtype);
        if (values)
            add_entry(fitter, *state, values, state->tensor->dtype);
    }
    for (size_t i = 0; owner && i < owner->state_count; i++) {
        report_taken(fitter->report, owner->states[i]);
        if (!has_stepped && !text_is(owner->states[i]->state, MASTER))
            add_new_state(fitter, param, owner->states[i]);
    }
    if (owner && !has_stepped && value_is_set(param_details(owner)->nested_states))
        report_refusal(
            fitter->report,
            "the states of %s are no plain tensors, and the template does not show their form; save it after a step",
            param->fqn);
}

static void add_params(struct fitter *fitter)
{
    const struct model *template = fitter->fit->template;
    model_each_param (param, template) {
        const struct pair *pair = &fitter->fit->pairs[param->number];
        struct param copy = *param;
        copy.pool = NULL;
        copy.weight = NULL;
        copy.state_count = copy.missing_count = 0;
        copy.unplannable = copy.lost_state = NULL;
        copy.addable = NULL;
        vec_push(&fitter->parts.params, copy);
        if (param->weight && pair->weight)
            add_weight(fitter, param, pair);
        if (param_is_optimized(param))
            add_states(fitter, param, pair);
    }
    for (size_t i = 0; i < template->extras.count; i++) {
        struct entry extra = *model_extra_at(template, (int64_t)i);
        extra.pool = NULL;
        vec_push(&fitter->parts.entries, extra);
    }
}

/* ZeRO steps a whole group at once, so it has one value of each single-valued state for all the members. */
static void check_shared_steps(const struct model *model, struct report *report)
{
    struct members members;
    members_find(model, &members);
    for (size_t g = 0; g < model->groups.count; g++) {
        for (size_t i = 0; i < members_count(&members, g); i++) {
            const struct param *first = members_at(&members, g, 0), *param = members_at(&members, g, i);
            for (size_t k = 0; k < param->state_count; k++) {
                const struct entry *state = param->states[k], *other = param_state(first, state->state);
                double ours, theirs;
                if (!other || (state->form != FORM_SCALAR && !shape_equal(&state->tensor->shape, param->shape)))
                    report_refusal(report, "%s cannot lie in one of ZeRO's flat buffers", state->path);
                else if (state->form == FORM_SCALAR && entry_number(state, &ours) && entry_number(other, &theirs) &&
                         ours != theirs)
                    report_inexact(report,
                                   "%s is %.17g and %s is %.17g, but ZeRO keeps one for a whole group. Convert for "
                                   "another kind of job, or reset the whole group with `ckptfs edit --reset-state`",
                                   other->path, theirs, state->path, ours);
            }
        }
    }
    members_free(&members);
}

/* Primes what only the template's structure shows how to: ids without shapes, or the whole of an absent optimizer. */
static const struct model *with_missing_states(struct fit *fit, const struct model *model, struct report *report)
{
    const struct model *planned =
        edited(model, (struct edit){.kind = EDIT_OPTIMIZER, .optimizer = fit->source->chosen});
    model_keep(&fit->arena, planned);
    model = prime_in_memory(planned, planned, report);
    model_keep(&fit->arena, model);
    return model;
}

/* Beside a sharded save the Trainer puts what save_pretrained writes, with PEFT's short names and unfused experts. */
static void index_weights(struct fit *fit)
{
    const json_t *config = model_settings(fit->template, "extra/config", &fit->arena);
    named_tensors trained = {0}, saved = {0};
    struct error ignored;
    model_each_param (param, fit->model)
        if (param->weight)
            vec_push(&trained, (struct named_tensor){.name = param->fqn, .tensor = param->weight->tensor});
    if (config)
        architecture_to_saved(config, &trained, &fit->arena, &saved, &ignored);
    vec_each (weight, &trained)
        vec_push(&saved, *weight);
    vec_each (weight, &saved) {
        map_put(&fit->weights, weight->name, weight->tensor);
        if (strstr(weight->name, ".default"))
            map_put(&fit->weights, adapter_saved_name(&fit->arena, weight->name, "default"), weight->tensor);
    }
    vec_free(&trained);
    vec_free(&saved);
}

void fit_model(struct fit *fit, struct report *report)
{
    struct fitter fitter = {.fit = fit, .report = report, .parts.from = *fit->template->from};
    const struct traits *traits = &fit->template->from->traits;
    struct error stale;
    if (traits->lost_weights || traits->lost_states || problems_have_damage(fit->template->from->problems))
        report_refusal(report, "the template is not whole: %s",
                       problems_first(fit->template->from->problems, &fit->arena));
    fit->pairs = pairs_find(fit->source, fit->template, &fit->arena, report);
    if (report->refusal)
        return;
    add_params(&fitter);
    fit_groups(fit, &fitter.parts, report);
    const struct model *model = assemble_in(&fit->arena, &fitter.parts);
    if (report->refusal || report->differences.count)
        return;
    bool is_fresh = model_has_optimizer(fit->template) && !model_has_optimizer(fit->source);
    if (is_fresh && fit->scheduler_count)
        report_inexact(report, "the source has a scheduler but no optimizer, which would start afresh");
    else if (is_fresh)
        report_note(report, "has the template's optimizer and options, started afresh, since the source has none");
    if (is_fresh || fitter.primes_later)
        model = with_missing_states(fit, model, report);
    if (fitter.uses_masters && masters_check_sample(fit->source, &stale) < 0)
        report_inexact(report, "%s", stale.text);
    if (fitter.rounded)
        report_note(report, "rounds %zu tensors to the template's dtype, such as %s", fitter.rounded,
                    fitter.first_rounded);
    if (traits->shares_step && model->master_count)
        check_shared_steps(model, report);
    fit->model = report->refusal ? NULL : model;
    if (fit->model)
        index_weights(fit);
}
