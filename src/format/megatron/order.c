/* Lists the parameters of each rank of a torch_dist checkpoint in the order in which GPTModel registers them.
 *
 * The model is a row of blocks: the embedding, the layers, the final norm, the layers of multi-token prediction and the
 * output layer. The chunks of the pipeline take consecutive blocks, stage by stage and then round again. How many each
 * takes shows in the size of its buffers, so no argument about uneven stages is needed. */
#include <inttypes.h>

#include "base/checked.h"
#include "format/megatron/buffers.h"

enum { MOST_LAYERS = 1 << 10, MOST_LAYER_EXPERTS = 1 << 17 };

/* The orders that the names do not tell apart. A set of these flags is a variant. */
enum {
    SEPARATE_NORM = 1, /* The norm before attention is a module, and not part of Transformer Engine's linear_qkv. */
    SEQUENTIAL_EXPERTS = 2, /* Each expert is an MLP, where grouped experts have every fc1 before every fc2. */
    VARIANTS = 4,
};

/* The starts of the names in a layer. "weight" and "bias" follow each. */
static const struct module {
    const char *stem;
    unsigned only_with, only_without;
} LAYER[] = {
    {.stem = "input_layernorm."},
    {.stem = "self_attention.linear_qkv.layer_norm_", .only_with = SEPARATE_NORM},
    {.stem = "self_attention.core_attention.softmax_offset"},
    {.stem = "self_attention.linear_proj."},
    {.stem = "self_attention.linear_qkv.layer_norm_", .only_without = SEPARATE_NORM},
    {.stem = "self_attention.linear_qkv."},
    {.stem = "self_attention.linear_q_proj."},
    {.stem = "self_attention.linear_q_down_proj."},
    {.stem = "self_attention.linear_q_up_proj.layer_norm_"},
    {.stem = "self_attention.linear_q_up_proj."},
    {.stem = "self_attention.linear_kv_down_proj."},
    {.stem = "self_attention.linear_kv_up_proj.layer_norm_"},
    {.stem = "self_attention.linear_kv_up_proj."},
    {.stem = "self_attention.q_layernorm."},
    {.stem = "self_attention.k_layernorm."},
    {.stem = "self_attention.kv_layernorm."},
    {.stem = "pre_mlp_layernorm."},
    {.stem = "mlp.linear_fc1.layer_norm_"},
    {.stem = "mlp.linear_fc1."},
    {.stem = "mlp.linear_fc2."},
    {.stem = "mlp.router."},
    {.stem = "mlp.fc1_latent_proj."},
    {.stem = "mlp.fc2_latent_proj."},
    {.stem = "mlp.experts.experts.linear_fc1."},
    {.stem = "mlp.experts.experts.linear_fc2."},
    {.stem = "mlp.shared_experts.gate_"},
    {.stem = "mlp.shared_experts.linear_fc1."},
    {.stem = "mlp.shared_experts.linear_fc2."},
};

static const char *const BEFORE_MTP_LAYER[] = {"enorm.", "hnorm.", "eh_proj."};
static const char *const MTP_LAYER_NAMES[] = {"transformer_layer.", "mtp_model_layer."};

struct member {
    struct parameter *parameter;
    int64_t layer;
    size_t module; /* Its row of LAYER. */
};

enum block_kind { BLOCK_PLAIN, BLOCK_PREDICTION, BLOCK_TIED_OUTPUT };

struct block {
    enum block_kind kind;
    size_t first, end; /* among the members */
};

struct deriver {
    struct megatron *megatron;
    buffer_queues *dense, *experts;
    const char *prefix; /* What a wrapper has put before all names. */
    struct parameter *embedding;
    int64_t layers, expert_count;
    int64_t tensor_ranks, stages, expert_tensor_ranks, expert_ranks;
    bool shares_embedding; /* The embedding is on more than one stage. */
    bool has_fused_name;   /* Some norm has a name that leaves its place open. */

    unsigned variant;
    VEC(struct member) members;
    VEC(struct block) blocks;
    rank_shards shards;
};

static struct parameter *find(const struct deriver *deriver, const char *folder, const char *stem, const char *leaf)
{
    char *name = xformat("%s%s%s%s", deriver->prefix, folder, stem, leaf);
    struct parameter *parameter = map_get(&deriver->megatron->by_name, name);
    free(name);
    return parameter;
}

static void add_module(struct deriver *deriver, const char *folder, const char *stem, int64_t layer, size_t module)
{
    static const char *const leaves[] = {"", "weight", "bias"};
    for (size_t i = 0; i < COUNT_OF(leaves); i++) {
        struct parameter *parameter = find(deriver, folder, stem, leaves[i]);
        if (parameter)
            vec_push(&deriver->members, (struct member){.parameter = parameter, .layer = layer, .module = module});
    }
}

static void add_layer(struct deriver *deriver, const char *folder, int64_t layer)
{
    for (size_t i = 0; i < COUNT_OF(LAYER); i++) {
        size_t before = deriver->members.count;
        if ((deriver->variant & LAYER[i].only_with) == LAYER[i].only_with &&
            !(deriver->variant & LAYER[i].only_without))
            add_module(deriver, folder, LAYER[i].stem, layer, i);
        deriver->has_fused_name |= LAYER[i].only_without && deriver->members.count > before;
    }
}

/* Makes a block of the members that none has yet. Returns false if there are none. */
static bool end_block(struct deriver *deriver, enum block_kind kind)
{
    size_t first = deriver->blocks.count ? deriver->blocks.at[deriver->blocks.count - 1].end : 0;
    if (first < deriver->members.count)
        vec_push(&deriver->blocks, (struct block){.kind = kind, .first = first, .end = deriver->members.count});
    return first < deriver->members.count;
}

static void list_prediction_layers(struct deriver *deriver)
{
    struct arena *arena = &deriver->megatron->saved->arena;
    for (int64_t layer = 0; layer < MOST_LAYERS; layer++) {
        const char *folder = arena_format(arena, "mtp.layers.%" PRId64 ".", layer);
        for (size_t i = 0; i < COUNT_OF(BEFORE_MTP_LAYER); i++)
            add_module(deriver, folder, BEFORE_MTP_LAYER[i], 0, 0);
        for (size_t i = 0; i < COUNT_OF(MTP_LAYER_NAMES); i++)
            add_layer(deriver, arena_format(arena, "%s%s", folder, MTP_LAYER_NAMES[i]), 0);
        add_module(deriver, folder, "final_layernorm.", 0, 0);
        if (!end_block(deriver, BLOCK_PREDICTION))
            break;
        deriver->shares_embedding |= deriver->stages > 1;
    }
}

static void list_blocks(struct deriver *deriver)
{
    deriver->members.count = deriver->blocks.count = 0;
    add_module(deriver, "embedding.", "word_embeddings.", 0, 0);
    add_module(deriver, "embedding.", "position_embeddings.", 0, 0);
    end_block(deriver, BLOCK_PLAIN);
    for (int64_t layer = 0; layer < MOST_LAYERS; layer++) {
        if (layer < deriver->layers)
            add_layer(deriver, "decoder.layers.", layer);
        add_layer(deriver, arena_format(&deriver->megatron->saved->arena, "decoder.layers.%" PRId64 ".", layer), layer);
        if (!end_block(deriver, BLOCK_PLAIN))
            break;
    }
    add_module(deriver, "decoder.", "final_layernorm.", 0, 0);
    end_block(deriver, BLOCK_PLAIN);
    list_prediction_layers(deriver);
    add_module(deriver, "", "output_layer.", 0, 0);
    /* A stage that predicts has a copy of the embedding already. */
    if (!end_block(deriver, BLOCK_PLAIN) && deriver->stages > 1 &&
        deriver->blocks.at[deriver->blocks.count - 1].kind != BLOCK_PREDICTION) {
        vec_push(&deriver->members, (struct member){.parameter = deriver->embedding});
        end_block(deriver, BLOCK_TIED_OUTPUT);
        deriver->shares_embedding = true;
    }
}

/* Into how many chunks DCP has the weight cut along the axis of tensor parallelism. */
static int64_t stored_parts(const struct parameter *parameter)
{
    const struct tensor *tensor = parameter->tensor;
    int axis = parameter_cut_axis(parameter);
    int64_t size = tensor->pieces.count && axis < tensor->shape.ndim ? tensor->pieces.at[0].size[axis] : 0;
    return size ? min_i64(tensor->shape.dim[axis] / size, MAX_RANKS) : 1;
}

/* Which of a stage's ranks the shards are listed for. */
struct position {
    int64_t rank, ranks; /* in tensor parallelism */
    int64_t first_expert, expert_count;
    bool takes_dense, takes_experts;
};

/* `repeat` counts the earlier stages that have the same parameter. */
static void add_shard(struct deriver *deriver, const struct position *at, const struct member *member, int64_t expert,
                      uint32_t repeat)
{
    struct parameter *parameter = member->parameter;
    bool is_cut = parameter->cut == CUT_ROWS || parameter->cut == CUT_COLUMNS ||
                  (parameter->cut == CUT_ROWS_OR_NONE && stored_parts(parameter) > 1);
    int64_t parts = !is_cut ? 1 : parameter->is_expert ? deriver->expert_tensor_ranks : at->ranks;
    vec_push(&deriver->shards,
             (struct rank_shard){.parameter = parameter,
                                 .layer = member->layer,
                                 .expert = expert,
                                 .part = at->rank % parts,
                                 .parts = parts,
                                 .copy = (uint32_t)((at->rank + repeat * at->ranks) / parts),
                                 .is_shared_embedding = parameter == deriver->embedding && deriver->shares_embedding});
}

static void add_block(struct deriver *deriver, const struct position *at, const struct block *block, uint32_t repeat)
{
    const struct member *end = deriver->members.at + block->end;
    for (const struct member *member = deriver->members.at + block->first, *next; member < end; member = next) {
        next = member + 1;
        if (!member->parameter->is_expert) {
            if (at->takes_dense)
                add_shard(deriver, at, member, 0, repeat);
            continue;
        }
        while (next < end && next->parameter->is_expert &&
               (deriver->variant & SEQUENTIAL_EXPERTS || next->module == member->module))
            next++;
        for (int64_t expert = 0; at->takes_experts && expert < at->expert_count; expert++)
            for (const struct member *each = member; each < next; each++)
                add_shard(deriver, at, each, at->first_expert + expert, repeat);
    }
}

/* Lists in deriver->shards what a rank has of blocks [first, end). */
static void list_chunk(struct deriver *deriver, const struct position *at, size_t first, size_t end)
{
    const struct block *blocks = deriver->blocks.at;
    bool predicts = false;
    deriver->shards.count = 0;
    for (size_t i = first; i < end; i++)
        predicts |= blocks[i].kind == BLOCK_PREDICTION;
    if (predicts && first > 0)
        add_block(deriver, at, &blocks[0], 2);
    for (size_t i = first; i < end; i++)
        add_block(deriver, at, &blocks[i], blocks[i].kind == BLOCK_TIED_OUTPUT);
}

static bool plan_dense(struct deriver *deriver, struct buffer_plan *plan, int64_t stage, int64_t rank, size_t first,
                       size_t end)
{
    struct position at = {.rank = rank,
                          .ranks = deriver->tensor_ranks,
                          .expert_count = deriver->expert_count,
                          .takes_dense = true,
                          .takes_experts = deriver->experts->count == 0};
    list_chunk(deriver, &at, first, end);
    return plan_chunk(deriver->megatron, plan, &deriver->dense->at[rank + at.ranks * stage], &deriver->shards,
                      rank ? LIGHT_SAMPLES : CLOSE_SAMPLES);
}

static bool plan_experts(struct deriver *deriver, struct buffer_plan *plan, int64_t stage, size_t first, size_t end)
{
    int64_t ranks = deriver->experts->count ? deriver->expert_tensor_ranks * deriver->expert_ranks : 0;
    for (int64_t rank = 0; rank < ranks; rank++) {
        struct position at = {.rank = rank % deriver->expert_tensor_ranks,
                              .ranks = deriver->expert_tensor_ranks,
                              .expert_count = deriver->expert_count / deriver->expert_ranks,
                              .takes_experts = true};
        struct buffer_queue none = {0};
        size_t group = (size_t)(rank + ranks * stage);
        at.first_expert = rank / at.ranks * at.expert_count;
        list_chunk(deriver, &at, first, end);
        if (!deriver->shards.count)
            break;
        if (!plan_chunk(deriver->megatron, plan, group < deriver->experts->count ? &deriver->experts->at[group] : &none,
                        &deriver->shards, rank ? LIGHT_SAMPLES : CLOSE_SAMPLES))
            return false;
    }
    return true;
}

/* Returns the end of the blocks that the stage's next chunk has, or 0. */
static size_t find_chunk_end(struct deriver *deriver, struct buffer_plan *plan, int64_t stage, size_t first)
{
    const char *why = NULL;
    for (size_t end = first + 1; end <= deriver->blocks.count; end++) {
        if (plan_dense(deriver, plan, stage, 0, first, end))
            return end;
        if (plan->is_stale)
            return 0;
        why = why ? why : plan->why;
    }
    plan->why = why;
    return 0;
}

static bool all_are_taken(struct deriver *deriver, const buffer_queues *queues, struct buffer_plan *plan)
{
    vec_each (queue, queues) {
        if (queue->next < queue->buffers.count) {
            plan->why = arena_format(&deriver->megatron->saved->arena, "%s belongs to no parameter that ckptfs knows",
                                     queue->buffers.at[queue->next].name);
            return false;
        }
    }
    return true;
}

static bool plan_variant(struct deriver *deriver, struct buffer_plan *plan)
{
    vec_each (queue, deriver->dense)
        queue->next = 0;
    vec_each (queue, deriver->experts)
        queue->next = 0;
    list_blocks(deriver);
    int64_t stage = 0;
    for (size_t first = 0, end; first < deriver->blocks.count; first = end, stage = (stage + 1) % deriver->stages) {
        if (!(end = find_chunk_end(deriver, plan, stage, first)))
            return false;
        for (int64_t rank = 1; rank < deriver->tensor_ranks && plan->placements.count < MAX_ITEMS; rank++)
            if (!plan_dense(deriver, plan, stage, rank, first, end))
                return false;
        if (!plan_experts(deriver, plan, stage, first, end))
            return false;
    }
    return all_are_taken(deriver, deriver->dense, plan) && all_are_taken(deriver, deriver->experts, plan);
}

static void measure_weights(struct deriver *deriver)
{
    static const char EMBEDDING[] = "embedding.word_embeddings.weight";
    deriver->expert_tensor_ranks = 1;
    vec_each (each, &deriver->megatron->parameters) {
        struct parameter *parameter = *each;
        const struct shape *shape = &parameter->tensor->shape;
        if (text_is(strstr(parameter->name, EMBEDDING), EMBEDDING) && !deriver->embedding) {
            deriver->embedding = parameter;
            deriver->prefix = arena_strndup(&deriver->megatron->saved->arena, parameter->name,
                                            strlen(parameter->name) - strlen(EMBEDDING));
        }
        if (parameter->has_layer_axis && shape->ndim > 0)
            deriver->layers = max_i64(deriver->layers, shape->dim[0]);
        if (parameter->has_expert_axis && shape->ndim > parameter->has_layer_axis)
            deriver->expert_count = max_i64(deriver->expert_count, shape->dim[parameter->has_layer_axis]);
        if (parameter->is_expert && parameter->cut == CUT_COLUMNS)
            deriver->expert_tensor_ranks = stored_parts(parameter);
    }
}

/* The chunks of the weights show the parallel sizes where there are no arguments. Returns what is amiss, or NULL. */
static const char *find_sizes(struct deriver *deriver)
{
    struct value args = deriver->megatron->args;
    measure_weights(deriver);
    if (!deriver->embedding)
        return "the model is no GPTModel, so the order of its parameters is not known";
    deriver->tensor_ranks = megatron_size(args, "tensor_model_parallel_size", stored_parts(deriver->embedding));
    deriver->stages = (int64_t)deriver->dense->count / deriver->tensor_ranks;
    if (!deriver->stages || (int64_t)deriver->dense->count % deriver->tensor_ranks != 0)
        return "the buffers are not those of a whole number of pipeline stages";
    deriver->expert_tensor_ranks = megatron_size(args, "expert_tensor_parallel_size", deriver->expert_tensor_ranks);
    int64_t ranks = (int64_t)deriver->experts->count / deriver->stages / deriver->expert_tensor_ranks;
    deriver->expert_ranks = megatron_size(args, "expert_model_parallel_size", max_i64(ranks, 1));
    if (deriver->expert_count % deriver->expert_ranks != 0)
        return "the experts cannot be shared evenly among the ranks";
    list_blocks(deriver);
    if (deriver->expert_count > MOST_LAYER_EXPERTS / (int64_t)deriver->blocks.count)
        return "the model has too many experts";
    return NULL;
}

static bool is_distinct(const struct deriver *deriver, unsigned variant)
{
    int64_t local_experts = deriver->expert_count / (deriver->experts->count ? deriver->expert_ranks : 1);
    return (!(variant & SEPARATE_NORM) || deriver->has_fused_name) &&
           (!(variant & SEQUENTIAL_EXPERTS) || local_experts > 1);
}

/* A variant that all samples bear out is the right one. Where files are lost, it must be the only one left. */
static bool choose_variant(struct deriver *deriver, struct buffer_plan *best)
{
    size_t fitting = 0;
    for (unsigned variant = 0; variant < VARIANTS && !(fitting && !best->unreadable); variant++) {
        if (!is_distinct(deriver, variant))
            continue;
        struct buffer_plan plan = {0};
        deriver->variant = variant;
        bool fits = plan_variant(deriver, &plan);
        if (!fitting && (fits || !best->why || plan.verified > best->verified)) {
            vec_free(&best->placements);
            *best = plan;
        } else {
            vec_free(&plan.placements);
        }
        fitting += fits;
    }
    if (fitting > 1 || (fitting && !best->verified)) {
        best->why = "too much is lost to tell the order of the parameters from their masters";
        best->is_stale = false;
    }
    return fitting == 1 && best->verified;
}

bool plan_derive(struct megatron *megatron, buffer_queues *dense, buffer_queues *experts, struct buffer_plan *plan)
{
    struct deriver deriver = {.megatron = megatron, .dense = dense, .experts = experts};
    plan->why = find_sizes(&deriver);
    bool found = !plan->why && choose_variant(&deriver, plan);
    vec_free(&deriver.members);
    vec_free(&deriver.blocks);
    vec_free(&deriver.shards);
    return found;
}
