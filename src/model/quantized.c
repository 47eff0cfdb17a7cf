#include "model/quantized.h"

#include "base/checked.h"

/* The names under which writers keep the scales of float8 codes. A weight is its code times its scale. */
static const struct {
    const char *leaf; /* the last name of the codes, which `scales` replaces; NULL where `scales` is appended to any */
    const char *scales;
    int64_t usual_block; /* the block that this writer uses, where nothing records one; or 0 */
} FLOAT8_SCALES[] = {
    {NULL, "_scale_inv", 128},     /* DeepSeek, Qwen and transformers' fine-grained float8 */
    {NULL, "_scale", 0},           /* compressed-tensors, FBGEMM and ModelOpt */
    {"weight", "scale", 128},      /* DeepSeek's inference code */
    {"weight", "scale_weight", 0}, /* ComfyUI */
};

/* Floats with such a last name describe the codes beside them. */
static const char *const DESCRIPTIONS[] = {"*scale*", "*absmax",     "qmap",   "*quant_map",
                                           "SCB",     "*zero_point", "*zeros", NULL};

static bool is_float8(const struct tensor *tensor)
{
    return dtype_is_float(tensor->dtype) && dtype_size(tensor->dtype) == 1;
}

/* Buffers of indices are int64, and masks are bool. */
static bool is_codes(const struct tensor *tensor)
{
    enum dtype_class class = DTYPES[tensor->dtype].class;
    bool is_narrow_integer = (class == CLASS_SIGNED || class == CLASS_UNSIGNED) && dtype_size(tensor->dtype) <= 4;
    return tensor->shape.ndim > 0 && (is_float8(tensor) || is_narrow_integer || class == CLASS_PACKED);
}

static void add_rule(struct quantization *quantization, const struct entry *entry, struct quantized rule)
{
    map_put(&quantization->rules, entry->root_path, arena_copy(&quantization->arena, &rule, sizeof rule));
    if (rule.action == QUANTIZED_KEEP && quantization->kept_count++ == 0)
        quantization->first_kept = entry->path;
    quantization->scaled_count += rule.action == QUANTIZED_SCALE;
}

/* The path up to its last dot, which codes and their descriptions share. */
static const char *stem_of(struct arena *arena, const char *path)
{
    const char *dot = strrchr(text_last(path, '/'), '.');
    return dot ? arena_strndup(arena, path, (size_t)(dot - path)) : NULL;
}

/* Returns the block on one axis, or 0 if the sizes leave a doubt. `recorded` and `usual` may be 0. */
static int64_t find_block(int64_t codes, int64_t scales, int64_t recorded, int64_t usual)
{
    if (scales == 1 || scales == codes)
        return scales == 1 ? max_i64(codes, 1) : 1;
    int64_t known = recorded > 0 ? recorded : usual, even = scales > 0 && codes % scales == 0 ? codes / scales : 0;
    if (known > 0 && divide_up(codes, known) == scales)
        return known;
    return recorded <= 0 && even > 0 && (even & (even - 1)) == 0 ? even : 0;
}

static bool find_blocks(const struct model *model, const struct tensor *codes, int64_t usual, struct quantized *rule)
{
    const struct entry *config = model_find(model->saved, "extra/config");
    struct value recorded =
        config ? value_get(value_get(config->value, "quantization_config"), "weight_block_size") : (struct value){0};
    const struct shape *own = &rule->scales->shape;
    int ndim = codes->shape.ndim;
    bool is_single = shape_count(own) == 1;
    /* A vector beside a matrix has a scale for each row, and one beside a stack of matrices has one for each matrix. */
    if (!is_single && own->ndim != ndim && !(own->ndim == 1 && own->dim[0] == codes->shape.dim[0]))
        return false;
    rule->scales_shape.ndim = ndim;
    for (int axis = 0; axis < ndim; axis++) {
        int from_end = ndim - axis, listed = (int)min_u64(value_length(recorded), MAX_AXES);
        int64_t given = from_end <= listed ? value_int_or(value_at(recorded, (size_t)(listed - from_end)), 0) : 0;
        rule->scales_shape.dim[axis] = !is_single && axis < own->ndim ? own->dim[axis] : 1;
        rule->block[axis] = find_block(codes->shape.dim[axis], rule->scales_shape.dim[axis], given, usual);
        if (!rule->block[axis])
            return false;
    }
    return shape_count(&codes->shape) > 0;
}

static void add_float8_rules(struct quantization *quantization, const struct model *model, const struct entry *codes)
{
    struct arena *arena = &quantization->arena;
    const char *leaf = text_last(codes->fqn, '.');
    for (size_t i = 0; i < COUNT_OF(FLOAT8_SCALES); i++) {
        if (FLOAT8_SCALES[i].leaf && !text_is(leaf, FLOAT8_SCALES[i].leaf))
            continue;
        int kept = (int)(FLOAT8_SCALES[i].leaf ? (size_t)(leaf - codes->fqn) : strlen(codes->fqn));
        const struct param *param =
            model_param(model, arena_format(arena, "%.*s%s", kept, codes->fqn, FLOAT8_SCALES[i].scales));
        struct quantized rule = {.action = QUANTIZED_SCALE,
                                 .scales = param && param->weight ? param->weight->tensor : NULL};
        if (!rule.scales)
            continue;
        bool is_known = dtype_is_float(rule.scales->dtype) &&
                        find_blocks(model, codes->tensor, FLOAT8_SCALES[i].usual_block, &rule);
        add_rule(quantization, codes, is_known ? rule : (struct quantized){.action = QUANTIZED_KEEP});
        add_rule(quantization, param->weight, (struct quantized){.action = is_known ? QUANTIZED_DROP : QUANTIZED_KEEP});
        return;
    }
}

static bool is_description(const struct entry *entry)
{
    return dtype_is_float(entry->tensor->dtype) &&
           text_matches_any(text_last(text_last(entry->path, '/'), '.'), DESCRIPTIONS);
}

/* Codes whose scales are not applied stay as stored, and so does all that describes them. */
static void keep_the_rest(struct quantization *quantization, const entry_list *codes, const entry_list *entries)
{
    struct arena *arena = &quantization->arena;
    struct map with_codes = {0}, described = {0};
    vec_each (entry, codes) {
        const struct quantized *rule = quantization_of(quantization, *entry);
        if (stem_of(arena, (*entry)->path) && (!rule || rule->action == QUANTIZED_KEEP))
            map_put(&with_codes, stem_of(arena, (*entry)->path), *entry);
    }
    for (size_t i = 0; with_codes.count && i < entries->count; i++) {
        const struct entry *entry = entries->at[i];
        const char *stem = entry->role != ROLE_EXTRA && is_description(entry) ? stem_of(arena, entry->path) : NULL;
        /* bitsandbytes names them after the codes themselves, as in weight.absmax. */
        const struct entry *owner = stem ? map_get(&with_codes, stem) : NULL;
        const char *outer = stem && !owner ? stem_of(arena, stem) : NULL;
        owner = outer ? map_get(&with_codes, outer) : owner;
        if (!owner || (outer && !text_is(owner->path, stem)))
            continue;
        map_put(&described, outer ? outer : stem, entry);
        if (!quantization_of(quantization, entry))
            add_rule(quantization, entry, (struct quantized){.action = QUANTIZED_KEEP});
    }
    vec_each (entry, codes) {
        const char *stem = stem_of(arena, (*entry)->path);
        if (stem && map_get(&described, stem) && !quantization_of(quantization, *entry))
            add_rule(quantization, *entry, (struct quantized){.action = QUANTIZED_KEEP});
    }
    map_free(&with_codes);
    map_free(&described);
}

void quantization_find(struct quantization *quantization, const struct model *model, enum dtype to)
{
    entry_list entries = {0}, codes = {0};
    *quantization = (struct quantization){0};
    model_entries(model, &entries);
    vec_each (entry, &entries)
        if ((*entry)->role != ROLE_EXTRA && is_codes((*entry)->tensor))
            vec_push(&codes, *entry);
    vec_each (entry, &codes)
        if ((*entry)->role == ROLE_MODEL && is_float8((*entry)->tensor) && dtype_size(to) > 1)
            add_float8_rules(quantization, model, *entry);
    keep_the_rest(quantization, &codes, &entries);
    vec_free(&entries);
    vec_free(&codes);
}

const struct quantized *quantization_of(const struct quantization *quantization, const struct entry *entry)
{
    return map_get(&quantization->rules, entry->root_path);
}

void quantization_free(struct quantization *quantization)
{
    map_free(&quantization->rules);
    arena_free(&quantization->arena);
}
