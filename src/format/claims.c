#include "format/claims.h"

#include <assert.h>

#include "base/checked.h"
#include "tensor/region.h"

struct claim {
    int rank, ndim;
    enum placement placement;
    enum dtype dtype;
    uint32_t crc;
    int64_t *whole, *start, *size;
    struct source source;
    struct value value; /* If this is present, only `rank` is set beside it. */
};

struct claims {
    VEC(struct claim) list;
};

static void add_claim(struct item *item, struct claim claim)
{
    if (!item->claims)
        item->claims = xcalloc(1, sizeof *item->claims);
    vec_push(&item->claims->list, claim);
}

void claim_array(struct saved *saved, struct item *item, int rank, const struct array *array, enum placement placement,
                 const struct shape *whole, const int64_t *start)
{
    int ndim = array->shape.ndim;
    struct claim claim = {.rank = rank, .ndim = ndim, .placement = placement, .dtype = array->dtype, .crc = array->crc};
    claim.whole = arena_alloc(&saved->arena, 3 * (size_t)ndim, sizeof(int64_t));
    claim.start = claim.whole + ndim;
    claim.size = claim.start + ndim;
    for (int axis = 0; axis < ndim; axis++) {
        claim.size[axis] = array->shape.dim[axis];
        claim.whole[axis] = whole ? whole->dim[axis] : claim.size[axis];
        claim.start[axis] = start ? start[axis] : 0;
    }
    claim.source = source_of_array(array, &saved->arena);
    saved->piece_count++;
    add_claim(item, claim);
}

void claim_value(struct saved *saved, struct item *item, int rank, struct value value)
{
    assert(value.pickle == saved->values && value.ref);
    saved->piece_count++;
    add_claim(item, (struct claim){.rank = rank, .value = value});
}

struct value claims_first_value(const struct item *item)
{
    return item->claims ? item->claims->list.at[0].value : (struct value){0};
}

void claims_drop(struct item *item)
{
    if (!item->claims)
        return;
    vec_free(&item->claims->list);
    free(item->claims);
    item->claims = NULL;
}

bool claims_prefer_file(struct item *item, const struct file *file)
{
    if (!item->claims || item->claims->list.at[0].value.ref)
        return true;
    vec_each (claim, &item->claims->list) {
        if (!claim->value.ref && claim->source.window.file == file) {
            struct claim kept = *claim;
            claims_drop(item);
            add_claim(item, kept);
            return true;
        }
    }
    return false;
}

bool claims_start_at_origin(const struct item *item)
{
    for (size_t i = 0; item->claims && i < item->claims->list.count; i++)
        for (int axis = 0; axis < item->claims->list.at[i].ndim; axis++)
            if (item->claims->list.at[i].start[axis] != 0)
                return false;
    return true;
}

void claims_infer_whole(struct item *item, bool certain)
{
    struct shape whole = {.ndim = item->claims->list.at[0].ndim};
    vec_each (claim, &item->claims->list)
        for (int axis = 0; axis < claim->ndim; axis++)
            whole.dim[axis] = max_i64(whole.dim[axis], claim->start[axis] + claim->size[axis]);
    vec_each (claim, &item->claims->list) {
        memcpy(claim->whole, whole.dim, (size_t)claim->ndim * sizeof(int64_t));
        if (!certain || !shape_is_sane(&whole))
            claim->placement = PLACED_UNKNOWN;
    }
}

bool name_is_rank_local(const char *name)
{
    static const char *const names[] = {"*running_mean", "*running_var", "*num_batches_tracked", NULL};
    return text_matches_any(name, names);
}

static void local_tensor(struct tensor *tensor, struct arena *arena, const struct claim *claim)
{
    struct shape shape = shape_of(claim->size, claim->ndim);
    struct box box = box_whole(&shape);
    tensor_init(tensor, claim->dtype, &shape);
    tensor_add_piece(tensor, arena, &box, claim->source, claim->rank);
}

/* Equal CRCs settle it without reading any data, which is the usual case. */
static bool replicas_agree(const struct claim *a, const struct claim *b)
{
    const struct source *ours = &a->source, *theirs = &b->source;
    bool same_view = ours->skip == theirs->skip && ours->fixes == theirs->fixes && !ours->strides == !theirs->strides &&
                     (!ours->strides || memcmp(ours->strides, theirs->strides, (size_t)a->ndim * sizeof(int64_t)) == 0);
    if ((a->crc && a->crc == b->crc && same_view) || ours->kind == SOURCE_LOST || theirs->kind == SOURCE_LOST)
        return true;
    if ((uint64_t)volume(a->size, a->ndim) > MiB + (ours->packing ? ours->most : ours->window.length))
        return false; /* These are a few stored elements, repeated, and comparing them could take for ever. */
    struct arena arena = {0};
    struct tensor first, second;
    local_tensor(&first, &arena, a);
    local_tensor(&second, &arena, b);
    bool same = tensors_agree(&first, &second);
    tensor_release(&first);
    tensor_release(&second);
    arena_free(&arena);
    return same;
}

static int compare_boxes(const struct claim *a, const struct claim *b)
{
    return memcmp(a->start, b->start, 2 * (size_t)a->ndim * sizeof(int64_t));
}

static int compare_claims(const void *a, const void *b)
{
    int order = compare_boxes(a, b);
    return order ? order : compare_i64(((const struct claim *)a)->rank, ((const struct claim *)b)->rank);
}

enum agreement { CLAIMS_AGREE, CLAIMS_DIFFER, CLAIMS_UNPLACED };

static enum agreement agreement_of(struct claims *claims)
{
    const struct claim first = claims->list.at[0];
    vec_each (claim, &claims->list) {
        if (claim->value.ref != first.value.ref)
            return CLAIMS_DIFFER;
        if (claim->placement == PLACED_UNKNOWN)
            return CLAIMS_UNPLACED;
        if (!claim->value.ref && (claim->dtype != first.dtype || claim->ndim != first.ndim ||
                                  memcmp(claim->whole, first.whole, (size_t)first.ndim * sizeof(int64_t)) != 0))
            return CLAIMS_DIFFER;
    }
    if (first.value.ref)
        return CLAIMS_AGREE;
    vec_sort(&claims->list, compare_claims);
    for (const struct claim *claim = claims->list.at + 1; claim < claims->list.at + claims->list.count; claim++)
        if (compare_boxes(claim - 1, claim) == 0 && !replicas_agree(claim - 1, claim))
            return CLAIMS_DIFFER;
    return CLAIMS_AGREE;
}

static void unite(struct saved *saved, struct item *item, size_t count)
{
    const struct claim *claims = item->claims->list.at;
    if (claims->value.ref) {
        item->value = claims->value;
        return;
    }
    struct shape whole = shape_of(claims->whole, claims->ndim);
    item->tensor = saved_new_tensor(saved, claims->dtype, &whole);
    item->sharded = claims->placement == PLACED_SHARD;
    for (const struct claim *claim = claims; claim < claims + count; claim++)
        vec_push(&item->tensor->pieces, (struct piece){.start = claim->start,
                                                       .size = claim->size,
                                                       .flat_count = -1,
                                                       .rank = claim->rank,
                                                       .source = claim->source});
}

static struct item *mirror(struct saved *saved, struct item *root, const struct item *item)
{
    struct item *copy = item->parent ? saved_child(saved, mirror(saved, root, item->parent), item->name) : root;
    copy->saved_name = item->saved_name;
    copy->container = item->container;
    return copy;
}

/* A rank may have saved its whole tensor in several chunks. Returns false if the claim is no such chunk. */
static bool join_chunk(struct saved *saved, struct item *parent, const char *name, const struct claim *claim)
{
    struct shape whole = shape_of(claim->whole, claim->ndim);
    struct box box = box_of(claim->start, claim->size, claim->ndim);
    if (claim->value.ref || claim->placement != PLACED_WHOLE || volume(box.size, box.ndim) == shape_count(&whole))
        return false;
    struct item *copy = saved_child(saved, parent, name);
    if (!copy->tensor)
        copy->tensor = saved_new_tensor(saved, claim->dtype, &whole);
    if (copy->tensor->dtype != claim->dtype || !shape_equal(&copy->tensor->shape, &whole))
        return false;
    tensor_add_piece(copy->tensor, &saved->arena, &box, claim->source, claim->rank);
    return true;
}

static void show_by_rank(struct saved *saved, struct part *side, const struct item *item)
{
    vec_each (claim, &item->claims->list) {
        struct item *root = saved_child(saved, side->root, arena_format(&saved->arena, "rank%d", claim->rank));
        if (item->parent && join_chunk(saved, mirror(saved, root, item->parent), item->name, claim))
            continue;
        struct item *copy = item->parent ? saved_new_child(saved, mirror(saved, root, item->parent), item->name) : root;
        if (item->saved_name.ref)
            copy->saved_name = item->saved_name;
        if (claim->value.ref) {
            copy->value = claim->value;
        } else {
            copy->tensor = saved_new_tensor(saved, claim->dtype, &(struct shape){0});
            local_tensor(copy->tensor, &saved->arena, claim);
        }
    }
}

struct compared_item {
    struct item *item;
    enum agreement agreement;
};

struct comparison {
    VEC(struct compared_item) items;
    bool has_shards, whole_tensors_differ;
};

static void compare_all(struct comparison *comparison, struct item *item)
{
    if (item->claims) {
        enum agreement agreement = agreement_of(item->claims);
        const struct claim *first = item->claims->list.at;
        comparison->has_shards |= !first->value.ref && first->placement != PLACED_WHOLE;
        comparison->whole_tensors_differ |=
            agreement == CLAIMS_DIFFER && first->ndim > 0 && !name_is_rank_local(item->name);
        vec_push(&comparison->items, (struct compared_item){.item = item, .agreement = agreement});
    }
    item_each (child, item)
        compare_all(comparison, child);
}

static void note_disagreement(struct saved *saved, const struct part *part, const struct compared_item *compared)
{
    struct buffer name = {0};
    item_dotted(compared->item, NULL, &name);
    if (compared->agreement == CLAIMS_UNPLACED)
        problems_add(saved->problems, PROBLEM_NOTE,
                     "%s: the files do not say where each rank's part of %s lies, so the parts are under extra/",
                     part->label, buffer_text(&name));
    else
        problems_add(saved->problems, PROBLEM_DAMAGE, "%s: the ranks' copies of %s disagree, so each is under extra/",
                     part->label, buffer_text(&name));
    buffer_free(&name);
}

void claims_settle(struct saved *saved, struct part *part, int64_t ranks)
{
    struct comparison comparison = {0};
    struct part *side = NULL;
    compare_all(&comparison, part->root);
    /* Without any record of a cut, differing tensors are shards of an unknown one; and then so may be those that
     * agree, such as a bias that is still zero. */
    bool holds_weights = part->role != PART_SIDE, unrecorded = holds_weights && ranks > 1 && !comparison.has_shards;
    bool all_unplaced = false;
    vec_each (compared, &comparison.items) {
        const struct claims *claims = compared->item->claims;
        const struct claim *first = claims->list.at;
        bool uncut = first->value.ref || first->ndim == 0;
        bool doubtful =
            unrecorded && !uncut && (comparison.whole_tensors_differ || (part->incomplete && claims->list.count == 1));
        bool first_stands = holds_weights && (first->value.ref || name_is_rank_local(compared->item->name)) &&
                            compared->agreement == CLAIMS_DIFFER;
        all_unplaced |= doubtful;
        if (!doubtful && (compared->agreement == CLAIMS_AGREE || first_stands))
            unite(saved, compared->item, first_stands ? 1 : claims->list.count);
        if (doubtful || compared->agreement != CLAIMS_AGREE)
            show_by_rank(saved, side = side ? side : saved_add_part(saved, part->label, PART_SIDE), compared->item);
        if (holds_weights && !doubtful && !first_stands && compared->agreement != CLAIMS_AGREE)
            note_disagreement(saved, part, compared);
        compared->item->lost = holds_weights && !compared->item->tensor && !compared->item->value.ref;
        claims_drop(compared->item);
    }
    if (all_unplaced)
        problems_add(saved->problems, PROBLEM_NOTE,
                     "%s: the rank files do not record how their tensors were cut, so each "
                     "rank's are under extra/; save DTensors, or use DCP",
                     part->label);
    vec_free(&comparison.items);
}
