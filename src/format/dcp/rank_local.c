/* With use_collectives=False, each rank saves its own state dict and later loads it again. Most of what several ranks
 * save under one key is a replica. But an RNG state or a position in the data is each rank's own, and nothing but the
 * values shows which is which. */
#include "base/checked.h"
#include "format/claims.h"
#include "format/dcp/dcp.h"
#include "tensor/region.h"

/* A torch.save ends with the CRCs of its entries, so its two ends show whether a large tensor is a replica. */
enum { BLOCK_BYTES = 8 << 10 };

struct keeper {
    struct dcp *dcp;
    struct part *part; /* It is made for the first key that needs it. */
    const char *first_key;
    size_t key_count;
    VEC(struct torch_file) files;
    VEC(struct item *) items;
};

bool dcp_is_unsharded(const struct tensor *tensor)
{
    vec_each (piece, &tensor->pieces)
        if (memcmp(piece->size, tensor->shape.dim, (size_t)tensor->shape.ndim * sizeof(int64_t)) != 0)
            return false;
    return true;
}

/* What cannot be read counts as the same, since its loss is reported already. */
static bool blocks_differ(struct window a, struct window b, uint64_t offset)
{
    char ours[BLOCK_BYTES], theirs[BLOCK_BYTES];
    struct error ignored;
    size_t length = min_u64(BLOCK_BYTES, a.length - offset);
    return window_read(a, offset, ours, length, &ignored) == 0 &&
           window_read(b, offset, theirs, length, &ignored) == 0 && memcmp(ours, theirs, length) != 0;
}

static bool ends_differ(struct window a, struct window b)
{
    return a.length != b.length || blocks_differ(a, b, 0) ||
           (a.length > BLOCK_BYTES && blocks_differ(a, b, a.length - BLOCK_BYTES));
}

static void init_own_tensor(struct tensor *own, struct arena *arena, const struct tensor *all,
                            const struct piece *piece)
{
    struct box box = box_whole(&all->shape);
    tensor_init(own, all->dtype, &all->shape);
    tensor_add_piece(own, arena, &box, piece->source, piece->rank);
}

static bool pieces_differ(const struct tensor *tensor, const struct piece *a, const struct piece *b)
{
    if (a->source.kind == SOURCE_LOST || b->source.kind == SOURCE_LOST ||
        !ends_differ(a->source.window, b->source.window))
        return false;
    struct arena arena = {0};
    struct tensor ours, theirs;
    init_own_tensor(&ours, &arena, tensor, a);
    init_own_tensor(&theirs, &arena, tensor, b);
    bool differ = !tensors_agree(&ours, &theirs);
    tensor_release(&ours);
    tensor_release(&theirs);
    arena_free(&arena);
    return differ;
}

static bool ranks_differ(const struct key *key)
{
    if (key->other_shapes.count)
        return true;
    for (size_t i = 1; i < key->copies.count; i++)
        if (ends_differ(key->copies.at[i - 1].bytes.window, key->copies.at[i].bytes.window))
            return true;
    const struct tensor *tensor = key->tensor;
    if (!tensor || !dcp_is_unsharded(tensor))
        return false;
    for (size_t i = 1; i < tensor->pieces.count; i++)
        if (pieces_differ(tensor, &tensor->pieces.at[i - 1], &tensor->pieces.at[i]))
            return true;
    return false;
}

static struct item *add_rank_item(struct keeper *keeper, const struct key *key, struct rank_bytes own)
{
    struct saved *saved = keeper->dcp->saved;
    const struct dcp_key *record = &saved->dcp_keys.at[key->number];
    if (!keeper->part)
        keeper->part = saved_add_part(saved, keeper->dcp->part->label, PART_SIDE);
    struct item *root = saved_child(saved, keeper->part->root, arena_format(&saved->arena, "rank%d", own.rank));
    struct item *item = dcp_make_item(saved, root, record->key, record->steps);
    vec_push(&saved->dcp_rank_keys,
             (struct dcp_rank_key){.key = key->number, .rank = own.rank, .item = item, .bytes = own.bytes});
    return item;
}

static void keep_pieces(struct keeper *keeper, const struct key *key, const struct tensor *tensor)
{
    struct saved *saved = keeper->dcp->saved;
    vec_each (piece, &tensor->pieces) {
        struct item *item = add_rank_item(keeper, key, (struct rank_bytes){.rank = piece->rank});
        item->tensor = saved_new_tensor(saved, tensor->dtype, &tensor->shape);
        item->lost = false;
        init_own_tensor(item->tensor, &saved->arena, tensor, piece);
    }
}

static void keep_key(struct keeper *keeper, const struct key *key)
{
    struct dcp_key *record = &keeper->dcp->saved->dcp_keys.at[key->number];
    if (keeper->key_count++ == 0)
        keeper->first_key = record->key;
    vec_each (tensor, &key->other_shapes)
        keep_pieces(keeper, key, *tensor);
    if (key->tensor)
        keep_pieces(keeper, key, key->tensor);
    vec_each (copy, &key->copies) {
        vec_push(&keeper->files, (struct torch_file){.bytes = copy->bytes, .rank = copy->rank});
        vec_push(&keeper->items, add_rank_item(keeper, key, *copy));
    }
    /* Tensors of several shapes may be shards of an unknown cut, so none of them stands for the key. */
    if (key->other_shapes.count) {
        record->item->tensor = NULL;
        record->item->lost = true;
    }
}

int dcp_keep_rank_values(struct dcp *dcp, struct error *err)
{
    struct saved *saved = dcp->saved;
    struct keeper keeper = {.dcp = dcp};
    int rc = 0;
    vec_each (key, &dcp->key_list) {
        if (rc == 0 && ranks_differ(*key)) {
            keep_key(&keeper, *key);
            rc = saved_check_size(saved, 0, dcp->metadata->name, err);
        }
    }
    if (rc == 0)
        rc = unfold_each(saved, keeper.files.at, keeper.files.count, dcp_use_item, keeper.items.at, err);
    if (keeper.part) {
        claims_settle(saved, keeper.part, 1);
        problems_add(saved->problems, PROBLEM_NOTE,
                     "the ranks saved different values for %zu key%s, such as %s. Each rank's are under extra/ in "
                     "rank<N>/; elsewhere the first rank's are shown",
                     keeper.key_count, keeper.key_count == 1 ? "" : "s", keeper.first_key);
    }
    vec_free(&keeper.files);
    vec_free(&keeper.items);
    return rc;
}
