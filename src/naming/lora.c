/* Names the ids of a LoRA adapter whose base model is not known. The layers follow their numbers, and each module has
 * its A and then its B. That leaves only the order of the modules in a layer, which their shapes may show. */
#include "naming/namer.h"

enum { MOST_MODULES = 64 }; /* Those of one layer, which are all compared with each other. */

static const char A[] = ".lora_A.weight", B[] = ".lora_B.weight";

struct lora_pair {
    const struct weight *a, *b;
    size_t stack, layer; /* The lengths of its name up to the layer's number, and up to the end of that. */
    bool is_taken;
};

typedef VEC(struct lora_pair) lora_pairs;

static bool find_layer(struct lora_pair *pair)
{
    const char *name = pair->a->fqn;
    for (const char *dot = name; (dot = strchr(dot + 1, '.'));) {
        size_t digits = strspn(dot + 1, "0123456789");
        pair->stack = (size_t)(dot + 1 - name);
        pair->layer = pair->stack + digits;
        if (digits && name[pair->layer] == '.')
            return true;
    }
    return false;
}

static int compare_pairs(const void *x, const void *y)
{
    return text_compare_natural(((const struct lora_pair *)x)->a->fqn, ((const struct lora_pair *)y)->a->fqn);
}

/* Returns false unless every weight is in a pair, and all pairs are in one stack of layers. */
static bool find_pairs(struct namer *namer, lora_pairs *pairs)
{
    vec_each (weight, &namer->weights) {
        if (!text_has_suffix(weight->fqn, A))
            continue;
        int stem = (int)(strlen(weight->fqn) - strlen(A));
        const char *b = arena_format(&namer->saved->arena, "%.*s%s", stem, weight->fqn, B);
        struct lora_pair pair = {.a = weight, .b = map_get(&namer->weights_by_fqn, b)};
        if (!pair.b || !find_layer(&pair) ||
            (pairs->count &&
             (pair.stack != pairs->at[0].stack || strncmp(weight->fqn, pairs->at[0].a->fqn, pair.stack) != 0)))
            return false;
        vec_push(pairs, pair);
    }
    vec_sort(pairs, compare_pairs);
    return 2 * pairs->count == namer->weights.count;
}

static bool name_layer(struct owner **owners, struct lora_pair *pairs, size_t count)
{
    for (struct owner **ids = owners; ids < owners + 2 * count; ids += 2) {
        struct lora_pair *match = NULL;
        for (struct lora_pair *pair = pairs; pair < pairs + count; pair++) {
            if (misfit(ids[0], pair->a) || misfit(ids[1], pair->b))
                continue;
            if (match || pair->is_taken)
                return false;
            match = pair;
        }
        if (!match)
            return false;
        match->is_taken = true;
        ids[0]->fqn = match->a->fqn;
        ids[1]->fqn = match->b->fqn;
    }
    return true;
}

bool name_lora_pairs(struct namer *namer)
{
    const struct optimizer *optimizer = namer->optimizers.at;
    lora_pairs pairs = {0};
    bool named = find_pairs(namer, &pairs) && optimizer->owners.count == namer->weights.count;
    vec_each (owner, &optimizer->owners)
        named &= (*owner)->group == 0;
    for (size_t first = 0, end = 0; named && first < pairs.count; first = end) {
        while (end < pairs.count &&
               strncmp(pairs.at[end].a->fqn, pairs.at[first].a->fqn, pairs.at[first].layer + 1) == 0)
            end++;
        named =
            end - first <= MOST_MODULES && name_layer(optimizer->owners.at + 2 * first, pairs.at + first, end - first);
    }
    vec_free(&pairs);
    return named;
}
