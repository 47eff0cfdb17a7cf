/* Some trainers keep a constant factor of the forward pass within a weight. If a weight is multiplied by s, its
 * gradient is divided by s, and so the moments follow exactly. The next step does not: Adam moves each element by about
 * the rate, whatever the element's scale. */
#include <math.h>

#include "base/checked.h"
#include "mapping/layout.h"
#include "mapping/names.h"
#include "mapping/passes.h"
#include "tensor/derive.h"

/* The power of its weight's factor that each state takes. */
static const struct {
    const char *state;
    int power;
} POWERS[] = {{MASTER, 1}, {"exp_avg", -1}, {"momentum_buffer", -1}, {"exp_avg_sq", -2}, {"max_exp_avg_sq", -2}};

static struct tensor *make_scaled(void *context, struct arena *arena, const struct entry *like, struct tensor **inputs,
                                  struct error *err)
{
    enum dtype dtype = inputs[0]->dtype;
    int power = like->state ? 0 : 1;
    for (size_t i = 0; i < COUNT_OF(POWERS); i++)
        power = text_is(like->state, POWERS[i].state) ? POWERS[i].power : power;
    if (!power || !dtype_is_float(dtype) || dtype_size(dtype) < 2) {
        error_set(err, EINVAL,
                  power ? "%s is not a float of 16 bits or more, so it cannot be scaled"
                        : "it is not known how %s follows the scale of its weight; skip=optim before arch= drops it",
                  like->path);
        return NULL;
    }
    /* Converters multiply in float32, and this gives the same bits. */
    double factor = pow(*(const double *)context, power);
    factor = dtype == DT_FLOAT64 ? factor : (float)factor;
    struct sum_rule rule = {.weights = &factor, .divisor = 1, .through_float32 = dtype != DT_FLOAT64};
    return tensor_sum(arena, inputs, 1, rule, dtype);
}

static int find_factor(struct mapper *mapper, const struct mapping *mapping, const char *fqn, double *factor,
                       struct error *err)
{
    struct binding unused;
    *factor = 1;
    vec_each (scale, &mapping->scales) {
        if (!name_matches(scale->name, fqn, &unused) || !scope_holds(&scale->scope, mapper->config))
            continue;
        const char *root_of = scale->words[1];
        int64_t length =
            root_of ? layout_size((struct sizes){.mapping = mapping, .config = mapper->config}, root_of) : 1;
        if (length <= 0)
            return fail(err, EINVAL, "%s: config.json gives no whole number for the size `%s`", scale->scope.place,
                        root_of);
        *factor = root_of ? sqrt((double)length) : strtod(scale->words[0], NULL);
        break;
    }
    return 0;
}

/* Only a conversion promises that the run goes on as it would have. */
static int tell(struct mapper *mapper, const struct param *first, double factor, struct error *err)
{
    const struct arch_options *options = mapper->options;
    bool is_trained = param_is_optimized(first) && !options->only_weights;
    if (options->explains)
        problems_add(mapper->notes, PROBLEM_NOTE, "multiplies %s and its like by %.6g, and rounds the products",
                     first->fqn, factor);
    if (!is_trained)
        return 0;
    const char *text =
        arena_format(&mapper->arena,
                     "%s and its like are scaled by %.6g, with their moments. They train on as before only if "
                     "their rate is multiplied by that, and their weight decay and eps are divided by it",
                     first->fqn, factor);
    if (options->explains && !options->inexact)
        return fail(err, EINVAL, "%s; --inexact converts it all the same", text);
    problems_add(mapper->notes, PROBLEM_NOTE, "%s%s", options->explains ? "is inexact: " : "", text);
    return 0;
}

const struct model *scales_apply(struct mapper *mapper, const struct mapping *mapping, bool to_hf,
                                 const struct model *model, struct error *err)
{
    if (!mapping->scales.count || mapper->is_round_trip)
        return model_hold(model);
    struct remake *remake = mapper_remake(mapper, model);
    double told = 1, factor;
    int rc = 0;
    model_each_param (param, model) {
        if (rc < 0 || (rc = find_factor(mapper, mapping, param->fqn, &factor, err)) < 0)
            break;
        if (factor == 1 || !mapper_wants(mapper, param)) {
            rc = mapper_keep(mapper, remake, param, err);
            continue;
        }
        factor = to_hf ? factor : 1 / factor;
        struct recipe recipe = {
            .fqn = param->fqn, .sources = &param, .count = 1, .make = make_scaled, .context = &factor};
        rc = remake_add(remake, &recipe, err);
        if (rc == 0 && factor != told)
            rc = tell(mapper, param, told = factor, err);
    }
    return mapper_finish(remake, rc);
}
