/* state.pt, which is keyed by FQN as get_state_dict() gives it, and optimizer.pt, which is keyed by position as
 * optimizer.state_dict() is. Each is planned as one value, with a reference for every entry. */
#include "base/checked.h"
#include "export/exporter.h"

static struct value carried(struct export *export, const struct entry *entry)
{
    export_carry(export, entry);
    return value_new_reference(export->values, entry->root_path);
}

static void put(struct pickle *heap, struct value dict, struct value key, struct value value)
{
    value_append(heap, dict, (struct value[]){key, value}, 2);
}

/* The nested states go first, since the entries that they hold must not appear again under their dotted names. */
struct value states_value(struct export *export, const struct param *param, enum unpickler unpickler)
{
    struct pickle *heap = export->values;
    struct value states = value_new_dict(heap, NULL, 0), nested = value_new_dict(heap, NULL, 0);
    for (size_t i = 0; i < value_length(param_details(param)->nested_states); i++) {
        struct value key = value_key(param_details(param)->nested_states, i),
                     state = value_at(param_details(param)->nested_states, i);
        if (export_carry_value(export, state, unpickler, param->fqn, key))
            put(heap, nested, key, state);
    }
    for (size_t i = 0; i < param->state_count; i++)
        if (!map_get(&export->accounted, param->states[i]->root_path))
            put(heap, states, value_new_string(heap, param->states[i]->state), carried(export, param->states[i]));
    for (size_t i = 0; i < value_length(nested); i++)
        put(heap, states, value_key(nested, i), value_at(nested, i));
    return states;
}

struct value writable_group(struct export *export, struct value group, struct value tensors, enum unpickler unpickler)
{
    struct value writable = value_new_dict(export->values, NULL, 0);
    for (size_t i = 0; i < value_length(group); i++) {
        struct value key = value_key(group, i), option = value_at(group, i);
        struct value saved = value_string(key) ? value_get(tensors, value_string(key)) : (struct value){0};
        if (value_is_set(saved) && export_carry_value(export, saved, unpickler, "a group", key))
            put(export->values, writable, key, saved);
        else if (export_carry_value(export, option, unpickler, "a group", key))
            put(export->values, writable, key, option);
    }
    return writable;
}

struct value optimizer_value(struct export *export, bool by_position)
{
    const struct model *model = export->model;
    struct pickle *heap = export->values;
    struct value states = value_new_dict(heap, NULL, 0), groups = value_new_list(heap, NULL, 0);
    struct members members;
    members_find(model, &members);
    for (size_t i = 0; i < members.all.count; i++) {
        const struct param *param = members.all.at[i];
        if (param->state_count && !(by_position && param->group == NONE))
            put(heap, states, by_position ? value_new_int(heap, (int64_t)i) : value_new_string(heap, param->fqn),
                states_value(export, param, by_position ? UNPICKLER_OF_OPTIMIZER : UNPICKLER_WEIGHTS_ONLY));
        for (size_t k = 0; by_position && param->group == NONE && k < param->state_count; k++)
            export_leave_out(export, param->states[k], ", which is in no group and so has no position");
    }
    for (size_t g = 0; g < model->groups.count; g++) {
        struct value params = by_position ? value_new_list(heap, NULL, 0) : group_fqns(&members, g, heap);
        for (size_t i = members.starts[g]; by_position && i < members.starts[g + 1]; i++)
            value_append(heap, params, (struct value[]){value_new_int(heap, (int64_t)i)}, 1);
        struct value group = writable_group(export, group_value(model, &members, g, params, heap),
                                            model->groups.at[g].tensor_options, UNPICKLER_WEIGHTS_ONLY);
        value_append(heap, groups, &group, 1);
    }
    members_free(&members);
    struct value items[] = {value_new_string(heap, "state"), states, value_new_string(heap, "param_groups"), groups};
    return value_new_dict(heap, items, 4);
}

static struct value weights_value(struct export *export)
{
    struct pickle *heap = export->values;
    struct value weights = value_new_dict(heap, NULL, 0);
    model_each_param (param, export->model) {
        struct value fqn = value_new_string(heap, param->fqn);
        if (param->weight)
            put(heap, weights, fqn, carried(export, param->weight));
        else if (value_kind(param_details(param)->extra_state) != VALUE_ABSENT &&
                 export_carry_value(export, param_details(param)->extra_state, UNPICKLER_WEIGHTS_ONLY, "the model",
                                    fqn))
            put(heap, weights, fqn, param_details(param)->extra_state);
    }
    return weights;
}

struct state_plan {
    struct value weights, module_metadata, optimizer; /* each may be absent */
};

/* Modules find their saved versions in the `_metadata` attribute of a state dict, which only an OrderedDict can have.
 */
static void write_weights(struct torch_writer *writer, const struct export *export, const struct state_plan *plan)
{
    struct buffer *out = &writer->pickle;
    if (!value_is_set(plan->module_metadata)) {
        torch_writer_value(writer, export->model, plan->weights, UNPICKLER_WEIGHTS_ONLY);
        return;
    }
    pickle_global(out, "collections", "OrderedDict");
    pickle_op(out, OP_EMPTY_TUPLE);
    pickle_op(out, OP_REDUCE);
    pickle_op(out, OP_MARK);
    for (size_t i = 0; i < value_length(plan->weights); i++) {
        pickle_string(out, value_string(value_key(plan->weights, i)));
        torch_writer_value(writer, export->model, value_at(plan->weights, i), UNPICKLER_WEIGHTS_ONLY);
    }
    pickle_op(out, OP_SETITEMS);
    pickle_open_dict(out);
    pickle_string(out, "_metadata");
    torch_writer_value(writer, export->model, plan->module_metadata, UNPICKLER_WEIGHTS_ONLY);
    pickle_close_dict(out);
    pickle_op(out, OP_BUILD);
}

static void build_state(const struct export *export, const struct export_file *file, struct vfile *out)
{
    const struct state_plan *plan = file->subject;
    struct torch_writer writer;
    torch_writer_begin(&writer);
    pickle_open_dict(&writer.pickle);
    pickle_string(&writer.pickle, "model");
    write_weights(&writer, export, plan);
    if (value_is_set(plan->optimizer)) {
        pickle_string(&writer.pickle, "optimizer");
        torch_writer_value(&writer, export->model, plan->optimizer, UNPICKLER_WEIGHTS_ONLY);
    }
    pickle_close_dict(&writer.pickle);
    torch_writer_end(&writer, out);
}

void plan_state(struct export *export)
{
    struct state_plan *plan = arena_new(&export->arena, struct state_plan);
    struct value metadata = export->model->module_metadata;
    plan->weights = weights_value(export);
    if (value_is_set(metadata) && export_carry_value(export, metadata, UNPICKLER_WEIGHTS_ONLY, "the model",
                                                     value_new_string(export->values, "_metadata")))
        plan->module_metadata = metadata;
    if (model_has_optimizer(export->model))
        plan->optimizer = optimizer_value(export, false);
    export_add(export, "state.pt", build_state, plan);
}

/* Positions mean something only while the groups list just what the saved optimizer had. */
const char *obstacle_to_optimizer(const struct model *model)
{
    if (!model->from->traits.order_known)
        return "it is keyed by position, and the checkpoint does not show the order of one optimizer's parameters; "
               "state.pt is keyed by name";
    return members_are_as_saved(model)
               ? NULL
               : "it is keyed by position, and the overlay or the view has changed which parameters the groups list; "
                 "state.pt is keyed by name";
}

static int64_t place_in_model(const struct param *param)
{
    return param->weight->tied_to == NONE ? param->number : param->weight->tied_to;
}

static int compare_places(const void *a, const void *b)
{
    return compare_i64(place_in_model(*(const struct param *const *)a),
                       place_in_model(*(const struct param *const *)b));
}

/* FSDP's flat parameters, ZeRO-3's sub-groups of one dtype and pipeline stages all list names in an order of their own.
 * The files cannot tell that from an order that the user chose. A loader with the model's order fails on it if the
 * sizes differ, and otherwise trains on with the states swapped. */
static void check_order(struct export *export)
{
    const struct model *saved = export->model->saved;
    const struct param *early = NULL, *late = NULL;
    bool sizes_agree = true;
    struct members members;
    members_find(saved, &members);
    for (size_t g = 0; g < saved->groups.count; g++) {
        param_list listed = {0}, sorted = {0};
        for (size_t i = 0; i < members_count(&members, g); i++) {
            if (members_at(&members, g, i)->weight) {
                vec_push(&listed, members_at(&members, g, i));
                vec_push(&sorted, members_at(&members, g, i));
            }
        }
        vec_sort(&sorted, compare_places);
        for (size_t i = 0; i < listed.count; i++) {
            if (!early && listed.at[i] != sorted.at[i]) {
                early = listed.at[i];
                late = sorted.at[i];
            }
            sizes_agree &= shape_count(listed.at[i]->shape) == shape_count(sorted.at[i]->shape);
        }
        vec_free(&listed);
        vec_free(&sorted);
    }
    members_free(&members);
    if (early && sizes_agree)
        export_refuse_inexact(export,
                              "the groups list %s before %s, and an optimizer in the model's order would take the "
                              "states of one for the other's; state.pt is keyed by name",
                              early->fqn, late->fqn);
    else if (early)
        export_note(export, "lists %s before %s, unlike the model; give the optimizer the order of param_groups.json",
                    early->fqn, late->fqn);
}

void plan_optimizer(struct export *export)
{
    const struct provenance *from = export->model->from;
    if (from->traits.weights_in_order && !from->optimizers.at[0].by_id)
        check_order(export);
    export_add_value(export, "optimizer.pt", optimizer_value(export, true), UNPICKLER_OF_OPTIMIZER);
}
