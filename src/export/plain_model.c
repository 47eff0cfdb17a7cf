/* Makes the model that a --to target is written from, where there is no template to give the structure. */
#include "base/checked.h"
#include "codec/pickle_json.h"
#include "convert/ties.h"
#include "export/resume.h"
#include "model/architecture.h"
#include "model/masters.h"
#include "model/steps.h"
#include "tensor/derive.h"

struct former {
    struct export *export;
    struct report *report;
    struct fit *fit;
    const struct model *source;
    struct plain_form form;
    const json_t *config;
    struct model_parts parts;
    struct map numbers; /* of the new parameters, by their FQNs */
};

/* The parameter is valid until the next one is made. */
static struct param *param_named(struct former *former, const char *fqn)
{
    const size_t *number = map_get(&former->numbers, fqn), next = former->parts.params.count;
    if (number)
        return &former->parts.params.at[*number];
    map_put(&former->numbers, fqn, arena_copy(&former->export->arena, &next, sizeof next));
    vec_push(&former->parts.params,
             (struct param){.number = (int64_t)next, .fqn = fqn, .group = NONE, .position = NONE});
    return &former->parts.params.at[next];
}

static void collect_weights(struct former *former, named_tensors *weights)
{
    const struct model *source = former->source;
    aliases implied = {0};
    struct error stale;
    model_each_param (param, source) {
        const struct entry *master = param_master(source, param);
        const struct param *owner =
            is_usual_alias(param->fqn) && !config_unties(source) ? tie_owner(source, param) : NULL;
        const struct entry *shared = owner ? param_master(source, owner) : NULL, *values = master   ? master
                                                                                           : shared ? shared
                                                                                                    : param->weight;
        report_taken(former->report, param->weight);
        if (param->weight && !(owner && former->form.ties_once))
            vec_push(weights, (struct named_tensor){.name = param->fqn, .tensor = values->tensor});
    }
    if (!former->form.ties_once)
        implied_aliases(source, &former->export->arena, &implied);
    vec_each (alias, &implied) {
        const struct entry *master = param_master(source, alias->owner);
        vec_push(weights,
                 (struct named_tensor){.name = alias->fqn, .tensor = (master ? master : alias->owner->weight)->tensor});
    }
    vec_free(&implied);
    if (masters_check_sample(source, &stale) < 0)
        report_inexact(former->report, "%s", stale.text);
}

static void add_weights(struct former *former)
{
    struct arena *arena = &former->export->arena;
    named_tensors given = {0}, formed = {0};
    struct error err;
    collect_weights(former, &given);
    bool converts = former->config && (former->form.saved_experts || architecture_release_fuses(former->config));
    if (converts && (former->form.saved_experts ? architecture_to_saved : architecture_to_trained)(
                        former->config, &given, arena, &formed, &err) < 0)
        report_refusal(former->report, "%s", err.text);
    vec_each (weight, converts ? &formed : &given)
        vec_push(&former->parts.entries, (struct entry){.role = ROLE_MODEL,
                                                        .number = param_named(former, weight->name)->number,
                                                        .path = path_of_weight(arena, weight->name),
                                                        .tensor = weight->tensor,
                                                        .tied_to = NONE,
                                                        .saved_key = ""});
    vec_free(&given);
    vec_free(&formed);
    model_each_param (param, former->source)
        if (value_kind(param_details(param)->extra_state) != VALUE_ABSENT)
            param_edit_details(param_named(former, param->fqn), &former->fit->arena)->extra_state =
                param_details(param)->extra_state;
}

/* Finds the group and the position of each trained parameter in the Trainer's optimizer. A Trainer's own checkpoint has
 * them already, whatever its model. */
static void find_places(struct former *former, const param_list *trained, struct param_place *places)
{
    const struct model *source = former->source;
    bool is_trainers = model_find(source, "extra/trainer_state") && source->groups.count <= 2 &&
                       (source->from->traits.order_known || !former->form.needs_order);
    strings names = {0};
    struct error err = {.text = "there is no config.json; name a folder that has the model's with --hf-assets"};
    for (size_t i = 0; i < trained->count; i++) {
        places[i] = (struct param_place){.rank = i, .decays = trained->at[i]->group == 0};
        vec_push(&names, trained->at[i]->fqn);
    }
    const json_t *adapter = model_settings(source, "extra/adapter_config", &former->export->arena);
    if (!is_trainers && (!former->config || architecture_order(former->config, adapter, &names, places, &err) < 0))
        report_refusal(former->report,
                       "the Trainer's groups and their order are not known: %s. With --like, a checkpoint of the new "
                       "job shows them",
                       err.text);
    vec_free(&names);
}

/* A torch optimizer's loader wants every option that it has itself, and no others matter to it. */
static struct value torch_options(struct former *former, struct value options)
{
    struct pickle *heap = former->export->values;
    struct error never;
    if (group_has_option(options, "bias_correction") && !option_is_on(options, "bias_correction"))
        report_inexact(former->report, "the source's optimizer has bias_correction off, which torch's cannot");
    if (former->form.has_trainer_groups)
        check_decoupled(options, former->report);
    const struct optimizer_kind *adamw = optimizer_named("adamw", &never);
    json_t *defaults = group_has_option(options, "bias_correction") || optimizer_fits_group(adamw, options)
                           ? optimizer_defaults(adamw)
                           : NULL;
    const char *key;
    const json_t *option;
    json_object_foreach (defaults, key, option)
        if (!group_has_option(options, key))
            options = dict_with(heap, options, key, value_from_json(heap, option, true));
    json_decref(defaults);
    if (former->form.has_trainer_groups && !group_has_option(options, "initial_lr"))
        options = dict_with(heap, options, "initial_lr", value_get(options, "lr"));
    return dict_with(heap, dict_with(heap, options, "bias_correction", (struct value){0}), "param_names",
                     (struct value){0});
}

static void add_states(struct former *former, const struct param *param, int64_t number)
{
    for (size_t i = 0; i < param->state_count; i++) {
        struct entry state = *param->states[i];
        double step;
        report_taken(former->report, param->states[i]);
        if (text_is(state.state, MASTER))
            continue;
        if (text_is(state.state, "step") && state.is_number && former->source->from->traits.counts_in_ints &&
            entry_number(&state, &step)) {
            state.tensor =
                tensor_constant(&former->export->arena, DT_FLOAT32, &state.tensor->shape, &(float){(float)step});
            state.is_number = false;
        }
        state.pool = NULL;
        state.stored = NULL;
        state.number = number;
        vec_push(&former->parts.entries, state);
    }
}

static void add_optimizer(struct former *former)
{
    const struct model *source = former->source;
    struct fit *fit = former->fit;
    size_t count = former->form.has_trainer_groups ? 2 : source->groups.count;
    param_list trained = {0};
    model_optimized(source, &trained);
    struct param_place *places = arena_alloc(&fit->arena, trained.count, sizeof *places);
    fit->source_group = arena_alloc(&fit->arena, count, sizeof *fit->source_group);
    for (size_t g = 0; g < count; g++)
        fit->source_group[g] = former->form.has_trainer_groups ? NONE : (int64_t)g;
    if (former->form.has_trainer_groups)
        find_places(former, &trained, places);
    for (size_t i = 0; i < trained.count; i++) {
        const struct param *given = trained.at[i];
        struct param *param = param_named(former, given->fqn);
        if (fqn_is_id(given->fqn) && !former->form.needs_order)
            report_refusal(former->report,
                           "the source's optimizer has ids that no file names; name them with --names or --names-from");
        param->group = former->form.has_trainer_groups ? !places[i].decays : given->group;
        param->position = (int64_t)(former->form.has_trainer_groups ? places[i].rank : i);
        param->is_listed = param->group != NONE;
        if (given->details)
            param_edit_details(param, &fit->arena)->nested_states = given->details->nested_states;
        int64_t *taken = param->is_listed ? &fit->source_group[param->group] : NULL;
        if (taken && *taken == NONE)
            *taken = given->group;
        if (taken && !same_options(source, *taken, given->group, fit->heap))
            report_difference(former->report, (struct difference){"group", given->fqn, "options of its own",
                                                                  param->group ? "the Trainer's group without decay"
                                                                               : "the Trainer's group with decay"});
        add_states(former, given, param->number);
    }
    for (size_t g = 0; g < count; g++) {
        fit->source_group[g] = max_i64(fit->source_group[g], 0); /* An empty group's options change nothing. */
        vec_push(&former->parts.groups,
                 (struct param_group){.options = torch_options(former, group_options(source, fit->source_group[g]))});
    }
    vec_free(&trained);
}

static struct container container_at(struct export *export, const char *folder, const char *name)
{
    return (struct container){
        .folder = folder,
        .steps = value_new_tuple(export->values, (struct value[]){value_new_string(export->values, name)}, 1)};
}

struct value export_config(struct export *export)
{
    const char *assets = export->source->config ? NULL : export->options->hf_assets;
    struct buffer text = {0};
    struct error ignored;
    struct value config = {0};
    if (assets && window_read_text(window_whole(export_open(export, assets, "config.json")), &text, &ignored) == 0)
        config = value_parse_json(export->values, buffer_text(&text), text.length, "config.json", &ignored);
    buffer_free(&text);
    const struct entry *saved = model_find(export->source->saved, "extra/config");
    return value_is_dict(config) || !saved ? config : saved->value;
}

const struct model *plain_model(struct export *export, struct plain_form form)
{
    struct conversion *conversion = export->conversion;
    const struct model *source = export->source;
    struct former former = {.export = export,
                            .report = &conversion->report,
                            .fit = &conversion->fit,
                            .source = source,
                            .form = form,
                            .config = settings_json(export_config(export), &export->arena)};
    struct provenance *from = &former.parts.from;
    *from = (struct provenance){.path = source->from->path,
                                .files = source->from->files,
                                .problems = source->from->problems,
                                .traits = source->from->traits,
                                .weights = container_at(export, form.weights_folder, "model"),
                                .file_metadata = source->from->file_metadata};
    from->optimizers.at =
        arena_copy(&export->arena,
                   &(struct saved_optimizer){.container = container_at(export, form.optimizer_folder, "optimizer")},
                   sizeof *from->optimizers.at);
    from->optimizers.count = 1;
    from->traits.order_known = true;
    from->traits.weights_in_order = false;
    add_weights(&former);
    if (form.has_trainer_groups && source->from->traits.is_pytree && !source->groups.count)
        report_refusal(former.report,
                       "Orbax saves no options of the optimizer; --like takes them from a checkpoint of the new job");
    else if (form.has_trainer_groups && !source->groups.count)
        report_refusal(former.report, "the source has no optimizer's groups; `ckptfs prime --optimizer adamw --all` "
                                      "makes some, and --to hf writes the weights alone");
    else if (form.has_optimizer)
        add_optimizer(&former);
    for (size_t i = 0; i < source->extras.count; i++) {
        const struct entry *extra = model_extra_at(source, (int64_t)i);
        if (!extra)
            continue;
        vec_push(&former.parts.entries, *extra);
        former.parts.entries.at[former.parts.entries.count - 1].pool = NULL;
    }
    map_free(&former.numbers);
    conversion->fit.model = assemble_in(&conversion->fit.arena, &former.parts);
    conversion->fit.template_step = 0;
    conversion->fit.has_no_template = true;
    return conversion->fit.model;
}
