/* Sorts an adapter's weights by their names. PEFT saves "base_model.model.<module>.lora_A.weight". In training, and so
 * in a ZeRO or FSDP checkpoint, the adapter's name follows "lora_A", and the base model's weights are there too. */
#include "merge/adapter.h"

#include "base/checked.h"

static const char WRAPPER[] = "base_model.model.";

enum part { PART_NONE, PART_A, PART_B, PART_UNKNOWN };

static const struct {
    const char *word;
    enum part part;
    bool is_embedding;
} PARTS[] = {
    {"lora_A", PART_A},
    {"lora_B", PART_B},
    {"lora_embedding_A", PART_A, true},
    {"lora_embedding_B", PART_B, true},
};

struct parsed_name {
    const char *plain;   /* Without PEFT's words. For one of LoRA's own weights, it is the module's name. */
    const char *adapter; /* NULL in a saved name. */
    enum part part;
    bool is_embedding, is_bias, is_copy, is_original;
};

static bool is_leaf(const char *word)
{
    return text_is(word, "weight") || text_is(word, "bias");
}

static void parse_part(const char *word, char *rest, struct parsed_name *name)
{
    name->part = PART_UNKNOWN;
    for (size_t i = 0; i < COUNT_OF(PARTS); i++) {
        if (text_is(word, PARTS[i].word)) {
            name->part = PARTS[i].part;
            name->is_embedding = PARTS[i].is_embedding;
        }
    }
    if (rest && !is_leaf(rest))
        name->adapter = strsep(&rest, ".");
    name->is_bias = text_is(rest, "bias");
    if (name->is_embedding ? rest != NULL : !is_leaf(rest) || (name->is_bias && name->part == PART_A))
        name->part = PART_UNKNOWN;
}

static struct parsed_name parse_name(struct arena *arena, const char *fqn)
{
    struct parsed_name name = {0};
    struct buffer plain = {0};
    char *rest = arena_strdup(arena, text_after(fqn, WRAPPER) ? text_after(fqn, WRAPPER) : fqn);
    for (const char *word; !name.part && (word = strsep(&rest, "."));) {
        if (text_after(word, "lora_")) {
            parse_part(word, rest, &name);
        } else if (text_is(word, "modules_to_save")) {
            name.is_copy = true;
            name.adapter = rest && !is_leaf(rest) ? strsep(&rest, ".") : NULL;
        } else if (text_is(word, "original_module")) {
            name.is_original = true;
        } else if (!text_is(word, "base_layer")) {
            buffer_printf(&plain, "%s%s", plain.length ? "." : "", word);
        }
    }
    name.plain = arena_strdup(arena, buffer_text(&plain));
    buffer_free(&plain);
    return name;
}

bool is_lora_name(const char *fqn)
{
    return strstr(fqn, ".lora_A.") || strstr(fqn, ".lora_embedding_A");
}

static int add_part(struct merging *merging, struct adapter *adapter, struct map *modules,
                    const struct named_tensor *weight, const struct parsed_name *name, struct error *err)
{
    if (name->part == PART_UNKNOWN || !dtype_is_float(weight->tensor->dtype))
        return fail(err, EINVAL, "%s: %s is not a weight of plain LoRA, so the adapter cannot be merged", adapter->path,
                    weight->name);
    struct lora_module *module = map_get(modules, name->plain);
    if (!module) {
        module = arena_new(merging->arena, struct lora_module);
        *module = (struct lora_module){.name = name->plain, .is_embedding = name->is_embedding};
        map_put(modules, module->name, module);
        vec_push(&adapter->modules, module);
    }
    *(name->is_bias ? &module->bias : name->part == PART_A ? &module->a : &module->b) = weight->tensor;
    return 0;
}

static void add_whole(struct adapter *adapter, const struct ingredient *input, const struct named_tensor *weight,
                      const struct parsed_name *name, bool is_training)
{
    const char *biases = value_string(value_get(adapter->config, "bias"));
    bool is_trained = model_param(input->model, weight->name)->state_count ||
                      (biases && !text_is(biases, "none") && text_has_suffix(name->plain, ".bias"));
    struct whole_weight whole = {.fqn = name->plain, .tensor = weight->tensor, .kind = WHOLE_LOADED};
    if (name->is_copy || (!is_training && !name->is_original && adapter_saves_module(adapter, name->plain)))
        whole.kind = WHOLE_COPY;
    else if (name->is_original || (is_training && !is_trained))
        whole.kind = WHOLE_FROZEN;
    vec_push(&adapter->wholes, whole);
}

/* ZeRO-3 leaves empty tensors in a file that is saved without gathering them. */
static int check_module(const struct adapter *adapter, const struct lora_module *module, struct error *err)
{
    if (!module->a || !module->b)
        return fail(err, EINVAL, "%s: %s has no lora_%s", adapter->path, module->name, module->a ? "B" : "A");
    const struct shape *a = &module->a->shape, *b = &module->b->shape;
    if (a->ndim < 2 || b->ndim < 2 || !shape_count(a) || !shape_count(b) || a->dim[0] != b->dim[1] ||
        a->dim[0] > MAX_PRODUCT_RANK || shape_count(b) != b->dim[0] * b->dim[1])
        return fail(err, EINVAL, "%s: lora_B and lora_A of %s have shapes %s and %s, which cannot be multiplied%s",
                    adapter->path, module->name, shape_text(b).text, shape_text(a).text,
                    shape_count(a) ? "" : "; if it was saved under ZeRO-3, give the ZeRO checkpoint instead");
    return 0;
}

static int sort_weights(struct merging *merging, const struct ingredient *input, struct adapter *adapter,
                        struct error *err)
{
    struct parsed_name *names = arena_alloc(merging->arena, input->weights.count, sizeof *names);
    const char *own_name = NULL;
    for (size_t i = 0; i < input->weights.count; i++) {
        names[i] = parse_name(merging->arena, input->weights.at[i].name);
        const char *name = names[i].part == PART_A ? names[i].adapter : NULL;
        if (own_name && name && !text_is(own_name, name))
            return fail(err, EINVAL,
                        "%s: holds the adapters %s and %s, and only one can be merged; save that one alone",
                        adapter->path, own_name, name);
        own_name = name ? name : own_name;
    }
    struct map modules = {0};
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < input->weights.count; i++) {
        if (!names[i].part)
            add_whole(adapter, input, &input->weights.at[i], &names[i], own_name);
        else if (!names[i].is_original)
            rc = add_part(merging, adapter, &modules, &input->weights.at[i], &names[i], err);
    }
    map_free(&modules);
    return rc;
}

int adapter_read(struct merging *merging, const struct ingredient *input, struct adapter *adapter, struct error *err)
{
    *adapter = (struct adapter){.path = input->path};
    if (adapter_read_config(merging, input->model, adapter, err) < 0 || sort_weights(merging, input, adapter, err) < 0)
        return -1;
    if (!adapter->modules.count)
        return fail(err, EINVAL, "%s: has no weights called lora_A and lora_B", adapter->path);
    vec_each (module, &adapter->modules)
        if (check_module(adapter, *module, err) < 0)
            return -1;
    return adapter_find_scales(adapter, err);
}

void adapter_free(struct adapter *adapter)
{
    vec_free(&adapter->modules);
    vec_free(&adapter->wholes);
}
