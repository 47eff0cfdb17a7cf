/* Shared by the files that read Megatron's checkpoints.
 *
 * Whatever the layout, the result is one flat dict of items, as Megatron's own fully reshardable layout has it: each
 * weight under its name, and beside it "optimizer.state.<state>.<name>" in the weight's shape. */
#pragma once

#include "format/unit.h"

#define LEGACY_MODEL_FILE "model_optim_rng.pt"

enum { MOST_GROUPS = 256 };

/* How tensor parallelism cuts a parameter. */
enum cut {
    CUT_UNKNOWN,
    CUT_NONE,
    CUT_ROWS,
    CUT_COLUMNS,
    CUT_ROWS_OR_NONE, /* It depends on the kind of layers that ran. */
};

struct parameter {
    const char *name;
    struct tensor *tensor; /* The whole weight, or NULL if it cannot be put together. */
    /* A stacked weight has these two axes, in this order, before those that it has in the live model. */
    bool has_layer_axis, has_expert_axis;
    bool is_expert;
    bool is_vector; /* It has one axis in the live model. */
    bool is_gated;  /* Its rows are those of a gate, and then those of an up projection. Each half is cut by itself. */
    enum cut cut;
    bool has_states;
};

/* What one rank has of a parameter. */
struct rank_shard {
    struct parameter *parameter;
    int64_t layer, expert; /* Its place on the stacked axes. */
    int64_t part, parts;   /* Its place in the tensor-parallel cut. */
    uint32_t copy;         /* It is 0 for the copy that the stored weight came from. */
    bool is_shared_embedding;
    struct tensor *local; /* The rank's own weight, where the files have it. */
};

typedef VEC(struct rank_shard) rank_shards;

struct megatron {
    struct saved *saved;
    struct item *root;
    struct value args;
    VEC(struct parameter *) parameters;
    struct map by_name;
    VEC(struct value) groups; /* Their options, as saved. */
    struct value step;        /* The count of steps, where the groups do not have it. */
};

/* common.c */

/* An argument of the run; absent if there is none. */
struct value megatron_arg(struct value args, const char *name);
/* The same for a size. It gives `otherwise` unless the argument is between 1 and MAX_RANKS. */
int64_t megatron_size(struct value args, const char *name, int64_t otherwise);
/* The child, or for a dict that was kept as one value, that member. Scalar tensors become numbers. */
struct value megatron_value(struct saved *saved, const struct item *parent, const char *name);
/* Shows the arguments, the iteration and the scheduler of the dict that all ranks share in the root. */
void megatron_show_common(struct megatron *megatron, const struct item *common);
/* Says that the states have no names, and why. */
void megatron_leave_unnamed(struct megatron *megatron, enum severity severity, const char *why);
void megatron_free(struct megatron *megatron);

/* bridge.c: makes the arguments from run_config.yaml, if there is one and the checkpoint has none. The items are the
 * dict of the weights and that of train_state.pt, which may be NULL. */
void bridge_show_args(struct megatron *megatron, const struct item *weights, const struct item *train_state);

/* parameters.c */

/* The name is borrowed. `ndim` is that of the stored weight. */
struct parameter *parameter_add(struct megatron *megatron, const char *name, int ndim) NEVER_NULL;
/* Whether the name is that of a buffer, which no optimizer has. */
bool name_is_buffer(const char *name);
/* Whether a weight or bias of linear_fc1 is gated, which shows in the shapes of the weights. `shape_of_weight` gives
 * that of another parameter, or NULL. */
bool parameter_is_gated(const struct parameter *parameter, const struct shape *(*shape_of_weight)(void *, const char *),
                        void *context);
/* The axis of the whole weight that tensor parallelism cuts, if it cuts any. */
int parameter_cut_axis(const struct parameter *parameter);
/* Gives the boxes of the whole weight that the shard holds one after the other, and returns how many. It returns 0 if
 * the weight cannot be cut so. */
int shard_boxes(const struct rank_shard *shard, struct box held[2]);
int64_t shard_count(const struct rank_shard *shard);
/* Adds to a tensor of the weight's shape the pieces of a rank's own tensor, which must have the shard's shape. */
void shard_add_local(struct saved *saved, const struct rank_shard *shard, const struct tensor *local,
                     struct tensor *whole);
/* The tensor of one of the parameter's states, which is made if need be. NULL if it has another dtype or shape. */
struct tensor *parameter_state(struct megatron *megatron, struct parameter *parameter, const char *state,
                               enum dtype dtype, const struct shape *shape);

/* groups.c */

/* The `param_groups` of one optimizer's state dict, however it is wrapped; absent if it has none. */
struct value groups_of(struct saved *saved, const struct item *optimizer);
/* Adds those of a list of groups that are not known yet. */
void groups_add(struct megatron *megatron, struct value groups);
/* Adds the groups of an optimizer, or of each of a chain. */
void groups_collect(struct megatron *megatron, const struct item *optimizer);
/* Whether a list of groups is that of the optimizer which has the experts alone. */
bool groups_are_of_experts(struct value groups);
/* Whether Megatron would put the parameter into a group with these options. */
bool group_takes(const struct megatron *megatron, struct value group, const struct parameter *parameter);
/* A scalar for a count of steps, or NULL if the value is none. */
struct tensor *step_tensor(struct saved *saved, struct value count);
/* Lists the members of the groups, gives each its step, and declares the model and the optimizer. */
void groups_finish(struct megatron *megatron, struct part *part);

/* Each of these reads one kind of checkpoint. */

/* torch_dist.c: the DCP reader has made `part`. `common` is the dict that all ranks share, or NULL. */
int torch_dist_finish(struct megatron *megatron, struct part *part, const struct item *common, struct error *err);
/* fsdp.c: the same for fsdp_dtensor. */
void fsdp_finish(struct megatron *megatron, struct part *part);
/* legacy.c: it reads nothing unless the files are of a Megatron-Core model. */
int legacy_read(struct saved *saved, const struct unit *unit, struct error *err);
