/* Names ids from the order in which the weights were saved. */
#include "naming/namer.h"

static bool holds_rival(const struct namer *namer, const struct item *item, const struct map *shapes)
{
    if (item == namer->model || item == namer->twin || map_get_in(&namer->optimizers_by_item, item, "") ||
        is_copy_of_model(item))
        return false;
    item_each (child, item)
        if (holds_rival(namer, child, shapes))
            return true;
    return item->tensor && dtype_is_float(dtype_part(item->tensor->dtype)) &&
           map_get(shapes, shape_text(&item->tensor->shape).text);
}

bool has_rival(struct namer *namer)
{
    static const char *const same_model[] = {"model", "pytorch_model", "pytorch_model_fsdp", NULL};
    struct map shapes = {0};
    bool found = false;
    each_unnamed (optimizer, namer) {
        vec_each (owner, &optimizer->owners) {
            const struct weight *weight = map_get(&namer->weights_by_fqn, (*owner)->fqn);
            map_put(&shapes, arena_strdup(&namer->saved->arena, shape_text(&weight->item->tensor->shape).text), weight);
        }
    }
    vec_each (each, &namer->saved->parts) {
        const struct part *part = *each;
        if (part == namer->model_part || (part->role == PART_MAIN && !text_matches_any(part->label, same_model)))
            found = found || holds_rival(namer, part->root, &shapes);
    }
    map_free(&shapes);
    return found;
}

/* Whether the deal has given out a weight that an optimizer with names of its own has too. */
static bool takes_named_weight(const struct namer *namer)
{
    struct map dealt = {0};
    bool found = false;
    each_unnamed (optimizer, namer)
        vec_each (owner, &optimizer->owners)
            map_put(&dealt, (*owner)->fqn, *owner);
    vec_each (optimizer, &namer->optimizers)
        for (size_t i = 0; optimizer->named_by != NAMED_NONE && i < optimizer->owners.count; i++)
            found |= map_get(&dealt, optimizer->owners.at[i]->fqn) != NULL;
    map_free(&dealt);
    return found;
}

bool name_from_order(struct namer *namer)
{
    if (!namer->model_part->ordered)
        return false;
    candidate_weights weights = {0};
    vec_each (weight, &namer->weights)
        if (could_be_trained(weight))
            vec_push(&weights, (struct candidate_weight){.weight = weight, .group = NONE});
    bool named = deal_weights(namer, &weights) == DEAL_ONE && !has_rival(namer) && !takes_named_weight(namer);
    vec_free(&weights);
    return named;
}
