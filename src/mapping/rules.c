/* Applies the rules of a mapping, in either direction. */
#include "base/checked.h"
#include "mapping/layout.h"
#include "mapping/names.h"
#include "mapping/passes.h"
#include "tensor/derive.h"
#include "tensor/region.h"

struct pass {
    struct mapper *mapper;
    const struct mapping *mapping;
    const struct model *model, *like;
    struct remake *remake;
    struct map joined; /* the names that an earlier rule has taken as its parts */
};

struct part_of {
    const struct layout *layout;
    size_t part;
};

struct remake *mapper_remake(const struct mapper *mapper, const struct model *model)
{
    return remake_begin(
        model, (struct remake_options){.no_optimizer = mapper->options->only_weights, .config = mapper->config_text});
}

const struct model *mapper_finish(struct remake *remake, int rc)
{
    if (rc == 0)
        return remake_end(remake);
    remake_abandon(remake);
    return NULL;
}

bool mapper_wants(const struct mapper *mapper, const struct param *param)
{
    return param && (param->weight || (param->state_count && !mapper->options->only_weights));
}

int mapper_keep(const struct mapper *mapper, struct remake *remake, const struct param *param, struct error *err)
{
    return mapper_wants(mapper, param) || value_kind(param_details(param)->extra_state) != VALUE_ABSENT
               ? remake_add(remake, &(struct recipe){.fqn = param->fqn, .sources = &param, .count = 1}, err)
               : 0;
}

const struct rule *rules_find(const struct mapping *mapping, const json_t *config, const char *name)
{
    struct binding unused;
    vec_each (rule, &mapping->rules)
        if (name_matches(rule->own.name, name, &unused) && scope_holds(&rule->scope, config))
            return rule;
    return NULL;
}

static bool is_zero(struct pass *pass, const struct param *param)
{
    static const uint8_t ZERO[MAX_ELEMENT_BYTES];
    struct tensor *weight = param->weight ? param->weight->tensor : NULL;
    return weight && !param->state_count &&
           tensors_agree(weight, tensor_constant(&pass->mapper->arena, weight->dtype, &weight->shape, ZERO));
}

/* Deals with a parameter that no rule has. */
static int pass_over(struct pass *pass, const struct param *param, struct error *err)
{
    const char *family = json_get_text(pass->mapper->config, "model_type");
    struct binding unused;
    vec_each (drop, &pass->mapping->dropped) {
        if (!name_matches(drop->name, param->fqn, &unused) || !scope_holds(&drop->scope, pass->mapper->config))
            continue;
        return !drop->words[0] || is_zero(pass, param)
                   ? 0
                   : fail(err, EINVAL, "%s is not all zeros, and the other architecture has no place for it (%s)",
                          param->fqn, drop->scope.place);
    }
    if (pass->mapping->keeps_others)
        return mapper_keep(pass->mapper, pass->remake, param, err);
    if (fqn_is_id(param->fqn))
        return fail(err, EINVAL,
                    "the optimizer's parameter %s has no name, so its states cannot be mapped; name it with --names, "
                    "or leave the states out with skip=optim before arch=",
                    param->fqn);
    return fail(err, EINVAL,
                "no rule of %s covers %s%s%s%s; --map FILE adds rules, and skip=GLOB before arch= drops it",
                pass->mapping->file, param->fqn, family ? " in a " : "", family ? family : "", family ? " model" : "");
}

static int solve(struct pass *pass, const struct rule *rule, const char *name, const struct shape *own,
                 const struct shape *parts, struct layout *layout, struct error *err)
{
    struct sizes sizes = {.mapping = pass->mapping, .config = pass->mapper->config};
    if (layout_solve(layout, rule, sizes, own, parts, err) < 0)
        return fail_in(err, "%s: %s", rule->scope.place, name);
    if (layout_padding(layout) && pass->mapper->options->explains && !pass->mapper->is_round_trip)
        problems_add(pass->mapper->notes, PROBLEM_NOTE,
                     parts ? "pads %s with %lld row%s of zeros; a softmax over all rows counts them too"
                           : "drops the padding of %s, %lld row%s; a softmax over all rows had counted them too",
                     name, (long long)layout_padding(layout), layout_padding(layout) == 1 ? "" : "s");
    return 0;
}

static struct tensor *make_part(void *context, struct arena *arena, const struct entry *like, struct tensor **inputs,
                                struct error *err)
{
    const struct part_of *wanted = context;
    if (shape_equal(&inputs[0]->shape, &wanted->layout->own))
        return layout_cut(wanted->layout, arena, inputs[0], wanted->part);
    error_set(err, EINVAL, "%s has not the shape of its parameter", like->path);
    return NULL;
}

static int check_shape_known(const struct param *param, struct error *err)
{
    return param->shape ? 0 : fail(err, EINVAL, "nothing shows the shape of %s, so it cannot be mapped", param->fqn);
}

static int cut_param(struct pass *pass, const struct param *param, struct error *err)
{
    const struct rule *rule = rules_find(pass->mapping, pass->mapper->config, param->fqn);
    struct binding binding;
    struct layout layout;
    if (!rule || !name_matches(rule->own.name, param->fqn, &binding))
        return pass_over(pass, param, err);
    if (rule->own.pattern.count &&
        (check_shape_known(param, err) < 0 || solve(pass, rule, param->fqn, param->shape, NULL, &layout, err) < 0))
        return -1;
    for (size_t part = 0; part < rule->count; part++) {
        struct recipe recipe = {.fqn = name_fill(&pass->mapper->arena, rule->parts[part].name, &binding),
                                .sources = &param,
                                .count = 1,
                                .make = rule->own.pattern.count ? make_part : NULL,
                                .context = &(struct part_of){.layout = &layout, .part = part}};
        if (remake_add(pass->remake, &recipe, err) < 0)
            return fail_in(err, "%s", rule->scope.place);
    }
    return 0;
}

const struct model *rules_to_hf(struct mapper *mapper, const struct mapping *mapping, const struct model *model,
                                struct error *err)
{
    struct pass pass = {.mapper = mapper, .mapping = mapping, .model = model, .remake = mapper_remake(mapper, model)};
    int rc = 0;
    model_each_param (param, model)
        if (rc == 0 && mapper_wants(mapper, param))
            rc = cut_param(&pass, param, err);
    const struct model *mapped = mapper_finish(pass.remake, rc);
    vec_each (expected, &mapping->expected) {
        if (!mapped || model->is_filtered || !mapper->config || !scope_holds(&expected->scope, mapper->config) ||
            model_param(mapped, expected->name))
            continue;
        error_set(err, EINVAL, "the checkpoint has nothing that gives %s (%s); is config.json this model's?",
                  expected->name, expected->scope.place);
        model_drop(mapped);
        return NULL;
    }
    return mapped;
}

/* A rule that could make one own parameter of Hugging Face's. */
struct joining {
    const struct rule *rule;
    const char *name;
    const struct param *parts[MOST_PARTS];
    const char *absent; /* the name of a part that the model lacks, or NULL */
};

static bool try_rule(struct pass *pass, const struct rule *rule, const struct param *param, struct joining *joining)
{
    struct arena *arena = &pass->mapper->arena;
    struct binding binding;
    size_t own = 0;
    while (own < rule->count && !name_matches(rule->parts[own].name, param->fqn, &binding))
        own++;
    if (own == rule->count || !scope_holds(&rule->scope, pass->mapper->config))
        return false;
    *joining = (struct joining){.rule = rule, .name = name_fill(arena, rule->own.name, &binding)};
    for (size_t part = 0; part < rule->count; part++) {
        const char *name = name_fill(arena, rule->parts[part].name, &binding);
        joining->parts[part] = model_param(pass->model, name);
        joining->absent = mapper_wants(pass->mapper, joining->parts[part]) ? joining->absent : name;
    }
    return !rule->witness || model_param(pass->model, name_fill(arena, rule->witness, &binding)) ||
           (pass->like && model_param(pass->like, joining->name));
}

/* Of the rules that fit, one whose name the template has comes first. Then the file's order decides. */
static bool choose_rule(struct pass *pass, const struct param *param, struct joining *best)
{
    int best_merit = 0;
    vec_each (rule, &pass->mapping->rules) {
        struct joining joining;
        if (!try_rule(pass, rule, param, &joining))
            continue;
        int merit = joining.absent ? 1 : pass->like && model_param(pass->like, joining.name) ? 3 : 2;
        if (merit > best_merit)
            best_merit = merit, *best = joining;
    }
    return best_merit > 0;
}

static struct tensor *make_whole(void *context, struct arena *arena, const struct entry *like, struct tensor **inputs,
                                 struct error *err)
{
    const struct layout *layout = context;
    for (size_t part = 0; part < layout->count; part++) {
        if (inputs[part]->dtype != inputs[0]->dtype || !shape_equal(&inputs[part]->shape, &layout->parts[part].shape)) {
            error_set(err, EINVAL, "%s cannot be joined with a tensor of %s and shape %s", like->path,
                      dtype_name(inputs[part]->dtype), shape_text(&inputs[part]->shape).text);
            return NULL;
        }
    }
    return layout_join(layout, arena, inputs);
}

struct repadding {
    struct layout from;
    const struct layout *to;
};

static struct tensor *make_repadded(void *context, struct arena *arena, const struct entry *like,
                                    struct tensor **inputs, struct error *err)
{
    const struct repadding *repadding = context;
    if (shape_equal(&inputs[1]->shape, &repadding->from.own))
        return layout_repad(&repadding->from, repadding->to, arena, inputs[1]);
    error_set(err, EINVAL, "%s has not the shape of its parameter", like->path);
    return NULL;
}

/* A trainer trains its padding too, so a round trip takes that from where it has started. The part that it has made on
 * the way gives the place in the optimizer. */
static int keep_padding(struct pass *pass, const struct joining *joining, const struct param *origin,
                        const struct layout *layout, struct error *err)
{
    const struct param *sources[] = {joining->parts[0], origin};
    struct repadding repadding = {.to = layout};
    if (solve(pass, joining->rule, joining->name, origin->shape, NULL, &repadding.from, err) < 0)
        return -1;
    if (layout_padding(&repadding.from) != layout_padding(layout) && pass->mapper->options->explains)
        problems_add(pass->mapper->notes, PROBLEM_NOTE, "changes the padding of %s from %lld rows to %lld",
                     joining->name, (long long)layout_padding(&repadding.from), (long long)layout_padding(layout));
    return remake_add(pass->remake,
                      &(struct recipe){.fqn = joining->name,
                                       .sources = sources,
                                       .count = COUNT_OF(sources),
                                       .make = make_repadded,
                                       .context = &repadding},
                      err);
}

static int join_param(struct pass *pass, const struct param *param, struct error *err)
{
    struct joining joining = {0};
    struct shape shapes[MOST_PARTS];
    struct layout layout;
    if (!choose_rule(pass, param, &joining))
        return pass_over(pass, param, err);
    const struct rule *rule = joining.rule;
    const struct param *origin = pass->mapper->origin ? model_param(pass->mapper->origin, joining.name) : NULL;
    const struct param *wanted = pass->like ? model_param(pass->like, joining.name) : origin;
    if (joining.absent)
        return fail(err, EINVAL, "%s: %s is made of %s and %s, which is absent", rule->scope.place, joining.name,
                    param->fqn, joining.absent);
    for (size_t part = 0; part < rule->count && rule->own.pattern.count; part++) {
        if (check_shape_known(joining.parts[part], err) < 0)
            return -1;
        shapes[part] = *joining.parts[part]->shape;
        map_put(&pass->joined, joining.parts[part]->fqn, param);
    }
    /* A template of another shape shows no padding, and the conversion then reports the two shapes. */
    if (rule->own.pattern.count &&
        !(wanted && wanted->shape && solve(pass, rule, joining.name, wanted->shape, shapes, &layout, err) == 0) &&
        solve(pass, rule, joining.name, NULL, shapes, &layout, err) < 0)
        return -1;
    if (origin && origin->shape && rule->own.pattern.count && layout.terms == layout.count + 1)
        return keep_padding(pass, &joining, origin, &layout, err);
    struct recipe recipe = {.fqn = joining.name,
                            .sources = joining.parts,
                            .count = rule->count,
                            .make = rule->own.pattern.count ? make_whole : NULL,
                            .context = &layout};
    return remake_add(pass->remake, &recipe, err) < 0 ? fail_in(err, "%s", rule->scope.place) : 0;
}

const struct model *rules_from_hf(struct mapper *mapper, const struct mapping *mapping, const struct model *model,
                                  const struct model *like, struct error *err)
{
    struct pass pass = {
        .mapper = mapper, .mapping = mapping, .model = model, .like = like, .remake = mapper_remake(mapper, model)};
    int rc = 0;
    model_each_param (param, model)
        if (rc == 0 && mapper_wants(mapper, param) && !map_get(&pass.joined, param->fqn))
            rc = join_param(&pass, param, err);
    map_free(&pass.joined);
    return mapper_finish(pass.remake, rc);
}
