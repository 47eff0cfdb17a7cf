#include "model/states.h"

#include "base/checked.h"
#include "base/text.h"

#define ONLY(form) (1U << (form))

/* TorchRec puts its table's name and a dot before these. */
static const struct {
    const char *name;
    unsigned forms;
} STATES[] = {
    {"fp32", ONLY(FORM_POINT)},
    {"exp_avg", ONLY(FORM_POINT)},
    {"exp_avg_sq", ONLY(FORM_POINT) | ONLY(FORM_ROWS)},
    {"max_exp_avg_sq", ONLY(FORM_POINT)},
    {"exp_inf", ONLY(FORM_POINT)},
    {"momentum_buffer", ONLY(FORM_POINT)},
    {"square_avg", ONLY(FORM_POINT)},
    {"acc_delta", ONLY(FORM_POINT)},
    {"grad_avg", ONLY(FORM_POINT)},
    {"prev", ONLY(FORM_POINT)},
    {"step_size", ONLY(FORM_POINT)},
    {"ax", ONLY(FORM_POINT)},
    {"variance", ONLY(FORM_POINT)},
    {"sum", ONLY(FORM_POINT) | ONLY(FORM_ROWS_KEPT)},
    {"row_var", ONLY(FORM_ROW_FACTOR)},
    {"col_var", ONLY(FORM_COL_FACTOR)},
    {"exp_avg_sq_row", ONLY(FORM_ROW_DROPPED)},
    {"exp_avg_sq_col", ONLY(FORM_COL_DROPPED)},
    {"momentum1", ONLY(FORM_POINT) | ONLY(FORM_ROWS)},
    {"momentum2", ONLY(FORM_POINT) | ONLY(FORM_ROWS)},
    {"prev_iter", ONLY(FORM_ROWS)},
    {"row_counter", ONLY(FORM_ROWS)},
    {"step", ONLY(FORM_SCALAR)},
    {"mu_product", ONLY(FORM_SCALAR)},
    {"eta", ONLY(FORM_SCALAR)},
    {"mu", ONLY(FORM_SCALAR) | ONLY(FORM_POINT)}, /* ASGD's number, or optax's first moment */
    {"iter", ONLY(FORM_PER_SHARD) | ONLY(FORM_SCALAR)},
};

static unsigned forms_of(const char *name)
{
    const char *last = text_last(name, '.');
    for (size_t i = 0; i < COUNT_OF(STATES); i++)
        if (text_is(last, STATES[i].name))
            return STATES[i].forms;
    return 0;
}

bool state_is_known(const char *name)
{
    unsigned forms = forms_of(name);
    return forms && !(forms & ONLY(FORM_SCALAR));
}

bool state_shape(enum state_form form, const struct shape *parameter, struct shape *shape, int8_t axes[MAX_AXES])
{
    int ndim = parameter->ndim;
    bool by_rows = form == FORM_ROWS || form == FORM_ROWS_KEPT;
    bool keeps = form == FORM_ROWS_KEPT || form == FORM_ROW_FACTOR || form == FORM_COL_FACTOR;
    int lacks = form == FORM_ROW_FACTOR || form == FORM_ROW_DROPPED   ? ndim - 1
                : form == FORM_COL_FACTOR || form == FORM_COL_DROPPED ? ndim - 2
                                                                      : -1;
    shape->ndim = 0;
    for (int axis = 0; axis < ndim; axis++) {
        bool has = form != FORM_SCALAR && form != FORM_PER_SHARD && axis != lacks && !(by_rows && axis > 0);
        axes[axis] = (int8_t)(has ? shape->ndim : -1);
        if (has || keeps)
            shape->dim[shape->ndim++] = has ? parameter->dim[axis] : 1;
    }
    if (form == FORM_PER_SHARD)
        *shape = (struct shape){1, {1}};
    return form == FORM_POINT || form == FORM_SCALAR || form == FORM_PER_SHARD ||
           (form != FORM_UNKNOWN && ndim >= (by_rows ? 1 : 2));
}

enum state_form state_form_of(const char *name, const struct shape *state, const struct shape *parameter)
{
    unsigned known = forms_of(name), forms = known ? known : ONLY(FORM_POINT) | ONLY(FORM_SCALAR);
    if (forms & ONLY(FORM_PER_SHARD) && state->ndim == 1)
        return FORM_PER_SHARD;
    if (forms == ONLY(FORM_SCALAR) && shape_count(state) == 1)
        return FORM_SCALAR;
    for (int form = 0; form < FORM_PER_SHARD; form++) {
        struct shape expected;
        int8_t axes[MAX_AXES];
        if (forms & ONLY(form) && state_shape((enum state_form)form, parameter, &expected, axes) &&
            shape_equal(state, &expected))
            return (enum state_form)form;
    }
    return FORM_UNKNOWN;
}
