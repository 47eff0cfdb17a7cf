#include <stdarg.h>
#include <stdio.h>

#include "base/checked.h"
#include "codec/pickle_build.h"
#include "codec/pickle_json.h"
#include "surgery/planner.h"

static const struct {
    const char *option;
    option_planner *plan;
} PLANNERS[] = {
    {"--resize", plan_resize},
    {"--reset-state", plan_reset_state},
    {"--drop", plan_drop},
    {"--rename", plan_rename},
    {"--tie", plan_tie},
    {"--drop-layer", plan_drop_layer},
    {"--copy-layer", plan_copy_layer},
    {"--set", plan_set},
    {"--lr-scale", plan_lr_scale},
};

json_t *planner_step(struct planner *planner, const char *action, const char *fqn)
{
    json_t *step = json_pack("{s:s}", "do", action);
    if (fqn)
        json_object_set_new(step, "name", json_text(fqn));
    json_array_append_new(planner->surgery->steps, step);
    return step;
}

json_t *planner_tensor(struct planner *planner, const struct entry *entry, json_t *recipe)
{
    bool is_extra = entry->role == ROLE_EXTRA;
    json_t *step = planner_step(planner, is_extra ? "extra" : "tensor", is_extra ? NULL : entry->fqn);
    if (is_extra || entry->state)
        json_object_set_new(step, is_extra ? "path" : "state", json_text(is_extra ? entry->path : entry->state));
    if (recipe)
        json_object_set_new(step, "tensor", recipe);
    return step;
}

const char *planner_json(struct planner *planner, struct value value)
{
    struct buffer text = {0};
    size_t kept = 0;
    value_write_json(&text, value);
    for (const char *at = buffer_text(&text); *at; at++) {
        if (*at == '\n') /* No string holds one as it is. */
            at += strspn(at + 1, " ");
        else
            text.data[kept++] = *at;
    }
    const char *line = arena_strndup(planner->arena, text.data, kept);
    buffer_free(&text);
    return line;
}

void planner_value(struct planner *planner, const char *path, const strings *keys, struct value value)
{
    json_t *step = planner_step(planner, "extra", NULL), *list = json_array();
    for (size_t i = 0; keys && i < keys->count; i++)
        json_array_append_new(list, json_text(keys->at[i]));
    json_object_set_new(step, "path", json_text(path));
    json_object_set_new(step, "keys", list);
    json_object_set_new(step, "json", json_text(planner_json(planner, value)));
}

void planner_option(struct planner *planner, size_t group, const char *key, struct value value)
{
    json_t *step = planner_step(planner, "option", NULL);
    json_object_set_new(step, "group", json_integer((json_int_t)group));
    json_object_set_new(step, "key", json_text(key));
    json_object_set_new(step, "json", json_text(planner_json(planner, value)));
}

enum { LONGEST_LINE = 1024 };

void planner_report(struct planner *planner, const char *path, const char *format, ...)
{
    char text[LONGEST_LINE];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    vec_push(&planner->plan->changes, (struct planned_change){.request = planner->request,
                                                              .path = arena_strdup(planner->arena, path),
                                                              .text = arena_strdup(planner->arena, text)});
}

void planner_note(struct planner *planner, const char *format, ...)
{
    char text[LONGEST_LINE];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    vec_each (note, &planner->plan->notes)
        if (text_is(*note, text))
            return;
    vec_push(&planner->plan->notes, arena_strdup(planner->arena, text));
}

json_t *recipe_of_value(struct planner *planner, struct tensor *value)
{
    size_t index = 0;
    while (index < planner->surgery->values.count && planner->surgery->values.at[index] != value)
        index++;
    if (index == planner->surgery->values.count)
        vec_push(&planner->surgery->values, value);
    return json_pack("{s:I}", "value", (json_int_t)index);
}

json_t *recipe_of_fill(const void *element, enum dtype dtype)
{
    char hex[2 * MAX_ELEMENT_BYTES + 1] = "";
    for (size_t i = 0; i < dtype_size(dtype); i++)
        snprintf(hex + 2 * i, 3, "%02x", ((const uint8_t *)element)[i]);
    return json_pack("{s:s}", "fill", hex);
}

json_t *recipe_of_range(int64_t start, int64_t count)
{
    return json_pack("{s:I,s:I}", "start", (json_int_t)start, "count", (json_int_t)count);
}

int entry_axis(const struct entry *entry, int axis, int *own, struct error *err)
{
    *own = entry_axis_along(entry, axis);
    if (entry->form != FORM_UNKNOWN)
        return 0;
    return fail(
        err, EINVAL,
        "%s has shape %s, and nothing shows how that follows its weight's; --drop optim/%s first, which takes it "
        "out of the optimizer",
        entry->path, shape_text(&entry->tensor->shape).text, entry->fqn);
}

static void free_heap(void *heap)
{
    pickle_free(heap);
}

/* An average of the weights lies under extra/, where nothing shows how it should follow. The Trainer's second copy of
 * them is never read. */
static int check_other_copies(struct planner *planner, struct error *err)
{
    static const char *const ignored[] = {"extra/model/*", "extra/pytorch_model*", "extra/adapter_model/*", NULL};
    const json_t *steps = planner->surgery->steps;
    struct map moved = {0};
    int rc = 0;
    for (size_t i = 0; i < json_array_size(steps); i++) {
        const json_t *step = json_array_get(steps, i);
        if (json_get_text(step, "name") && (json_get_text(step, "to") || text_is(json_get_text(step, "do"), "drop") ||
                                            json_object_get(json_object_get(step, "tensor"), "parts")))
            map_put(&moved, json_get_text(step, "name"), step);
    }
    for (size_t i = 0; rc == 0 && moved.count && i < planner->model->extras.count; i++) {
        const struct entry *extra = model_extra_at(planner->model, (int64_t)i);
        const char *name = text_last(extra->path, '/');
        while (name && !map_get(&moved, name))
            name = text_after(strchr(name, '.'), ".");
        const struct param *param = name && extra->tensor ? model_param(planner->model, name) : NULL;
        if (param && param->shape && shape_equal(param->shape, &extra->tensor->shape) && !extra->is_unlisted &&
            !text_matches_any(extra->path, ignored))
            rc = fail(err, EINVAL,
                      "%s looks like another copy of %s, such as an average, and would not follow; put a --drop of its "
                      "folder first, or pass --inexact to leave it as it is",
                      extra->path, name);
    }
    map_free(&moved);
    return rc;
}

static int plan_request(struct planner *planner, struct error *err)
{
    const struct edit_request *request = planner->request;
    struct surgery surgery;
    size_t row = 0;
    while (row < COUNT_OF(PLANNERS) && !text_is(PLANNERS[row].option, request->option))
        row++;
    if (row == COUNT_OF(PLANNERS))
        return fail(err, EINVAL, "is no edit");
    surgery_init(&surgery, request->option, request->argument);
    vec_push(&planner->plan->surgeries, surgery);
    planner->surgery = &planner->plan->surgeries.at[planner->plan->surgeries.count - 1];
    if (config_find(planner, err) < 0 || PLANNERS[row].plan(planner, request->argument, err) < 0)
        return -1;
    if (!json_array_size(surgery.steps)) {
        planner_note(planner, "%s %s changes nothing", request->option, request->argument);
        surgery_free(planner->surgery);
        planner->plan->surgeries.count--;
        return 0;
    }
    if (!planner->plan->inexact && check_other_copies(planner, err) < 0)
        return -1;
    config_bring_in(planner);
    const struct model *next = surgery_apply(planner->model, planner->surgery, 1, err);
    if (!next)
        return -1;
    model_keep(planner->arena, next);
    planner->model = next;
    return 0;
}

int edit_plan_make(struct edit_plan *plan, const struct model *model, const edit_requests *requests, struct error *err)
{
    struct planner planner = {.plan = plan, .model = model, .arena = &plan->arena, .heap = pickle_new()};
    arena_defer(&plan->arena, free_heap, planner.heap);
    model_keep(&plan->arena, model_hold(model));
    vec_each (request, requests) {
        planner.request = request;
        if (plan_request(&planner, err) < 0)
            return fail_in(err, "%s %s", request->option, request->argument);
    }
    if (config_find(&planner, err) < 0)
        return -1;
    config_check_sizes(&planner, model);
    return 0;
}

void edit_plan_free(struct edit_plan *plan)
{
    vec_each (surgery, &plan->surgeries)
        surgery_free(surgery);
    vec_free(&plan->surgeries);
    vec_free(&plan->changes);
    vec_free(&plan->notes);
    arena_free(&plan->arena);
}
