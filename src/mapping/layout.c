#include "mapping/layout.h"

#include "base/checked.h"
#include "tensor/derive.h"

enum { UNKNOWN = -1, DEEPEST_SIZE = 8, MOST_LOOKUPS = 1000 };

static const char *term_of(const struct factor *factor, size_t part)
{
    return factor->terms[factor->count > 1 ? part : 0];
}

static bool is_other_axes(const struct factor *factor)
{
    return text_is(factor->terms[0], OTHER_AXES);
}

/* Lists the own factors in the order that a part has them. Equal lengths keep their order, and a 1 may come and go. */
static int order_factors(const struct rule *rule, size_t part, size_t *order, struct error *err)
{
    const struct pattern *own = &rule->own.pattern, *other = &rule->parts[part].pattern;
    bool is_taken[MAX_AXES] = {false};
    for (size_t k = 0; k < other->count; k++) {
        const char *term = other->factors[k].terms[0];
        size_t i = 0;
        while (i < own->count && (is_taken[i] || !text_is(term_of(&own->factors[i], part), term)))
            i++;
        if (other->factors[k].count > 1)
            return fail(err, EINVAL, "only the left side of a rule can have a sum");
        if (i == own->count && !text_is(term, "1"))
            return fail(err, EINVAL, "the pattern of %s has `%s`, which the left side does not give it",
                        rule->parts[part].name, term);
        if (i < own->count)
            is_taken[ *order++ = i] = true;
    }
    for (size_t i = 0; i < own->count; i++) {
        if (!is_taken[i] && !text_is(term_of(&own->factors[i], part), "1"))
            return fail(err, EINVAL, "the pattern of %s lacks `%s`", rule->parts[part].name,
                        term_of(&own->factors[i], part));
        if (!is_taken[i])
            *order++ = i;
    }
    return 0;
}

int layout_check_rule(struct rule *rule, struct arena *arena, struct error *err)
{
    const struct pattern *own = &rule->own.pattern;
    size_t terms = 1, order[MAX_AXES];
    for (size_t i = 0; i < own->count; i++) {
        if (terms > 1 && own->factors[i].count > 1)
            return fail(err, EINVAL, "a pattern can have only one sum");
        terms *= own->factors[i].count;
    }
    if (rule->count > terms)
        return fail(err, EINVAL, "%s needs a pattern with a sum of %zu lengths, such as [rows+rows ...]",
                    rule->own.name, rule->count);
    for (size_t part = 0; part < rule->count; part++) {
        struct pattern *other = &rule->parts[part].pattern;
        if (own->count && !other->count) {
            *other = (struct pattern){arena_alloc(arena, own->count, sizeof *own->factors), own->count};
            for (size_t i = 0; i < own->count; i++)
                other->factors[i] = (struct factor){{term_of(&own->factors[i], part)}, 1, own->factors[i].axis};
        }
        if (order_factors(rule, part, order, err) < 0)
            return -1;
    }
    return 0;
}

/* The lengths of one rule, for one tensor. */
struct solver {
    struct sizes sizes;
    size_t lookups;
    struct {
        const char *name;
        int64_t length;
    } lengths[MAX_AXES + MOST_PARTS];
    size_t count;
    struct shape others; /* what `...` stands for */
    bool has_others;
};

static const struct fact *find_size(const struct solver *solver, const char *name)
{
    vec_each (size, &solver->sizes.mapping->sizes)
        if (text_is(size->name, name) && scope_holds(&size->scope, solver->sizes.config))
            return size;
    return NULL;
}

static int64_t evaluate(struct solver *solver, const struct fact *size, int depth);

/* A word of a `size` is a number, a key of config.json, or another size. */
static int64_t operand(struct solver *solver, const char *word, int depth)
{
    const json_t *given = json_object_get(solver->sizes.config, word);
    int64_t number;
    if (text_to_count(word, &number))
        return number;
    if (json_is_integer(given))
        return json_integer_value(given);
    const struct fact *size = depth < DEEPEST_SIZE && solver->lookups++ < MOST_LOOKUPS ? find_size(solver, word) : NULL;
    return size ? evaluate(solver, size, depth + 1) : UNKNOWN;
}

static int64_t evaluate(struct solver *solver, const struct fact *size, int depth)
{
    for (const char **word = size->words; *word; word += *word != NULL) {
        int64_t length = operand(solver, *word++, depth);
        if (text_is(*word, "/") || text_is(*word, "*")) {
            int64_t other = operand(solver, word[1], depth);
            if (length <= 0 || other <= 0 || (**word == '*' ? !checked_mul(length, other, &length) : length % other))
                length = UNKNOWN;
            else if (**word == '/')
                length /= other;
            word += 2;
        }
        if (length > 0)
            return length;
    }
    return UNKNOWN;
}

int64_t layout_size(struct sizes sizes, const char *word)
{
    return operand(&(struct solver){.sizes = sizes}, word, 0);
}

static int64_t *length_of(struct solver *solver, const char *term)
{
    size_t i = 0;
    while (i < solver->count && !text_is(solver->lengths[i].name, term))
        i++;
    if (i == solver->count) {
        solver->lengths[solver->count++].name = term;
        if (!text_to_count(term, &solver->lengths[i].length))
            solver->lengths[i].length = UNKNOWN;
    }
    return &solver->lengths[i].length;
}

static int look_up_sizes(struct solver *solver, const struct pattern *own, struct error *err)
{
    for (size_t i = 0; i < own->count; i++) {
        for (size_t t = 0; t < own->factors[i].count && !is_other_axes(&own->factors[i]); t++) {
            int64_t *length = length_of(solver, own->factors[i].terms[t]);
            const struct fact *size = *length == UNKNOWN ? find_size(solver, own->factors[i].terms[t]) : NULL;
            if (size && (*length = evaluate(solver, size, 0)) == UNKNOWN)
                return fail(err, EINVAL,
                            solver->sizes.config
                                ? "config.json gives no whole number for the size `%s` (%s)"
                                : "the size `%s` (%s) needs the model's config.json; name its folder with --hf-assets",
                            size->name, size->scope.place);
        }
    }
    return 0;
}

/* An axis is `product * (constant + times * x)`, where x is its one unknown length. Returns false if no x gives `dim`.
 * With several unknown lengths it does nothing, since another axis may yet show some. */
static bool solve_axis(struct solver *solver, const struct factor *first, const struct factor *end, int64_t dim)
{
    int64_t product = 1, constant = 0, times = 0, *x = NULL;
    for (const struct factor *factor = first; factor < end; factor++) {
        int64_t sum = 0, unknowns = 0;
        for (size_t t = 0; t < factor->count; t++) {
            int64_t *length = length_of(solver, factor->terms[t]);
            if (*length == UNKNOWN && x && (x != length || !unknowns))
                return true;
            if (*length == UNKNOWN)
                x = length, unknowns++;
            else if (!checked_add(sum, *length, &sum))
                return false;
        }
        if (unknowns)
            constant = sum, times = unknowns;
        else if (!checked_mul(product, sum, &product))
            return false;
    }
    if (!x || !product)
        return product == dim;
    if (dim % product || dim / product < constant || (dim / product - constant) % times)
        return false;
    *x = (dim / product - constant) / times;
    return true;
}

static const struct factor *end_of_axis(const struct pattern *pattern, const struct factor *first)
{
    const struct factor *end = first;
    while (end < pattern->factors + pattern->count && end->axis == first->axis)
        end++;
    return end;
}

static bool solve_pattern(struct solver *solver, const struct pattern *pattern, const struct shape *shape)
{
    int axes = pattern->factors[pattern->count - 1].axis + 1, next = 0;
    for (const struct factor *first = pattern->factors, *end; first < pattern->factors + pattern->count; first = end) {
        end = end_of_axis(pattern, first);
        if (!is_other_axes(first)) {
            if (next == shape->ndim || !solve_axis(solver, first, end, shape->dim[next++]))
                return false;
            continue;
        }
        if (shape->ndim < axes - 1)
            return false;
        struct shape others = shape_of(shape->dim + next, shape->ndim - (axes - 1));
        if (solver->has_others && !shape_equal(&others, &solver->others))
            return false;
        solver->others = others;
        solver->has_others = true;
        next += others.ndim;
    }
    return next == shape->ndim;
}

static int fit_side(struct solver *solver, const struct side *side, const struct shape *shape, struct error *err)
{
    if (solve_pattern(solver, &side->pattern, shape))
        return 0;
    struct buffer known = {0};
    for (size_t i = 0; i < solver->count; i++)
        if (solver->lengths[i].length != UNKNOWN && find_size(solver, solver->lengths[i].name))
            buffer_printf(&known, "%s %s is %lld", known.length ? "," : ", where", solver->lengths[i].name,
                          (long long)solver->lengths[i].length);
    error_set(err, EINVAL, "the shape %s does not fit the rule%s%s", shape_text(shape).text, buffer_text(&known),
              known.length ? "; is config.json this model's?" : "");
    buffer_free(&known);
    return -1;
}

/* Gives the shape of a pattern, or with `by_factor` one axis for each factor. Returns false if that is too large. */
static bool shape_of_pattern(struct solver *solver, const struct pattern *pattern, bool by_factor, struct shape *shape)
{
    shape->ndim = 0;
    for (size_t i = 0; i < pattern->count; i++) {
        const struct factor *factor = &pattern->factors[i];
        bool is_new = by_factor || i == 0 || factor->axis != factor[-1].axis;
        int64_t sum = 0;
        if (shape->ndim + (is_other_axes(factor) ? solver->others.ndim : is_new) > MAX_AXES)
            return false;
        for (int k = 0; is_other_axes(factor) && k < solver->others.ndim; k++)
            shape->dim[shape->ndim++] = solver->others.dim[k];
        if (is_other_axes(factor))
            continue;
        if (is_new)
            shape->dim[shape->ndim++] = 1;
        for (size_t t = 0; t < factor->count; t++)
            if (!checked_add(sum, *length_of(solver, factor->terms[t]), &sum))
                return false;
        if (!checked_mul(shape->dim[shape->ndim - 1], sum, &shape->dim[shape->ndim - 1]))
            return false;
    }
    return shape_is_sane(shape);
}

static bool lay_out(struct solver *solver, const struct rule *rule, struct layout *layout)
{
    const struct pattern *own = &rule->own.pattern;
    int starts[MAX_AXES + 1] = {0}; /* of each factor, among the axes of layout->factors */
    *layout = (struct layout){.cut = -1, .terms = 1, .count = rule->count};
    for (size_t i = 0; i < own->count; i++) {
        const struct factor *factor = &own->factors[i];
        starts[i + 1] = starts[i] + (is_other_axes(factor) ? solver->others.ndim : 1);
        if (factor->count == 1)
            continue;
        layout->cut = starts[i];
        layout->terms = factor->count;
        for (size_t t = 0; t < factor->count; t++)
            layout->lengths[t] = *length_of(solver, factor->terms[t]);
    }
    if (!shape_of_pattern(solver, own, false, &layout->own) || !shape_of_pattern(solver, own, true, &layout->factors))
        return false;
    for (size_t part = 0; part < rule->count; part++) {
        size_t order[MAX_AXES] = {0};
        int *next = layout->parts[part].order;
        if (order_factors(rule, part, order, &(struct error){0}) < 0 ||
            !shape_of_pattern(solver, &rule->parts[part].pattern, false, &layout->parts[part].shape))
            return false;
        for (size_t k = 0; k < own->count; k++)
            for (int axis = starts[order[k]]; axis < starts[order[k] + 1]; axis++)
                *next++ = axis;
    }
    return true;
}

static size_t count_unknown(const struct solver *solver, const char **first)
{
    size_t count = 0;
    for (size_t i = 0; i < solver->count; i++)
        if (solver->lengths[i].length == UNKNOWN && count++ == 0)
            *first = solver->lengths[i].name;
    return count;
}

/* One length can make another known, so it goes round until no more are found. The last round checks every axis. */
static int fit_shapes(struct solver *solver, const struct rule *rule, const struct shape *own,
                      const struct shape *parts, struct error *err)
{
    const char *unused;
    for (size_t before = SIZE_MAX; count_unknown(solver, &unused) < before;) {
        before = count_unknown(solver, &unused);
        for (size_t part = 0; parts && part < rule->count; part++)
            if (fit_side(solver, &rule->parts[part], &parts[part], err) < 0)
                return -1;
        if (own && fit_side(solver, &rule->own, own, err) < 0)
            return -1;
    }
    return 0;
}

int layout_solve(struct layout *layout, const struct rule *rule, struct sizes sizes, const struct shape *own,
                 const struct shape *parts, struct error *err)
{
    struct solver solver = {.sizes = sizes};
    const struct pattern *pattern = &rule->own.pattern;
    const char *unknown = NULL;
    if (look_up_sizes(&solver, pattern, err) < 0 || fit_shapes(&solver, rule, own, parts, err) < 0)
        return -1;
    for (size_t i = 0; !own && i < pattern->count; i++)
        for (size_t t = rule->count; t < pattern->factors[i].count; t++)
            if (*length_of(&solver, pattern->factors[i].terms[t]) == UNKNOWN)
                *length_of(&solver, pattern->factors[i].terms[t]) = 0;
    if (count_unknown(&solver, &unknown))
        return fail(err, EINVAL, "its shape does not tell the length `%s`; give that with a line `size %s = ...`",
                    unknown, unknown);
    if (fit_shapes(&solver, rule, own, parts, err) < 0)
        return -1;
    return lay_out(&solver, rule, layout) ? 0 : fail(err, EINVAL, "the rule would make too many axes or elements");
}

int64_t layout_padding(const struct layout *layout)
{
    int64_t sum = 0;
    for (size_t t = layout->count; t < layout->terms; t++)
        sum += layout->lengths[t];
    return sum;
}

static const uint8_t ZERO[MAX_ELEMENT_BYTES];

static struct tensor *reshaped(struct arena *arena, struct tensor *tensor, const struct shape *shape)
{
    return shape_equal(&tensor->shape, shape) ? tensor : tensor_reshape(arena, tensor, shape);
}

struct tensor *layout_cut(const struct layout *layout, struct arena *arena, struct tensor *own, size_t part)
{
    struct tensor *tensor = reshaped(arena, own, &layout->factors);
    int64_t start = 0;
    for (size_t t = 0; t < part; t++)
        start += layout->lengths[t];
    if (layout->cut >= 0)
        tensor = tensor_slice(arena, tensor, layout->cut, start, layout->lengths[part], 1);
    return reshaped(arena, tensor_permute(arena, tensor, layout->parts[part].order), &layout->parts[part].shape);
}

struct tensor *layout_join(const struct layout *layout, struct arena *arena, struct tensor **parts)
{
    struct tensor *pieces[MOST_PARTS] = {0};
    size_t count = 0;
    for (size_t t = 0; t < layout->terms; t++) {
        struct shape shape = layout->factors, ordered = {.ndim = shape.ndim};
        int back[MAX_AXES];
        if (layout->cut >= 0)
            shape.dim[layout->cut] = layout->lengths[t];
        if (t >= layout->count) {
            if (layout->lengths[t])
                pieces[count++] = tensor_constant(arena, parts[0]->dtype, &shape, ZERO);
            continue;
        }
        for (int axis = 0; axis < shape.ndim; axis++) {
            ordered.dim[axis] = shape.dim[layout->parts[t].order[axis]];
            back[layout->parts[t].order[axis]] = axis;
        }
        pieces[count++] = tensor_permute(arena, reshaped(arena, parts[t], &ordered), back);
    }
    return reshaped(arena, layout->cut < 0 ? pieces[0] : tensor_concat(arena, pieces, count, layout->cut),
                    &layout->own);
}

struct tensor *layout_repad(const struct layout *from, const struct layout *to, struct arena *arena, struct tensor *own)
{
    struct shape added = to->factors;
    struct tensor *pieces[2] = {reshaped(arena, own, &from->factors)};
    added.dim[to->cut] -= from->factors.dim[to->cut];
    if (added.dim[to->cut] <= 0)
        return reshaped(arena, tensor_slice(arena, pieces[0], to->cut, 0, to->factors.dim[to->cut], 1), &to->own);
    pieces[1] = tensor_constant(arena, own->dtype, &added, ZERO);
    return reshaped(arena, tensor_concat(arena, pieces, COUNT_OF(pieces), to->cut), &to->own);
}
