/* Turns the weights that transformers saves into those that it trains, and back. */
#include <inttypes.h>

#include "base/checked.h"
#include "base/map.h"
#include "model/architecture.h"
#include "model/families.h"
#include "tensor/derive.h"

static const char EXPERTS[] = ".experts.", TRAINED_BLOCK[] = ".mlp.";
static const char GATE_UP[] = "gate_up_proj", DOWN[] = "down_proj";

/* The most experts in a layer. A larger count in a file would only fill the memory with names. */
enum { MOST_EXPERTS = 1 << 16 };

/* transformers reads the first spelling of each as the second, and may write it back. */
static const struct name_pair OLD_SPELLINGS[] = {
    {"LayerNorm.gamma", "LayerNorm.weight"},
    {"LayerNorm.beta", "LayerNorm.bias"},
};

struct fusion {
    const struct expert_matrices *matrices;
    int64_t experts; /* In each layer, by the config. It is 0 if the config does not say. */
    struct arena *arena;
    struct map by_name, layers;
    size_t unused; /* The matrices of experts that no fused tensor holds yet. */
    named_tensors *out;
};

static const char *replaced(struct arena *arena, const char *name, const char *from, const char *to)
{
    const char *at = strstr(name, from);
    return at ? arena_format(arena, "%.*s%s%s", (int)(at - name), name, to, at + strlen(from)) : name;
}

/* The name up to the number, if it is that of one expert's tensor; otherwise NULL. */
static const char *layer_of_expert(struct arena *arena, const char *name)
{
    const char *rest = text_after(strstr(name, EXPERTS), EXPERTS);
    return rest && *rest >= '0' && *rest <= '9' ? arena_strndup(arena, name, (size_t)(rest - name)) : NULL;
}

static const char *matrix_name(struct arena *arena, const char *layer, int64_t expert, const char *matrix)
{
    return arena_format(arena, "%s%" PRId64 ".%s.weight", layer, expert, matrix);
}

static int64_t count_experts(const struct fusion *fusion, const char *layer)
{
    int64_t count = 1;
    while (map_get(&fusion->by_name, matrix_name(fusion->arena, layer, count, fusion->matrices->gate)))
        count++;
    return max_i64(count, fusion->experts);
}

/* The matrices of one expert follow each other, and so do the experts, so one concatenation of rows holds them all. */
static int fuse(struct fusion *fusion, const char *layer, const char *const *matrices, size_t each, const char *fused,
                struct error *err)
{
    int64_t experts = count_experts(fusion, layer);
    size_t count = (size_t)experts * each;
    struct tensor **parts = arena_alloc(fusion->arena, count, sizeof *parts);
    for (size_t i = 0; i < count; i++) {
        const char *name = matrix_name(fusion->arena, layer, (int64_t)(i / each), matrices[i % each]);
        parts[i] = map_get(&fusion->by_name, name);
        if (!parts[i])
            return fail(err, EINVAL, "%s is absent, so the experts of its layer cannot be joined", name);
        if (parts[i]->shape.ndim != 2 || parts[i]->dtype != parts[0]->dtype ||
            !shape_equal(&parts[i]->shape, &parts[0]->shape))
            return fail(err, EINVAL, "%s is not a matrix of the shape and dtype that the other experts have", name);
    }
    struct shape shape = {3, {experts, (int64_t)each * parts[0]->shape.dim[0], parts[0]->shape.dim[1]}};
    if (!shape_is_sane(&shape))
        return fail(err, EINVAL, "%s%s would be too large a tensor", layer, fused);
    const char *trained_layer = replaced(fusion->arena, layer, fusion->matrices->saved_block, TRAINED_BLOCK);
    vec_push(fusion->out, (struct named_tensor){
                              arena_format(fusion->arena, "%s%s", trained_layer, fused),
                              tensor_reshape(fusion->arena, tensor_concat(fusion->arena, parts, count, 0), &shape)});
    fusion->unused -= count;
    return 0;
}

static int add_trained(struct fusion *fusion, struct named_tensor weight, struct error *err)
{
    const struct expert_matrices *matrices = fusion->matrices;
    const char *layer = matrices ? layer_of_expert(fusion->arena, weight.name) : NULL;
    if (!layer) {
        if (matrices)
            weight.name = replaced(fusion->arena, weight.name, matrices->saved_block, TRAINED_BLOCK);
        for (size_t i = 0; i < COUNT_OF(OLD_SPELLINGS); i++)
            weight.name = replaced(fusion->arena, weight.name, OLD_SPELLINGS[i].from, OLD_SPELLINGS[i].to);
        vec_push(fusion->out, weight);
        return 0;
    }
    fusion->unused++;
    if (map_get(&fusion->layers, layer))
        return 0;
    map_put(&fusion->layers, layer, layer);
    return fuse(fusion, layer, (const char *const[]){matrices->gate, matrices->up}, 2, GATE_UP, err) < 0
               ? -1
               : fuse(fusion, layer, &matrices->down, 1, DOWN, err);
}

static int64_t experts_in(const json_t *config)
{
    int64_t count = max_i64(json_integer_value(json_object_get(config, "num_local_experts")),
                            json_integer_value(json_object_get(config, "num_experts")));
    return min_i64(count, MOST_EXPERTS);
}

int architecture_to_trained(const json_t *config, const named_tensors *saved, struct arena *arena, named_tensors *out,
                            struct error *err)
{
    const struct family *family = family_of(config);
    struct fusion fusion = {
        .matrices = family ? family->experts : NULL, .experts = experts_in(config), .arena = arena, .out = out};
    int rc = 0;
    vec_each (weight, saved)
        map_put(&fusion.by_name, weight->name, weight->tensor);
    for (size_t i = 0; rc == 0 && i < saved->count; i++) {
        if (family)
            rc = add_trained(&fusion, saved->at[i], err);
        else
            vec_push(out, saved->at[i]);
    }
    if (rc == 0 && fusion.unused)
        rc = fail(err, EINVAL, "the experts have %zu tensors besides their three matrices, so they cannot be joined",
                  fusion.unused);
    map_free(&fusion.by_name);
    map_free(&fusion.layers);
    return rc;
}

static int split(struct arena *arena, struct named_tensor fused, const char *const *matrices, int64_t each,
                 named_tensors *out, struct error *err)
{
    const struct shape *shape = &fused.tensor->shape;
    if (shape->ndim != 3 || shape->dim[0] > MOST_EXPERTS || shape->dim[1] % each || !shape_count(shape))
        return fail(err, EINVAL, "%s has shape %s, which is not that of a layer's experts", fused.name,
                    shape_text(shape).text);
    const char *layer = arena_strndup(arena, fused.name, (size_t)(text_last(fused.name, '.') - fused.name));
    struct shape matrix = {2, {shape->dim[1] / each, shape->dim[2]}};
    for (int64_t i = 0; i < shape->dim[0] * each; i++) {
        struct tensor *expert = tensor_slice(arena, fused.tensor, 0, i / each, 1, 1);
        struct tensor *rows = tensor_slice(arena, expert, 1, i % each * matrix.dim[0], matrix.dim[0], 1);
        vec_push(out, (struct named_tensor){matrix_name(arena, layer, i / each, matrices[i % each]),
                                            tensor_reshape(arena, rows, &matrix)});
    }
    return 0;
}

static int add_saved(const struct expert_matrices *matrices, struct named_tensor weight, struct arena *arena,
                     named_tensors *out, struct error *err)
{
    weight.name = matrices ? replaced(arena, weight.name, TRAINED_BLOCK, matrices->saved_block) : weight.name;
    const char *fused = matrices ? text_after(strstr(weight.name, EXPERTS), EXPERTS) : NULL;
    if (fused && text_is(fused, GATE_UP))
        return split(arena, weight, (const char *const[]){matrices->gate, matrices->up}, 2, out, err);
    if (fused && text_is(fused, DOWN))
        return split(arena, weight, &matrices->down, 1, out, err);
    vec_push(out, weight);
    return 0;
}

int architecture_to_saved(const json_t *config, const named_tensors *trained, struct arena *arena, named_tensors *out,
                          struct error *err)
{
    const struct family *family = family_of(config);
    vec_each (weight, trained)
        if (add_saved(family ? family->experts : NULL, *weight, arena, out, err) < 0)
            return -1;
    return 0;
}
