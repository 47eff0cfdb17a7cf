/* Folds a LoRA adapter into its base model, with the arithmetic of PEFT's merge_and_unload(). */
#include "base/checked.h"
#include "codec/pickle_build.h"
#include "convert/report.h"
#include "convert/ties.h"
#include "merge/adapter.h"
#include "model/groups.h"
#include "store/disk.h"

/* These families have transformers' Conv1D, whose weight is that of a Linear transposed, under these names. */
static const char *const CONV1D_FAMILIES[] = {"gpt2", "openai-gpt", "imagegpt", "decision_transformer", NULL};
static const char *const CONV1D_MODULES[] = {"c_attn", "q_attn", "c_proj", "c_fc", NULL};

/* transformers reads the second spelling as the first. */
static const char *const OLD_SPELLINGS[][2] = {{"LayerNorm.weight", "LayerNorm.gamma"},
                                               {"LayerNorm.bias", "LayerNorm.beta"}};

/* A weight of the base model, as it is changed. */
struct slot {
    const char *fqn;
    struct tensor *tensor; /* It means nothing while the slot has an owner. */
    struct slot *owner;    /* The first name of its tie, or NULL. */
    bool is_implied;       /* It is a second name that the base's files leave out. */
    bool is_shared;        /* It is, or was, some slot's owner. */
    bool has_delta;
};

struct folding {
    struct merging merging;
    struct ingredient base;
    struct adapter adapter;
    struct value config;
    VEC(struct slot *) slots;
    struct map by_name;
    const char *prefix; /* What the base's names have before the adapter's. */
    bool keeps_ties, unties;
    strings unmatched, added;
};

static struct slot *add_slot(struct folding *folding, const char *fqn, struct tensor *tensor)
{
    struct slot *slot = arena_new(folding->merging.arena, struct slot);
    *slot = (struct slot){.fqn = fqn, .tensor = tensor};
    map_put(&folding->by_name, fqn, slot);
    vec_push(&folding->slots, slot);
    return slot;
}

static struct slot *shared_slot(struct slot *slot)
{
    return slot->owner ? slot->owner : slot;
}

/* An owner has no owner itself, so the alias brings its own second names along. */
static void tie(struct folding *folding, struct slot *alias, struct slot *owner)
{
    if (!alias || !owner || shared_slot(owner) == alias)
        return;
    alias->owner = shared_slot(owner);
    alias->owner->is_shared = true;
    for (size_t i = 0; alias->is_shared && i < folding->slots.count; i++)
        if (folding->slots.at[i]->owner == alias)
            folding->slots.at[i]->owner = alias->owner;
}

static int add_base(struct folding *folding, struct error *err)
{
    const struct model *model = folding->base.model;
    struct value ties = value_get(folding->config, "tie_word_embeddings");
    bool may_tie = !value_is_set(ties) || value_is_true(ties);
    aliases implied = {0};
    vec_each (weight, &folding->base.weights) {
        if (is_lora_name(weight->name))
            return fail(err, EINVAL,
                        "%s: is itself an adapter, with %s; name the base model first, and then --lora ADAPTER",
                        folding->base.path, weight->name);
        add_slot(folding, weight->name, weight->tensor);
    }
    model_each_param (param, model) {
        bool may_be_alias =
            param->weight && (param->weight->tied_to != NONE || (may_tie && is_usual_alias(param->fqn)));
        const struct param *owner = may_be_alias ? tie_owner(model, param) : NULL;
        if (owner)
            tie(folding, map_get(&folding->by_name, param->fqn), map_get(&folding->by_name, owner->fqn));
    }
    implied_aliases(model, folding->merging.arena, &implied);
    vec_each (alias, &implied) {
        struct slot *slot = add_slot(folding, alias->fqn, NULL);
        slot->is_implied = true;
        tie(folding, slot, map_get(&folding->by_name, alias->owner->fqn));
    }
    vec_free(&implied);
    return 0;
}

/* Names. A model with a head has its body under a prefix, such as "transformer.". Either the base or the adapter may
 * have been saved from the body alone. */

static void put_base_under(struct folding *folding, const char *prefix)
{
    map_free(&folding->by_name);
    vec_each (slot, &folding->slots) {
        if (!(*slot)->is_implied)
            (*slot)->fqn = arena_format(folding->merging.arena, "%s%s", prefix, (*slot)->fqn);
        map_put(&folding->by_name, (*slot)->fqn, *slot);
    }
}

static const char *first_word(struct folding *folding, const char *name)
{
    return arena_strndup(folding->merging.arena, name, strcspn(name, ".") + 1);
}

static void align_prefixes(struct folding *folding)
{
    const char *name = NULL;
    for (size_t i = 0; i < folding->adapter.modules.count && (!name || map_get(&folding->by_name, name)); i++)
        name = arena_format(folding->merging.arena, "%s.weight", folding->adapter.modules.at[i]->name);
    if (!name || map_get(&folding->by_name, name))
        return;
    if (map_get(&folding->by_name, name + strcspn(name, ".") + 1)) {
        put_base_under(folding, first_word(folding, name));
        return;
    }
    const char *found = NULL;
    size_t count = 0;
    vec_each (slot, &folding->slots) {
        if (text_is(text_after(strchr((*slot)->fqn, '.'), "."), name)) {
            found = (*slot)->fqn;
            count++;
        }
    }
    folding->prefix = count == 1 ? first_word(folding, found) : "";
}

static struct slot *find_slot(struct folding *folding, const char *name, const char *suffix)
{
    struct arena *arena = folding->merging.arena;
    name = arena_format(arena, "%s%s%s", folding->prefix, name, suffix);
    struct slot *slot = map_get(&folding->by_name, name);
    for (size_t i = 0; !slot && i < COUNT_OF(OLD_SPELLINGS); i++) {
        int kept = (int)(strlen(name) - strlen(OLD_SPELLINGS[i][0]));
        if (text_has_suffix(name, OLD_SPELLINGS[i][0]))
            slot = map_get(&folding->by_name, arena_format(arena, "%.*s%s", kept, name, OLD_SPELLINGS[i][1]));
    }
    return slot;
}

/* Whole weights. */

/* Returns the dict with `vocab_size` changed wherever it was `before`, also in the configs of the model's parts. */
static struct value with_vocabulary(struct pickle *heap, struct value config, int64_t before, int64_t after, int depth)
{
    struct value text = value_get(config, "text_config");
    if (depth == 0 && value_is_dict(text))
        config = dict_with(heap, config, "text_config", with_vocabulary(heap, text, before, after, 1));
    if (value_int_or(value_get(config, "vocab_size"), -1) == before)
        config = dict_with(heap, config, "vocab_size", value_new_int(heap, after));
    return config;
}

static bool differ_only_in_rows(const struct shape *a, const struct shape *b)
{
    struct shape resized = *a;
    resized.dim[0] = b->dim[0];
    return a->ndim > 0 && !shape_equal(a, b) && shape_equal(&resized, b);
}

/* PEFT loads a weight into a module of the base's dtype. Each result is derived, and so never taken for a tensor of
 * the base's own files. */
static struct tensor *loaded_as(struct folding *folding, struct tensor *tensor, enum dtype dtype)
{
    struct sum_rule rule = {.weights = &(double){1}, .divisor = 1};
    if (is_summable(tensor) && DTYPES[tensor->dtype].class == DTYPES[dtype].class)
        return tensor_sum(folding->merging.arena, &tensor, 1, rule, dtype);
    return tensor_reshape(folding->merging.arena, tensor, &tensor->shape);
}

static void untie(struct folding *folding, struct slot *slot)
{
    folding->unties |= slot->owner || slot->is_shared;
    vec_each (other, &folding->slots) {
        if ((*other)->owner && (*other == slot || (*other)->owner == slot)) {
            (*other)->tensor = (*other)->owner->tensor;
            (*other)->owner = NULL;
        }
    }
}

/* ensure_weight_tying reaches a copy only if the user has listed one of these two modules. PEFT then saves the copy
 * under each of its names, and rewrites the list. */
static bool copy_stays_tied(struct folding *folding, const struct whole_weight *copy, struct slot *slot)
{
    static const char *const known[] = {"*embed_tokens.weight", "*lm_head.weight", NULL};
    bool is_reached = text_matches_any(copy->fqn, known);
    vec_each (other, &folding->adapter.wholes) {
        struct slot *named = other->kind == WHOLE_FROZEN ? NULL : find_slot(folding, other->fqn, "");
        is_reached |= named && named != slot && shared_slot(named) == shared_slot(slot);
    }
    return folding->keeps_ties && is_reached;
}

static enum dtype usual_dtype(const struct folding *folding)
{
    vec_each (weight, &folding->base.weights)
        if (is_summable(weight->tensor) && weight->tensor->shape.ndim == 2)
            return weight->tensor->dtype;
    return DT_FLOAT32;
}

static int load_whole(struct folding *folding, const struct whole_weight *whole, struct error *err)
{
    struct slot *slot = find_slot(folding, whole->fqn, "");
    if (!slot && whole->kind == WHOLE_COPY) {
        add_slot(folding, whole->fqn, loaded_as(folding, whole->tensor, usual_dtype(folding)));
        vec_push(&folding->added, whole->fqn);
    } else if (!slot && whole->kind == WHOLE_LOADED) {
        vec_push(&folding->unmatched, whole->fqn);
    }
    if (!slot)
        return 0;
    const struct tensor *before = shared_slot(slot)->tensor;
    const struct shape *shape = &whole->tensor->shape;
    bool is_resized = differ_only_in_rows(shape, &before->shape) && shape_count(shape);
    if (whole->kind == WHOLE_FROZEN && !(is_resized && is_summable(whole->tensor)))
        return 0;
    if (!is_resized && !shape_equal(shape, &before->shape))
        return fail(err, EINVAL, "%s has shape %s in %s and %s in %s, so the adapter is of another model", whole->fqn,
                    shape_text(shape).text, folding->adapter.path, shape_text(&before->shape).text, folding->base.path);
    struct value config = with_vocabulary(folding->merging.heap, folding->config, before->shape.dim[0],
                                          is_resized ? shape->dim[0] : before->shape.dim[0], 0);
    if (is_resized && !value_equal(config, folding->config))
        folding->merging.new_config = folding->config = config;
    if (is_resized)
        problems_add(folding->merging.problems, PROBLEM_NOTE, "%s has %lld rows in the adapter, and %lld in the base",
                     whole->fqn, (long long)shape->dim[0], (long long)before->shape.dim[0]);
    if (whole->kind == WHOLE_COPY && (slot->owner || slot->is_shared) && !copy_stays_tied(folding, whole, slot))
        untie(folding, slot);
    shared_slot(slot)->tensor = loaded_as(folding, whole->tensor, before->dtype);
    return 0;
}

/* Deltas. */

static bool is_matrix(const struct tensor *weight, int64_t rows, int64_t columns)
{
    return shape_equal(&weight->shape, &(struct shape){2, {rows, columns}});
}

/* PEFT goes by the class of each module, and `fan_in_fan_out` only records the last that it met. So where a square
 * weight leaves a doubt, the family and the other modules of the layers count for more than that key. */
static bool are_squares_transposed(struct folding *folding, const struct lora_module *square)
{
    const char *family = value_string(value_get(folding->config, "model_type"));
    if (family && text_matches_any(family, CONV1D_FAMILIES))
        return text_matches_any(text_last(square->name, '.'), CONV1D_MODULES);
    vec_each (each, &folding->adapter.modules) {
        const struct lora_module *other = *each;
        int64_t outputs = other->b->shape.dim[0], inputs = other->a->shape.dim[1];
        bool tells = outputs != inputs && !other->is_embedding && strpbrk(other->name, "0123456789");
        struct slot *slot = tells ? find_slot(folding, other->name, ".weight") : NULL;
        if (slot)
            return is_matrix(shared_slot(slot)->tensor, inputs, outputs);
    }
    return value_is_true(value_get(folding->adapter.config, "fan_in_fan_out"));
}

/* Returns NULL if B @ A does not fit the weight. A convolution's A has the axes of its kernel too. */
static struct tensor *delta_for(struct folding *folding, const struct lora_module *module, const struct tensor *weight)
{
    struct arena *arena = folding->merging.arena;
    struct shape shape = module->a->shape;
    int64_t rank = shape.dim[0], inputs = shape_count(&shape) / rank, outputs = module->b->shape.dim[0];
    struct tensor *a = tensor_reshape(arena, module->a, &(struct shape){2, {rank, inputs}});
    struct tensor *b = tensor_reshape(arena, module->b, &(struct shape){2, {outputs, rank}});
    shape.dim[0] = outputs;
    if (shape.ndim == 2 && is_matrix(weight, inputs, outputs) &&
        (module->is_embedding || inputs != outputs || are_squares_transposed(folding, module)))
        return tensor_product(arena, tensor_permute(arena, a, (int[]){1, 0}), tensor_permute(arena, b, (int[]){1, 0}),
                              module->scale);
    if (module->is_embedding || !shape_equal(&shape, &weight->shape))
        return NULL;
    struct tensor *product = tensor_product(arena, b, a, module->scale);
    return shape.ndim == 2 ? product : tensor_reshape(arena, product, &shape);
}

static void add_delta(struct folding *folding, struct slot *slot, struct tensor *delta)
{
    struct sum_rule rule = {.weights = (double[]){1, 1},
                            .divisor = 1,
                            .through_float32 = true,
                            .if_not_finite = folding->merging.options->if_not_finite};
    struct tensor *terms[] = {slot->tensor, delta};
    slot->tensor = tensor_sum(folding->merging.arena, terms, COUNT_OF(terms), rule, slot->tensor->dtype);
    slot->has_delta = true;
}

static bool takes_delta(const struct tensor *weight)
{
    return dtype_is_float(weight->dtype) && dtype_size(weight->dtype) > 1;
}

static int fold_bias(struct folding *folding, const struct lora_module *module, struct error *err)
{
    struct arena *arena = folding->merging.arena;
    struct slot *slot = find_slot(folding, module->name, ".bias");
    const struct tensor *bias = slot ? shared_slot(slot)->tensor : NULL;
    if (!bias || !takes_delta(bias) || !shape_equal(&bias->shape, &module->bias->shape))
        return fail(err, EINVAL, "%s: lora_B of %s has a bias (lora_bias), and the base has none to add it to",
                    folding->adapter.path, module->name);
    struct tensor *one = tensor_constant(arena, DT_FLOAT32, &(struct shape){2, {1, 1}}, &(float){1});
    struct tensor *row = tensor_reshape(arena, module->bias, &(struct shape){2, {1, shape_count(&bias->shape)}});
    add_delta(folding, shared_slot(slot),
              tensor_reshape(arena, tensor_product(arena, one, row, module->scale), &bias->shape));
    return 0;
}

static bool is_tied(const struct folding *folding, const struct slot *owner)
{
    for (size_t i = 0; owner->is_shared && i < folding->slots.count; i++)
        if (folding->slots.at[i]->owner == owner)
            return true;
    return false;
}

static int fold_module(struct folding *folding, const struct lora_module *module, struct error *err)
{
    struct slot *slot = find_slot(folding, module->name, ".weight");
    if (!slot) {
        vec_push(&folding->unmatched, arena_format(folding->merging.arena, "%s.weight", module->name));
        return 0;
    }
    /* With ensure_weight_tying, the head's factors are the embedding's, transposed: the two are one change. */
    if (folding->keeps_ties && slot->owner && slot->owner->has_delta && !module->is_embedding) {
        problems_add(folding->merging.problems, PROBLEM_NOTE,
                     "%s shares its adapter with %s, so that is added once, as in training; PEFT 0.22 adds it twice",
                     slot->fqn, slot->owner->fqn);
        return module->bias ? fold_bias(folding, module, err) : 0;
    }
    slot = shared_slot(slot);
    if (!takes_delta(slot->tensor))
        return fail(err, EINVAL, "%s: %s is %s, to which nothing can be added; merge into the unquantized model",
                    folding->base.path, slot->fqn, dtype_name(slot->tensor->dtype));
    struct tensor *delta = delta_for(folding, module, slot->tensor);
    if (!delta)
        return fail(err, EINVAL, "%s has shape %s in %s, which does not fit lora_B %s and lora_A %s of %s", slot->fqn,
                    shape_text(&slot->tensor->shape).text, folding->base.path, shape_text(&module->b->shape).text,
                    shape_text(&module->a->shape).text, folding->adapter.path);
    if (!folding->keeps_ties && is_tied(folding, slot))
        problems_add(folding->merging.problems, PROBLEM_NOTE,
                     "%s is tied, so as in PEFT the change to %s reaches its other names too, and the merged model "
                     "does not compute what the adapted one did",
                     slot->fqn, module->name);
    add_delta(folding, slot, delta);
    return module->bias ? fold_bias(folding, module, err) : 0;
}

static int refuse_unmatched(const struct folding *folding, struct error *err)
{
    struct buffer names = {0};
    list_some(&names, &folding->unmatched);
    error_set(err, EINVAL,
              "%s is not the base model of %s, or needs --as rename=FROM:TO. It lacks %zu of the adapter's weights: %s",
              folding->base.path, folding->adapter.path, folding->unmatched.count, buffer_text(&names));
    buffer_free(&names);
    return -1;
}

static int fold(struct folding *folding, struct error *err)
{
    struct adapter *adapter = &folding->adapter;
    folding->keeps_ties = value_is_true(value_get(adapter->config, "ensure_weight_tying"));
    align_prefixes(folding);
    for (int copies = 0; copies < 2; copies++)
        vec_each (whole, &adapter->wholes)
            if ((whole->kind == WHOLE_COPY) == copies && load_whole(folding, whole, err) < 0)
                return -1;
    /* A tie takes its changes in the order of the model, in which the embedding comes first. */
    for (int embeddings = 1; embeddings >= 0; embeddings--)
        vec_each (module, &adapter->modules)
            if ((*module)->is_embedding == embeddings && fold_module(folding, *module, err) < 0)
                return -1;
    return folding->unmatched.count ? refuse_unmatched(folding, err) : 0;
}

static void add_weights(struct folding *folding)
{
    struct merging *merging = &folding->merging;
    vec_each (each, &folding->slots) {
        struct slot *slot = *each;
        if (!slot->is_implied || folding->unties)
            vec_push(&merging->weights, (struct merged_weight){.fqn = slot->fqn,
                                                               .tensor = shared_slot(slot)->tensor,
                                                               .tied_to = slot->owner ? slot->owner->fqn : NULL});
    }
    if (folding->unties && value_is_dict(folding->config))
        merging->new_config =
            dict_with(merging->heap, folding->config, "tie_word_embeddings", value_new_bool(merging->heap, false));
    if (folding->unties)
        problems_add(merging->problems, PROBLEM_NOTE,
                     "the adapter has its own copy of a tied weight, so tie_word_embeddings is now false");
    struct buffer names = {0};
    list_some(&names, &folding->added);
    if (names.length)
        problems_add(merging->problems, PROBLEM_NOTE,
                     "the adapter adds %s, which config.json may not describe; give from_pretrained the class and "
                     "the num_labels that it was trained with",
                     buffer_text(&names));
    buffer_free(&names);
}

const struct model *merge_lora(const struct model *base, const struct model *adapter,
                               const struct merge_options *options, struct error *err)
{
    struct folding folding = {.prefix = ""};
    struct merging *merging = &folding.merging;
    struct ingredient input = {0};
    int rc = 0;
    merging_begin(merging, options);
    base = merging_map(merging, base, err);
    folding.config = base ? merging_config(merging, base) : (struct value){0};
    if (!base || merging_take(merging, base, true, &folding.base, err) < 0 || add_base(&folding, err) < 0 ||
        merging_take(merging, adapter, false, &input, err) < 0 ||
        adapter_read(merging, &input, &folding.adapter, err) < 0 || fold(&folding, err) < 0)
        rc = -1;
    else
        add_weights(&folding);
    const struct fileset *files = adapter->from->files;
    char *parent = path_parent(files->root);
    merging->adapter_folder = arena_strdup(merging->arena, files->includes_parent ? parent : files->root);
    const struct model *model = merging_end(merging, rc, &folding.base, "lora", err);
    free(parent);
    adapter_free(&folding.adapter);
    vec_free(&input.weights);
    vec_free(&folding.base.weights);
    vec_free(&folding.slots);
    vec_free(&folding.unmatched);
    vec_free(&folding.added);
    map_free(&folding.by_name);
    return model;
}
