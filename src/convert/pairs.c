#include "convert/pairs.h"

#include "base/checked.h"
#include "codec/pickle_json.h"
#include "convert/ties.h"
#include "model/architecture.h"
#include "model/groups.h"
#include "tensor/region.h"

enum { MOST_TIES_SOUGHT = 32 };

/* One of the two models. A key is a name without the spelling that only this side has. */
struct side {
    const struct model *model;
    const char *prefix;
    bool is_adapter;
    struct map params; /* by key */
};

/* What the source has under one key. */
struct offer {
    const char *name;
    struct tensor *weight, *master;
    bool is_used;
};

struct pairing {
    struct side source, template;
    bool has_adapter;
    size_t ties_sought;
    VEC(struct offer *) offers;
    struct map offers_by_key;
    struct pair *pairs;
    struct arena *arena;
    struct report *report;
};

const json_t *settings_json(struct value settings, struct arena *arena)
{
    return json_keep(arena, value_is_dict(settings) ? value_to_json(settings) : NULL);
}

const json_t *model_settings(const struct model *model, const char *path, struct arena *arena)
{
    const struct entry *entry = model_find(model->saved, path);
    return entry ? settings_json(entry->value, arena) : NULL;
}

static const char *key_of(struct pairing *pairing, const struct side *side, const char *name)
{
    name = text_after(name, side->prefix) ? text_after(name, side->prefix) : name;
    return pairing->has_adapter ? adapter_saved_name(pairing->arena, name, "default") : name;
}

/* The whole names with which every weight starts, such as "model." for a model that a LightningModule holds. */
static void common_prefixes(const struct model *model, struct arena *arena, strings *prefixes)
{
    const char *first = NULL;
    size_t length = SIZE_MAX;
    model_each_param (param, model) {
        first = first || !param->weight ? first : param->fqn;
        size_t same = 0;
        while (param->weight && same < length && first[same] && first[same] == param->fqn[same])
            same++;
        length = param->weight ? same : length;
    }
    vec_push(prefixes, "");
    for (size_t end = 0; first && end < length; end++)
        if (first[end] == '.')
            vec_push(prefixes, arena_strndup(arena, first, end + 1));
}

static size_t index_side(struct pairing *pairing, struct side *side, const struct side *other)
{
    size_t shared = 0;
    map_free(&side->params);
    model_each_param (param, side->model) {
        const char *key = key_of(pairing, side, param->fqn);
        map_put(&side->params, key, param);
        shared += other && param->weight && map_get(&other->params, key);
    }
    return shared;
}

/* A prefix is dropped only if no weight has the same name with it. */
static void choose_prefixes(struct pairing *pairing)
{
    enum { MOST_TRIED = 4 };
    strings ours = {0}, theirs = {0};
    size_t best = 0, chosen[2] = {0};
    common_prefixes(pairing->source.model, pairing->arena, &ours);
    common_prefixes(pairing->template.model, pairing->arena, &theirs);
    for (size_t i = 0; i < min_u64(ours.count, MOST_TRIED) && !(best && !chosen[0] && !chosen[1]); i++) {
        pairing->source.prefix = ours.at[i];
        index_side(pairing, &pairing->source, NULL);
        for (size_t k = 0; k < min_u64(theirs.count, MOST_TRIED) && !(best && !chosen[0] && !chosen[1]); k++) {
            pairing->template.prefix = theirs.at[k];
            size_t shared = index_side(pairing, &pairing->template, &pairing->source);
            if (shared > best)
                best = shared, chosen[0] = i, chosen[1] = k;
        }
    }
    pairing->source.prefix = ours.at[chosen[0]];
    pairing->template.prefix = theirs.at[chosen[1]];
    index_side(pairing, &pairing->source, NULL);
    index_side(pairing, &pairing->template, NULL);
    if (chosen[0] || chosen[1])
        report_note(pairing->report, "has the source's %sNAME as %sNAME", pairing->source.prefix,
                    pairing->template.prefix);
    vec_free(&ours);
    vec_free(&theirs);
}

static size_t count_unwanted(struct pairing *pairing, const named_tensors *weights)
{
    size_t count = 0;
    vec_each (weight, weights) {
        const struct param *wanted =
            map_get(&pairing->template.params, key_of(pairing, &pairing->source, weight->name));
        count += !wanted || !wanted->weight;
    }
    return count;
}

/* Gives the experts the form, fused or not, that the template has. The masters follow their weights. */
static void choose_form(struct pairing *pairing, named_tensors *weights, named_tensors *masters)
{
    static __typeof__(architecture_to_saved) *const forms[] = {architecture_to_trained, architecture_to_saved};
    const json_t *config = model_settings(pairing->source.model, "extra/config", pairing->arena);
    config = config ? config : model_settings(pairing->template.model, "extra/config", pairing->arena);
    for (size_t i = 0; config && i < COUNT_OF(forms) && count_unwanted(pairing, weights); i++) {
        named_tensors other_weights = {0}, other_masters = {0};
        struct error ignored;
        if (forms[i](config, weights, pairing->arena, &other_weights, &ignored) == 0 &&
            forms[i](config, masters, pairing->arena, &other_masters, &ignored) == 0 &&
            count_unwanted(pairing, &other_weights) < count_unwanted(pairing, weights)) {
            named_tensors spare[] = {*weights, *masters};
            *weights = other_weights, *masters = other_masters;
            other_weights = spare[0], other_masters = spare[1];
        }
        vec_free(&other_weights);
        vec_free(&other_masters);
    }
}

static void collect_offers(struct pairing *pairing)
{
    const struct model *source = pairing->source.model;
    named_tensors weights = {0}, masters = {0};
    model_each_param (param, source) {
        const struct entry *master = param_master(source, param);
        if (param->weight)
            vec_push(&weights, (struct named_tensor){.name = param->fqn, .tensor = param->weight->tensor});
        if (param->weight && master)
            vec_push(&masters, (struct named_tensor){.name = param->fqn, .tensor = master->tensor});
        report_taken(pairing->report, param->weight);
    }
    choose_form(pairing, &weights, &masters);
    vec_each (weight, &weights) {
        struct offer *offer = arena_new(pairing->arena, struct offer);
        *offer = (struct offer){.name = weight->name, .weight = weight->tensor};
        vec_push(&pairing->offers, offer);
        map_put(&pairing->offers_by_key, key_of(pairing, &pairing->source, weight->name), offer);
    }
    vec_each (master, &masters) {
        struct offer *offer = map_get(&pairing->offers_by_key, key_of(pairing, &pairing->source, master->name));
        if (offer)
            offer->master = master->tensor;
    }
    vec_free(&weights);
    vec_free(&masters);
}

static struct offer *offer_for(struct pairing *pairing, const struct side *side, const struct param *param)
{
    return param ? map_get(&pairing->offers_by_key, key_of(pairing, side, param->fqn)) : NULL;
}

/* The source's parameter that holds the states of this name: itself, or another name of its tie. */
static const struct param *owner_of(struct pairing *pairing, const char *key, bool is_trained)
{
    const struct model *source = pairing->source.model;
    const struct param *param = map_get(&pairing->source.params, key);
    /* Looking for a tie reads weights. A model has a few ties, and may have thousands of frozen parameters. */
    if (!param || !is_trained || param_is_optimized(param) || !source->groups.count ||
        (++pairing->ties_sought > MOST_TIES_SOUGHT && !is_usual_alias(param->fqn)))
        return param;
    const struct param *first = tie_owner(source, param);
    model_each_param (other, source)
        if (param_is_optimized(other) &&
            (other == first || (other->weight && other->weight->tied_to == (first ? first : param)->number)))
            return other;
    return param;
}

/* The offer for a name that the source lacks, under another name of the template's tie. Equal bytes prove little in a
 * template, where a frozen copy has not yet fallen behind, so the name must be a usual one too. */
static struct offer *offer_of_tie(struct pairing *pairing, const struct param *param)
{
    const struct model *template = pairing->template.model;
    bool may_be_tied = param->weight->tied_to != NONE || is_usual_alias(param->fqn);
    struct offer *offer = may_be_tied ? offer_for(pairing, &pairing->template, tie_owner(template, param)) : NULL;
    model_each_param (other, template)
        if (!offer && other->weight && other->weight->tied_to == param->number)
            offer = offer_for(pairing, &pairing->template, other);
    return offer;
}

static void pair_param(struct pairing *pairing, const struct param *param)
{
    const struct param *first = param->weight ? model_param_at(pairing->template.model, param->weight->tied_to) : NULL;
    struct offer *own = offer_for(pairing, &pairing->template, param),
                 *tied = offer_for(pairing, &pairing->template, first);
    struct offer *offer = own || !param->weight ? own : offer_of_tie(pairing, param);
    struct pair *pair = &pairing->pairs[param->number];
    const char *key =
        offer ? key_of(pairing, &pairing->source, offer->name) : key_of(pairing, &pairing->template, param->fqn);
    *pair = (struct pair){.owner = owner_of(pairing, key, param_is_optimized(param)), .named = param};
    if (own && tied && !tensors_agree(own->weight, tied->weight))
        report_difference(pairing->report, (struct difference){"tie", param->fqn, "a weight of its own", first->fqn});
    if (offer) {
        offer->is_used |= param->weight != NULL;
        pair->weight = offer->weight;
        pair->master = offer->master;
    } else if (param->weight && pairing->source.is_adapter && !param_is_optimized(param)) {
        pair->weight = param->weight->tensor;
        report_from_template(pairing->report, "the frozen weights of the adapter's base model");
    } else if (param->weight) {
        report_difference(pairing->report,
                          (struct difference){"name", param->fqn, "absent", shape_text(param->shape).text});
    }
}

/* A weight that the template lacks is no loss if it is a second name, or belongs to an adapter's frozen base. */
static void check_unused(struct pairing *pairing, const struct offer *offer)
{
    const struct model *source = pairing->source.model;
    const struct param *param = model_param(source, offer->name);
    if (pairing->template.is_adapter && param && !param_is_optimized(param))
        return;
    const struct param *first =
        param && pairing->report->differences.count < MOST_TIES_SOUGHT ? tie_owner(source, param) : NULL;
    const struct offer *tied = offer_for(pairing, &pairing->source, first);
    model_each_param (other, source)
        if (param && !tied && other->weight && other->weight->tied_to == param->number)
            tied = offer_for(pairing, &pairing->source, other);
    if (!(tied && tied->is_used))
        report_difference(pairing->report,
                          (struct difference){"name", offer->name, shape_text(&offer->weight->shape).text, "absent"});
}

/* Ids without names. The other side's groups say who the members are, and the model's order says which id each has. */

static bool has_only_ids(const struct members *members)
{
    vec_each (param, &members->all)
        if (!fqn_is_id((*param)->fqn))
            return false;
    return members->all.count > 0;
}

/* The one group of the named side with that many members; among several, the one with the same weight decay. */
static int64_t matching_group(const struct model *model, const struct members *members, size_t count,
                              struct value options)
{
    int64_t found[2] = {NONE, NONE};
    size_t candidates[2] = {0};
    for (size_t g = 0; g < model->groups.count; g++) {
        bool decays_alike =
            value_equal(value_get(options, "weight_decay"), value_get(model->groups.at[g].options, "weight_decay"));
        for (int strict = 0; members_count(members, g) == count && strict <= decays_alike; strict++)
            found[strict] = (int64_t)g, candidates[strict]++;
    }
    return candidates[0] == 1 ? found[0] : candidates[1] == 1 ? found[1] : NONE;
}

/* Gives the weight on the side of the ids that a named member stands for, if it comes after that of the id before. */
static const struct param *next_weight(struct pairing *pairing, const struct side *with_ids, const struct side *named,
                                       const struct param *member, const struct param *before)
{
    const struct param *weight = map_get(&with_ids->params, key_of(pairing, named, member->fqn));
    return weight && weight->weight && (!before || before->number < weight->number) ? weight : NULL;
}

/* The Trainer lists each group in the model's order, which a safetensors file does not keep. */
static bool has_trainer_order(const struct side *with_ids, const struct side *named)
{
    return model_find(with_ids->model->saved, "extra/trainer_state") &&
           model_find(named->model->saved, "extra/trainer_state") && named->model->from->traits.order_known;
}

static bool pair_ids(struct pairing *pairing, const struct side *with_ids, const struct members *ids,
                     const struct side *named, const struct members *members)
{
    bool shows_order = with_ids->model->from->traits.weights_in_order;
    if (!shows_order && !has_trainer_order(with_ids, named))
        return false;
    for (size_t g = 0; g < with_ids->model->groups.count; g++) {
        size_t count = members_count(ids, g);
        int64_t other = matching_group(named->model, members, count, with_ids->model->groups.at[g].options);
        const struct param *weight = NULL;
        for (size_t i = 0; i < count; i++) {
            const struct param *id = members_at(ids, g, i),
                               *member = other == NONE ? NULL : members_at(members, (size_t)other, i);
            weight = member ? next_weight(pairing, with_ids, named, member, shows_order ? weight : NULL) : NULL;
            if (!weight || (id->shape && !shape_equal(id->shape, weight->shape)))
                return false;
            if (with_ids == &pairing->source) {
                pairing->pairs[member->number].owner = id;
            } else {
                pairing->pairs[id->number] = pairing->pairs[weight->number];
                pairing->pairs[id->number].owner = member;
            }
        }
    }
    return true;
}

/* Ids are numbered through all the optimizers, in the order in which those were saved. */
static bool have_same_optimizers(const struct model *a, const struct model *b)
{
    bool same = a->from->optimizers.count == b->from->optimizers.count;
    for (size_t i = 0; same && a->from->optimizers.count > 1 && i < a->from->optimizers.count; i++)
        same = value_equal(a->from->optimizers.at[i].container.steps, b->from->optimizers.at[i].container.steps);
    return same;
}

static void name_ids(struct pairing *pairing)
{
    struct members ours, theirs;
    members_find(pairing->source.model, &ours);
    members_find(pairing->template.model, &theirs);
    bool in_source = has_only_ids(&ours), in_template = has_only_ids(&theirs);
    if (in_source && in_template && !have_same_optimizers(pairing->source.model, pairing->template.model)) {
        report_refusal(pairing->report,
                       "both have several optimizers with unnamed ids, under other keys or in another order; name the "
                       "source's with --names, and the template's in a file ckptfs.names beside it");
    } else if (in_source && in_template) {
        report_note(pairing->report, "pairs the optimizer's states by their ids, since neither checkpoint names them; "
                                     "that is right only if the new job trains the same parameters in the same order");
    } else if ((in_source && theirs.all.count) || (in_template && ours.all.count)) {
        const char *which = in_source ? "source" : "template";
        if (in_source ? pair_ids(pairing, &pairing->source, &ours, &pairing->template, &theirs)
                      : pair_ids(pairing, &pairing->template, &theirs, &pairing->source, &ours))
            report_note(pairing->report, "takes the %s's ids to be the other checkpoint's groups, in the model's order",
                        which);
        else
            report_refusal(pairing->report,
                           "the %s's optimizer has ids that no file names; list its parameters, one name a line in the "
                           "order of the ids, in %s",
                           which, in_source ? "a file for --names" : "a file ckptfs.names beside the template");
    }
    members_free(&ours);
    members_free(&theirs);
}

static struct side side_of(const struct model *model)
{
    return (struct side){.model = model, .is_adapter = model_find(model->saved, "extra/adapter_config") != NULL};
}

struct pair *pairs_find(const struct model *source, const struct model *template, struct arena *arena,
                        struct report *report)
{
    struct pairing pairing = {
        .source = side_of(source), .template = side_of(template), .arena = arena, .report = report};
    pairing.has_adapter = pairing.source.is_adapter || pairing.template.is_adapter;
    pairing.pairs = arena_alloc(arena, template->params.count, sizeof *pairing.pairs);
    choose_prefixes(&pairing);
    collect_offers(&pairing);
    model_each_param (param, template)
        pair_param(&pairing, param);
    vec_each (offer, &pairing.offers)
        if (!(*offer)->is_used)
            check_unused(&pairing, *offer);
    name_ids(&pairing);
    vec_free(&pairing.offers);
    map_free(&pairing.offers_by_key);
    map_free(&pairing.source.params);
    map_free(&pairing.template.params);
    return pairing.pairs;
}
