/* state.pt, keyed by FQN as get_state_dict gives it, and optimizer.pt, keyed by position as optimizer.state_dict() is.
 */
#include "export/structures.h"

static void write_states(struct torch_writer *writer, const struct export *export,
                         const struct view_parameter *parameter)
{
    const struct structures *structures = export->plan;
    pickle_open_dict(&writer->pickle);
    vec_each (state, &parameter->states) {
        if (map_get(&export->nested, (*state)->entry->path))
            continue;
        pickle_string(&writer->pickle, (*state)->entry->state);
        write_member(writer, *state);
    }
    structures_write(writer, structures, json_object_get(structures->states, parameter->parameter->fqn), false);
    pickle_close_dict(&writer->pickle);
}

static void write_groups(struct torch_writer *writer, const struct structures *structures, const json_t *groups,
                         bool by_position)
{
    struct buffer *out = &writer->pickle;
    const json_t *group, *name;
    size_t g, i;
    int64_t position = 0;
    pickle_string(out, "param_groups");
    pickle_op(out, OP_EMPTY_LIST);
    json_array_foreach (groups, g, group) {
        pickle_open_dict(out);
        torch_writer_options(writer, group);
        structures_write(writer, structures, json_array_get(structures->options, g), true); /* the later pair counts */
        pickle_string(out, "params");
        pickle_op(out, OP_EMPTY_LIST);
        json_array_foreach (json_object_get(group, "params"), i, name) {
            if (by_position)
                pickle_int(out, position++);
            else
                pickle_string(out, json_string_value(name));
            pickle_op(out, OP_APPEND);
        }
        pickle_close_dict(out);
        pickle_op(out, OP_APPEND);
    }
}

static void write_optimizer(struct torch_writer *writer, const struct export *export, bool by_position)
{
    const struct view *view = export->view;
    struct buffer *out = &writer->pickle;
    struct map by_name = {0};
    const json_t *group, *name;
    size_t g, i;
    int64_t position = 0;
    pickle_open_dict(out);
    pickle_string(out, "state");
    pickle_open_dict(out);
    vec_each (parameter, &view->parameters) {
        if (parameter->states.count && by_position) {
            map_put(&by_name, parameter->fqn, parameter);
        } else if (parameter->states.count) {
            pickle_string(out, parameter->fqn);
            write_states(writer, export, parameter);
        }
    }
    json_array_foreach (view->groups, g, group) {
        json_array_foreach (json_object_get(group, "params"), i, name) {
            const struct view_parameter *parameter = map_get(&by_name, json_string_value(name));
            if (parameter) {
                pickle_int(out, position);
                write_states(writer, export, parameter);
            }
            position++;
        }
    }
    pickle_close_dict(out);
    write_groups(writer, export->plan, view->groups, by_position);
    pickle_close_dict(out);
    map_free(&by_name);
}

static void build_state(const struct export *export, const struct export_file *file, struct vfile *out)
{
    (void)file;
    struct torch_writer writer;
    members weights = {0};
    members_of(export->view, ROLE_MODEL, &weights);
    torch_writer_begin(&writer);
    pickle_open_dict(&writer.pickle);
    pickle_string(&writer.pickle, "model");
    pickle_open_dict(&writer.pickle);
    vec_each (weight, &weights) {
        pickle_string(&writer.pickle, (*weight)->fqn);
        write_member(&writer, *weight);
    }
    const struct structures *structures = export->plan;
    structures_write(&writer, structures, structures->model, false);
    pickle_close_dict(&writer.pickle);
    if (has_optimizer(export->view)) {
        pickle_string(&writer.pickle, "optimizer");
        write_optimizer(&writer, export, false);
    }
    pickle_close_dict(&writer.pickle);
    torch_writer_end(&writer, out);
    vec_free(&weights);
}

void plan_state(struct export *export)
{
    structures_plan(export, CARRIES_MODEL | CARRIES_OPTIMIZER);
    export_check(export, CARRIES_MODEL | CARRIES_OPTIMIZER);
    export_add(export, "state.pt", build_state, NULL);
}

static void build_optimizer(const struct export *export, const struct export_file *file, struct vfile *out)
{
    (void)file;
    struct torch_writer writer;
    torch_writer_begin(&writer);
    write_optimizer(&writer, export, true);
    torch_writer_end(&writer, out);
}

/* Positions mean something only while the groups list just what the saved optimizer had. */
bool offers_optimizer(const struct view *view)
{
    const struct catalog *catalog = view->snapshot->catalog;
    const json_t *saved = json_object_get(catalog->facts, "groups");
    bool same = catalog_fact(catalog, "order_known") && json_array_size(saved) <= json_array_size(view->groups) &&
                has_optimizer(view);
    for (size_t g = 0; same && g < json_array_size(saved); g++) {
        const json_t *then = json_object_get(json_array_get(saved, g), "params"),
                     *now = json_object_get(json_array_get(view->snapshot->groups, g), "params");
        same = json_equal(then, now) &&
               json_array_size(now) == json_array_size(json_object_get(json_array_get(view->groups, g), "params"));
    }
    return same;
}

void plan_optimizer(struct export *export)
{
    structures_plan(export, CARRIES_OPTIMIZER);
    export_check(export, CARRIES_OPTIMIZER);
    vec_each (parameter, &export->view->parameters)
        if (parameter->states.count && !parameter->parameter->group)
            export_note(export, "leaves out %s, which is in no group and so has no position", parameter->path);
    export_add(export, "optimizer.pt", build_optimizer, NULL);
}
