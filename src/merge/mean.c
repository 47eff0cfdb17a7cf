/* The weighted mean of several models. */
#include "base/checked.h"
#include "convert/pairs.h"
#include "convert/ties.h"
#include "merge/merging.h"

struct term {
    struct ingredient input;
    double weight;
    struct map by_name; /* Its tensors, also under the names of a tie that its files leave out. */
};

struct mean {
    struct merging merging;
    VEC(struct term) terms;
    const struct term *last;
    double divisor;
    strings differences;
    struct arena scratch;
};

/* Ties. One format saves both names of a tie, and another only one. */

static bool all_have(const struct mean *mean, const char *name)
{
    vec_each (term, &mean->terms)
        if (!map_get(&term->by_name, name))
            return false;
    return true;
}

/* The other name of a tie, if every input that has this name agrees on it; otherwise NULL. Unless `compares_bytes`,
 * only what the files say counts. */
static const char *agreed_owner(const struct mean *mean, const char *name, bool compares_bytes)
{
    const char *agreed = NULL;
    vec_each (term, &mean->terms) {
        const struct param *param = model_param(term->input.model, name), *owner = NULL;
        if (!param || !param->weight)
            continue;
        if (param->weight->tied_to != NONE || compares_bytes)
            owner = tie_owner(term->input.model, param);
        if (!owner || (agreed && !text_is(agreed, owner->fqn)))
            return NULL;
        agreed = owner->fqn;
    }
    return agreed;
}

static void complete_tie(struct mean *mean, const char *alias)
{
    const char *owner = agreed_owner(mean, alias, is_usual_alias(alias));
    vec_each (term, &mean->terms) {
        struct tensor *tensor = owner ? map_get(&term->by_name, owner) : NULL;
        if (tensor && !map_get(&term->by_name, alias))
            map_put(&term->by_name, alias, tensor);
    }
}

/* Names and shapes. */

static void compare_with_last(struct mean *mean, const struct term *term)
{
    const struct term *last = mean->last;
    vec_each (weight, &last->input.weights) {
        const struct tensor *ours = weight->tensor, *theirs = map_get(&term->by_name, weight->name);
        const char *how = NULL;
        if (!theirs)
            how = "only in the second";
        else if (!shape_equal(&ours->shape, &theirs->shape))
            how = arena_format(&mean->scratch, "%s against %s", shape_text(&theirs->shape).text,
                               shape_text(&ours->shape).text);
        else if ((is_summable(ours) || is_summable(theirs)) &&
                 (DTYPES[ours->dtype].class != DTYPES[theirs->dtype].class || is_summable(ours) != is_summable(theirs)))
            how = arena_format(&mean->scratch, "%s against %s", dtype_name(theirs->dtype), dtype_name(ours->dtype));
        if (how)
            vec_push(&mean->differences, arena_format(&mean->scratch, "%s (%s)", weight->name, how));
    }
    vec_each (weight, &term->input.weights)
        if (!map_get(&last->by_name, weight->name))
            vec_push(&mean->differences, arena_format(&mean->scratch, "%s (only in the first)", weight->name));
}

/* Returns the first input that differs from the last, or NULL. */
static const struct term *find_differences(struct mean *mean)
{
    mean->differences.count = 0;
    vec_each (term, &mean->terms) {
        map_free(&term->by_name);
        vec_each (weight, &term->input.weights)
            map_put(&term->by_name, weight->name, weight->tensor);
    }
    vec_each (term, &mean->terms)
        vec_each (weight, &term->input.weights)
            if (!all_have(mean, weight->name))
                complete_tie(mean, weight->name);
    vec_each (term, &mean->terms) {
        compare_with_last(mean, term);
        if (mean->differences.count)
            return term;
    }
    return NULL;
}

/* transformers saves some weights in another form than it trains them in, and sharded trainers save the second. */
static void take_trained_form(struct mean *mean)
{
    struct value config = {0};
    vec_each (term, &mean->terms) {
        struct value own = merging_config(&mean->merging, term->input.model);
        config = value_is_dict(own) ? own : config;
    }
    const json_t *settings = value_is_dict(config) ? settings_json(config, &mean->scratch) : NULL;
    vec_each (term, &mean->terms) {
        named_tensors trained = {0};
        if (!settings || architecture_to_trained(settings, &term->input.weights, mean->merging.arena, &trained,
                                                 &(struct error){0}) < 0) {
            vec_free(&trained);
            continue;
        }
        vec_free(&term->input.weights);
        term->input.weights = trained;
    }
}

static int refuse_differences(const struct mean *mean, const struct term *term, struct error *err)
{
    enum { KEPT_FOR_ENDING = 120 };
    size_t count = mean->differences.count, shown = 0;
    error_set(err, EINVAL, "%s and %s are not of the same model. They differ in %zu weight%s:", term->input.path,
              mean->last->input.path, count, count == 1 ? "" : "s");
    for (;
         shown < count && strlen(err->text) + strlen(mean->differences.at[shown]) + KEPT_FOR_ENDING < sizeof err->text;
         shown++)
        error_append(err, "%s %s", shown ? "," : "", mean->differences.at[shown]);
    if (shown < count)
        error_append(err, " and %zu more", count - shown);
    error_append(err, ". With `ckptfs merge`, --as rename=FROM:TO renames weights, and --as skip=GLOB drops some");
    return -1;
}

/* An input that cannot be mapped stays as it is, and its names then show how it differs. */
static int take_mapped(struct mean *mean, struct error *err)
{
    vec_each (term, &mean->terms) {
        const struct model *mapped = merging_map(&mean->merging, term->input.model, &(struct error){0});
        if (!mapped || mapped == term->input.model)
            continue;
        vec_free(&term->input.weights);
        if (merging_take(&mean->merging, mapped, true, &term->input, err) < 0)
            return -1;
    }
    return 0;
}

static int match_names(struct mean *mean, struct error *err)
{
    if (!find_differences(mean))
        return 0;
    if (take_mapped(mean, err) < 0)
        return -1;
    if (!find_differences(mean))
        return 0;
    take_trained_form(mean);
    const struct term *other = find_differences(mean);
    return other ? refuse_differences(mean, other, err) : 0;
}

/* The new weights. */

/* Neither of two floats of one size holds the other. */
static enum dtype wider(enum dtype a, enum dtype b)
{
    if (a == b || dtype_size(a) != dtype_size(b))
        return dtype_size(a) > dtype_size(b) ? a : b;
    return dtype_is_float(a) ? DT_FLOAT32 : DT_COMPLEX64;
}

/* An input of weight 0 is not read, so that its NaN or Inf does no harm. */
static struct tensor *average(struct mean *mean, const struct named_tensor *weight)
{
    if (!is_summable(weight->tensor))
        return weight->tensor;
    struct tensor **tensors = xcalloc(mean->terms.count, sizeof *tensors);
    double *weights = xcalloc(mean->terms.count, sizeof *weights);
    enum dtype dtype = weight->tensor->dtype;
    size_t count = 0;
    vec_each (term, &mean->terms) {
        tensors[count] = map_get(&term->by_name, weight->name);
        weights[count] = term->weight;
        dtype = wider(dtype, tensors[count]->dtype);
        count += term->weight != 0;
    }
    struct sum_rule rule = {
        .weights = weights, .divisor = mean->divisor, .if_not_finite = mean->merging.options->if_not_finite};
    struct tensor *sum = tensor_sum(mean->merging.arena, tensors, count, rule, dtype);
    free(tensors);
    free(weights);
    return sum;
}

static void add_weights(struct mean *mean)
{
    struct map made = {0};
    bool is_adapter = false;
    vec_each (weight, &mean->last->input.weights) {
        const char *owner = agreed_owner(mean, weight->name, false);
        struct tensor *shared = owner ? map_get(&made, owner) : NULL, *tensor = shared ? shared : average(mean, weight);
        map_put(&made, weight->name, tensor);
        vec_push(&mean->merging.weights,
                 (struct merged_weight){.fqn = weight->name, .tensor = tensor, .tied_to = shared ? owner : NULL});
        is_adapter |= strstr(weight->name, ".lora_A.") != NULL;
    }
    map_free(&made);
    if (is_adapter && mean->terms.count > 1)
        problems_add(mean->merging.problems, PROBLEM_NOTE,
                     "lora_A and lora_B are each averaged, and their product is not quite the mean of the products; "
                     "for that, merge each adapter with --lora first");
}

const struct model *merge_mean(const struct merge_input *inputs, size_t count, const struct merge_options *options,
                               struct error *err)
{
    struct mean mean = {0};
    int rc = 0;
    merging_begin(&mean.merging, options);
    for (size_t i = 0; rc == 0 && i < count; i++) {
        vec_push(&mean.terms, (struct term){.weight = inputs[i].weight});
        mean.last = &mean.terms.at[i];
        mean.divisor += inputs[i].weight;
        rc = merging_take(&mean.merging, inputs[i].model, true, &mean.terms.at[i].input, err);
    }
    rc = rc < 0 ? rc : match_names(&mean, err);
    if (rc == 0)
        add_weights(&mean);
    const struct model *model = merging_end(&mean.merging, rc, &mean.last->input, "mean", err);
    vec_each (term, &mean.terms) {
        vec_free(&term->input.weights);
        map_free(&term->by_name);
    }
    vec_free(&mean.terms);
    vec_free(&mean.differences);
    arena_free(&mean.scratch);
    return model;
}
