#include "view/view.h"

#include "base/checked.h"

/* The order is fixed, whatever the order of the terms: masters are taken before a filter can drop them, and globs see
 * the names before any renaming. */
static const struct model *apply_terms(const struct model *base, const struct spec *spec, struct problems *notes,
                                       struct error *err)
{
    const struct {
        bool is_wanted;
        struct edit edit;
    } terms[] = {
        {spec->masters, {.kind = EDIT_MASTERS, .trusts_masters = spec->trusts_masters}},
        {spec->only.count || spec->skip.count, {.kind = EDIT_FILTER, .filter = {&spec->only, &spec->skip}}},
        {spec->dtype != DT_NONE, {.kind = EDIT_CAST, .dtype = spec->dtype}},
        {spec->renamings.count > 0, {.kind = EDIT_RENAME, .renamings = {spec->renamings.at, spec->renamings.count}}},
    };
    struct editor *editor = NULL;
    for (size_t i = 0; i < COUNT_OF(terms); i++) {
        if (!terms[i].is_wanted)
            continue;
        editor = editor ? editor : editor_begin(base, notes);
        if (editor_apply(editor, &terms[i].edit, err) < 0) {
            model_drop(editor_end(editor, 0));
            return NULL;
        }
    }
    return editor ? editor_end(editor, 0) : model_hold(base);
}

static const struct model *apply_arch(const struct model *base, const struct spec *spec, struct problems *notes,
                                      struct error *err)
{
    static const struct arch_options DEFAULTS;
    spec->before_arch->trusts_masters = spec->trusts_masters;
    const struct model *before = apply_terms(base, spec->before_arch, notes, err);
    const struct model *mapped =
        before ? arch_show(before, spec->arch, spec->arch_options ? spec->arch_options : &DEFAULTS, notes, err) : NULL;
    model_drop(before);
    return mapped;
}

struct view *view_make(const struct model *base, struct spec *spec, struct error *err)
{
    struct view *view = xcalloc(1, sizeof *view);
    view->spec = *spec;
    *spec = (struct spec){0};
    problems_init(&view->notes);
    view->base = view->spec.arch ? apply_arch(base, &view->spec, &view->notes, err) : model_hold(base);
    view->model = view->base ? apply_terms(view->base, &view->spec, &view->notes, err) : NULL;
    if (view->model)
        return view;
    view_free(view);
    return NULL;
}

void view_free(struct view *view)
{
    if (!view)
        return;
    model_drop(view->model);
    model_drop(view->base);
    problems_free(&view->notes);
    spec_free(&view->spec);
    free(view);
}

static void note_uncut_states(struct view *view, const struct param *param)
{
    for (size_t i = 0; i < param->state_count + param->missing_count; i++) {
        const struct entry *state = param->states[i];
        const struct shape *own = &state->tensor->shape;
        if (!view_can_cut(view, state))
            problems_add_about(&view->notes, (struct problem){.severity = PROBLEM_NOTE, .path = state->path},
                               "is left out of the ranks: a state of shape %s has no exact cut that follows its "
                               "parameter's, of shape %s",
                               shape_text(own).text, shape_text(param->shape ? param->shape : own).text);
    }
}

/* The notes about the mesh need a look at every parameter, so they are made only when someone asks. */
void view_write_notes(struct view *view, struct buffer *out)
{
    model_each_param (param, view->model)
        if (view->spec.ranks)
            note_uncut_states(view, param);
    vec_each (split, &view->spec.splits) {
        bool used = false;
        model_each_param (param, view->model)
            used = used || split_matches(split, model_param_at(view->base, param->number)->fqn);
        if (!used)
            problems_add(&view->notes, PROBLEM_NOTE, "split=%s:%d matches no parameter", split->glob, split->axis);
    }
    problems_write(&view->notes, out);
}
