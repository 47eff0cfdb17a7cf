/* The distributed optimizer keeps its states in flat buffers, one for each chunk of the model and dtype, and saves no
 * names with them. Given a chunk's parameters in the order of their registration, this finds where each lies, and
 * accepts that only if the masters round to the weights. */
#pragma once

#include "format/megatron/megatron.h"

enum { MOST_STATES = 8 };

struct bucket {
    struct bucket_state {
        const char *name;
        struct item *item;
    } states[MOST_STATES];
    size_t state_count;
    struct tensor *master; /* NULL if it has none. */
};

struct flat_buffer {
    const char *name; /* for messages */
    struct bucket *buckets;
    size_t count;
    bool is_joined; /* Its buckets were saved end to end, as one. */
};

/* The buffers of one rank that no chunk has taken yet. */
struct buffer_queue {
    VEC(struct flat_buffer) buffers;
    size_t next;
};

struct placement {
    struct rank_shard shard;
    const struct bucket *bucket;
    int64_t offset; /* It is negative if the bucket's tensors are this shard's alone, and have its shape. */
};

struct buffer_plan {
    VEC(struct placement) placements;
    size_t verified, unreadable; /* How many sampled masters were right, and how many could not be compared. */
    const char *why;             /* Why the last attempt has failed. */
    bool is_stale;               /* It failed though the sizes were right. */
};

/* A rank's first chunk is sampled closely. The other ranks of its stage have the same order. */
enum { CLOSE_SAMPLES = 32, LIGHT_SAMPLES = 4 };

/* Ignores an item that is no tensor, and any past MOST_STATES. The name is borrowed. */
void bucket_add_state(struct bucket *bucket, const char *name, struct item *item);
/* Appends the buffers of a dict such as distrib_optim.pt holds. */
void queue_add_joined(struct saved *saved, struct buffer_queue *queue, const struct item *dict, const char *name);

/* Places the shards of one chunk of one rank in the queue's next buffers. If they do not fit, it sets plan->why,
 * returns false, and leaves the queue and the placements as they were. */
bool plan_chunk(struct megatron *megatron, struct buffer_plan *plan, struct buffer_queue *queue,
                const rank_shards *chunk, size_t samples);
/* Compares samples of the masters of the placements from `first` on. If one is wrong, it sets plan->why. */
bool plan_verify(struct megatron *megatron, struct buffer_plan *plan, size_t first, size_t samples, const char *name);
/* Makes the states of the parameters. */
int plan_apply(struct megatron *megatron, const struct buffer_plan *plan, struct error *err);

/* order.c: plans all buffers of a torch_dist checkpoint, which does not even have the order of the parameters. The
 * queues are indexed by the number in "dp_group_idx". */
typedef VEC(struct buffer_queue) buffer_queues;
bool plan_derive(struct megatron *megatron, buffer_queues *dense, buffer_queues *experts, struct buffer_plan *plan);
