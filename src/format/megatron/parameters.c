/* What the name of a parameter says of its axes, and which part of it each rank has. */
#include <ctype.h>

#include "base/checked.h"
#include "format/megatron/megatron.h"

static const struct {
    enum cut cut;
    const char *const *patterns;
} CUTS[] = {
    {CUT_ROWS,
     (const char *const[]){"*word_embeddings.weight", "*output_layer.weight", "*output_layer.bias",
                           "*.linear_qkv.weight", "*.linear_qkv.bias", "*.linear_fc1.weight", "*.linear_fc1.bias",
                           "*.linear_q_proj.weight", "*_up_proj.weight", "*.eh_proj.weight", "*.softmax_offset", NULL}},
    {CUT_COLUMNS, (const char *const[]){"*.linear_proj.weight", "*.linear_fc2.weight", NULL}},
    {CUT_ROWS_OR_NONE, (const char *const[]){"*_down_proj.weight", NULL}},
    {CUT_NONE, (const char *const[]){"*layernorm.*", "*.layer_norm_*", "*.[eh]norm.*", "*.linear_proj.bias",
                                     "*.linear_fc2.bias", "*.router.*", "*position_embeddings.weight",
                                     "*.shared_experts.gate_weight", "*_latent_proj.*", NULL}},
};

bool name_is_buffer(const char *name)
{
    static const char *const buffers[] = {"*_extra_state*", "*.expert_bias", "*tokens_per_expert", "*.inv_freq", NULL};
    return text_matches_any(name, buffers);
}

/* A module's copies are stacked unless a number follows its name. */
static bool is_stacked(const char *name, const char *module)
{
    const char *rest = text_after(strstr(name, module), module);
    return rest && !isdigit((unsigned char)*rest);
}

struct parameter *parameter_add(struct megatron *megatron, const char *name, int ndim)
{
    struct parameter *parameter = arena_new(&megatron->saved->arena, struct parameter);
    parameter->name = name;
    parameter->has_layer_axis = is_stacked(name, ".layers.");
    parameter->has_expert_axis = is_stacked(name, ".experts.experts.");
    parameter->is_expert = strstr(name, ".mlp.experts.");
    parameter->is_vector = ndim - parameter->has_layer_axis - parameter->has_expert_axis == 1;
    for (size_t i = 0; !parameter->cut && i < COUNT_OF(CUTS); i++)
        if (text_matches_any(name, CUTS[i].patterns))
            parameter->cut = CUTS[i].cut;
    vec_push(&megatron->parameters, parameter);
    map_put(&megatron->by_name, name, parameter);
    return parameter;
}

bool parameter_is_gated(const struct parameter *parameter, const struct shape *(*shape_of_weight)(void *, const char *),
                        void *context)
{
    const char *module = strstr(parameter->name, ".linear_fc1.");
    if (!module || parameter->cut != CUT_ROWS)
        return false;
    const struct shape *shapes[2];
    for (int i = 0; i < 2; i++) {
        char *name = xformat("%.*s.linear_fc%d.weight", (int)(module - parameter->name), parameter->name, i + 1);
        shapes[i] = shape_of_weight(context, name);
        free(name);
        if (!shapes[i] || shapes[i]->ndim < 2)
            return false;
    }
    return shapes[0]->dim[shapes[0]->ndim - 2] == 2 * shapes[1]->dim[shapes[1]->ndim - 1];
}

int parameter_cut_axis(const struct parameter *parameter)
{
    return parameter->has_layer_axis + parameter->has_expert_axis + (parameter->cut == CUT_COLUMNS);
}

static bool take_index(struct box *box, int axis, int64_t index)
{
    if (axis >= box->ndim || index >= box->size[axis])
        return false;
    box->start[axis] = index;
    box->size[axis] = 1;
    return true;
}

int shard_boxes(const struct rank_shard *shard, struct box held[2])
{
    const struct parameter *parameter = shard->parameter;
    if (!parameter->tensor)
        return 0;
    held[0] = box_whole(&parameter->tensor->shape);
    if ((parameter->has_layer_axis && !take_index(held, 0, shard->layer)) ||
        (parameter->has_expert_axis && !take_index(held, parameter->has_layer_axis, shard->expert)))
        return 0;
    if (shard->parts == 1)
        return 1;
    int axis = parameter_cut_axis(parameter), count = parameter->is_gated ? 2 : 1;
    if (axis >= held[0].ndim || held[0].size[axis] % (count * shard->parts) != 0)
        return 0;
    held[0].size[axis] /= count * shard->parts;
    held[0].start[axis] = shard->part * held[0].size[axis];
    held[1] = held[0];
    held[1].start[axis] += shard->parts * held[0].size[axis];
    return count;
}

int64_t shard_count(const struct rank_shard *shard)
{
    struct box held[2];
    if (shard->local)
        return shape_count(&shard->local->shape);
    int count = shard_boxes(shard, held);
    return count ? count * volume(held[0].size, held[0].ndim) : 0;
}

void shard_add_local(struct saved *saved, const struct rank_shard *shard, const struct tensor *local,
                     struct tensor *whole)
{
    struct box held[2];
    for (int i = 0, count = shard_boxes(shard, held); i < count && local->pieces.count == 1; i++) {
        struct source source = local->pieces.at[0].source;
        if (i > 0) {
            int64_t skipped = source.strides ? source.strides[0] * held[0].size[0] : volume(held[0].size, held[0].ndim);
            source.skip += (uint64_t)skipped * dtype_size(local->dtype);
        }
        tensor_add_piece(whole, &saved->arena, &held[i], source, local->pieces.at[0].rank);
        saved->piece_count++;
    }
}

struct tensor *parameter_state(struct megatron *megatron, struct parameter *parameter, const char *state,
                               enum dtype dtype, const struct shape *shape)
{
    struct saved *saved = megatron->saved;
    char *name = xformat("optimizer.state.%s.%s", state, parameter->name);
    struct item *item = saved_child(saved, megatron->root, name);
    free(name);
    if (!item->tensor)
        item->tensor = saved_new_tensor(saved, dtype, shape);
    parameter->has_states = true;
    return item->tensor->dtype == dtype && shape_equal(&item->tensor->shape, shape) ? item->tensor : NULL;
}
