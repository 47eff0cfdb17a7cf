#include "model/optax.h"

#include "base/checked.h"
#include "model/builder.h"
#include "model/evidence.h"
#include "model/steps.h"
#include "tensor/derive.h"

static const struct {
    const char *field, *state;
} MOMENTS[] = {{"mu", "exp_avg"}, {"nu", "exp_avg_sq"}};

const char *optax_field(const char *state)
{
    for (size_t i = 0; i < COUNT_OF(MOMENTS); i++)
        if (text_is(state, MOMENTS[i].state))
            return MOMENTS[i].field;
    return NULL;
}

bool optax_is_count(const struct entry *extra)
{
    return extra->tensor && extra->tensor->shape.ndim == 0 && text_is(text_last(extra->root_path, '/'), "count");
}

/* The count of opt_state.0.mu.w is opt_state.0.count. Under NNX both keys end in `.value`. */
const struct entry *optax_count_of(const struct entry *mu, const entry_list *counts)
{
    vec_each (count, counts) {
        const char *key = (*count)->saved_key;
        size_t stem = strlen(key) - strlen(text_has_suffix(key, "count.value") ? "count.value" : "count");
        if (stem <= strlen(key) && strncmp(key, mu->saved_key, stem) == 0 && text_after(mu->saved_key + stem, "mu."))
            return *count;
    }
    return NULL;
}

/* Centred RMSprop has `mu` and `nu` too, but no count beside them. */
static bool has_adam(const struct model *saved, const entry_list *counts)
{
    model_each_param (param, saved)
        if (param_state(param, "mu") && optax_count_of(param_state(param, "mu"), counts))
            return true;
    return false;
}

static void translate(struct builder *builder, const struct param *param, const entry_list *counts)
{
    const struct entry *moments[] = {param_state(param, MOMENTS[0].field), param_state(param, MOMENTS[1].field)};
    if (param->state_count != COUNT_OF(MOMENTS) || !moments[0] || !moments[1] || moments[0]->form != FORM_POINT ||
        moments[1]->form != FORM_POINT)
        return;
    const struct entry *count = optax_count_of(moments[0], counts);
    if (!count && *moments[0]->saved_key) /* Another optimizer has this parameter. */
        return;
    struct param *copy = builder_copy_param(builder, param, 1);
    double steps;
    copy->state_count = copy->missing_count = 0;
    if (count && entry_number(count, &steps)) {
        struct entry *step = builder_new_state(builder, param, "step");
        /* A float holds every count up to 2^24, and torch's own stops there. */
        step->tensor = step->stored =
            steps <= 0x1p24 ? tensor_constant(builder->arena, DT_FLOAT32, &(struct shape){0}, &(float){(float)steps})
                            : tensor_constant(builder->arena, DT_FLOAT64, &(struct shape){0}, &steps);
        step->saved_key = count->saved_key;
        entry_relate(step, param->shape);
        copy->states[copy->state_count++] = step;
    }
    for (size_t i = 0; i < COUNT_OF(MOMENTS); i++) {
        struct entry *moment = builder_copy_entry(builder, moments[i]);
        moment->state = MOMENTS[i].state;
        moment->path = path_of_state(builder->arena, param->fqn, moment->state);
        copy->states[copy->state_count++] = moment;
    }
    builder_put_param(builder, copy->number, copy);
}

static void drop_base(void *model)
{
    model_drop(model);
}

const struct model *optax_to_torch(const struct model *model)
{
    if (!model->from->traits.is_pytree || !model->state_count)
        return model_hold(model);
    entry_list counts = {0};
    for (size_t i = 0; i < model->saved->extras.count; i++) {
        const struct entry *extra = model_extra_at(model, (int64_t)i);
        extra = extra ? extra : model_extra_at(model->saved, (int64_t)i); /* A view may have left it out. */
        if (extra && optax_is_count(extra))
            vec_push(&counts, extra);
    }
    if (!has_adam(model->saved, &counts)) {
        vec_free(&counts);
        return model_hold(model);
    }
    struct builder builder;
    builder_begin(&builder, model);
    arena_defer(builder.arena, drop_base, (void *)model_hold(model)); /* The copies borrow its names and tensors. */
    model_each_param (param, model)
        translate(&builder, param, &counts);
    evidence_gather(builder.model);
    vec_free(&counts);
    return builder_end(&builder);
}

/* optax's own optimizers are chains, so that a position comes between `opt_state` and a field. */
enum optax_adam optax_adam_of(const struct model *model)
{
    enum optax_adam kind = OPTAX_NO_ADAM;
    if (!model->from->traits.is_pytree)
        return kind;
    model_each_param (param, model)
        kind = param_state(param, MOMENTS[0].state) ? OPTAX_ADAM : kind;
    model_each_param (param, model->saved) {
        const struct entry *mu = param_state(param, MOMENTS[0].field);
        if (kind && mu && strstr(mu->saved_key, "opt_state.mu.") && strstr(mu->saved_key, ".token_embedder."))
            return OPTAX_ADAM_PAX;
    }
    return kind;
}
