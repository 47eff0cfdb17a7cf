/* Joins the trees of the tensor-parallel ranks. */
#include "base/checked.h"
#include "format/claims.h"
#include "format/deepspeed/deepspeed.h"
#include "format/deepspeed/plan.h"

struct joiner {
    struct ds *ds;
    struct rules rules;
    struct item **items; /* the same item in each rank's tree */
    struct shape *shapes;
    size_t left_apart;
};

/* Adds the part of a stored block that lies within a move. */
static void move_block(struct saved *saved, struct tensor *whole, const struct piece *piece, const struct box *block,
                       const struct move *move, uint32_t copy)
{
    int ndim = block->ndim;
    int64_t strides[MAX_AXES], first = -piece->flat_start;
    struct box part, all = box_whole(&whole->shape);
    if (!box_intersect(block, move->from.start, move->from.size, &part))
        return;
    contiguous_strides(piece->size, ndim, strides);
    struct source source = piece->source;
    if (piece_file(piece) && !source.strides)
        source.strides = arena_copy(&saved->arena, strides, (size_t)ndim * sizeof *strides);
    for (int axis = 0; axis < ndim; axis++) {
        first += piece_file(piece) ? (part.start[axis] - piece->start[axis]) * source.strides[axis] : 0;
        part.start[axis] += move->to[axis] - move->from.start[axis];
    }
    if (piece_file(piece))
        source.skip += (uint64_t)first * dtype_size(whole->dtype);
    struct box kept;
    if (box_intersect(&all, part.start, part.size, &kept))
        tensor_add_piece(whole, &saved->arena, &kept, source, piece->rank)->copy = copy;
}

static void move_piece(struct ds *ds, struct tensor *whole, const struct piece *piece, const struct move *move)
{
    int ndim = whole->shape.ndim;
    uint32_t copy = (uint32_t)move->copy * (uint32_t)ds->slice_count + piece->copy;
    struct box box = piece_box(piece, ndim), blocks[MAX_RANGE_BOXES], target = box_of(move->to, box.size, ndim);
    size_t bytes = (size_t)ndim * sizeof(int64_t);
    if (memcmp(box.start, move->from.start, bytes) == 0 && memcmp(box.size, move->from.size, bytes) == 0 &&
        box_fits(&target, &whole->shape)) { /* it stays as it was stored */
        struct piece *moved = tensor_add_piece(whole, &ds->saved->arena, &target, piece->source, piece->rank);
        moved->flat_start = piece->flat_start;
        moved->flat_count = piece->flat_count;
        moved->copy = copy;
        return;
    }
    for (int i = 0, count = box_split_range(&box, piece->flat_start, piece_count(piece, ndim), blocks); i < count; i++)
        move_block(ds->saved, whole, piece, &blocks[i], move, copy);
}

static bool join_tensor(struct joiner *joiner, const char *name, struct item *target)
{
    struct ds *ds = joiner->ds;
    struct item **items = joiner->items;
    for (int rank = 0; rank < ds->tp_degree; rank++) {
        if (!items[rank] || !items[rank]->tensor || items[rank]->tensor->dtype != items[0]->tensor->dtype)
            return false;
        joiner->shapes[rank] = items[rank]->tensor->shape;
    }
    bool is_buffer = map_get(&ds->buffer_names, name); /* the record does not speak of those */
    for (int rank = 1; is_buffer && rank < ds->tp_degree; rank++)
        if (!tensors_agree(items[0]->tensor, items[rank]->tensor))
            return false;
    struct plan plan;
    bool uncut = is_buffer || joiner->shapes[0].ndim == 0 || text_is(target->name, "step");
    bool planned = rules_plan(&joiner->rules, name, joiner->shapes, ds->tp_degree, uncut, &plan);
    size_t before = ds->saved->piece_count;
    if (planned)
        target->tensor = saved_new_tensor(ds->saved, items[0]->tensor->dtype, &plan.whole);
    for (size_t i = 0; planned && i < plan.moves.count && before + target->tensor->pieces.count < MAX_PIECES; i++)
        vec_each (piece, &items[plan.moves.at[i].rank]->tensor->pieces)
            move_piece(ds, target->tensor, piece, &plan.moves.at[i]);
    ds->saved->piece_count += planned ? target->tensor->pieces.count : 0;
    vec_free(&plan.moves);
    return planned;
}

/* `owner` is NULL for a weight. */
static void join_item(struct joiner *joiner, const struct item *owner, const struct item *item)
{
    struct ds *ds = joiner->ds;
    struct saved *saved = ds->saved;
    struct item *parent = owner ? saved_child(saved, ds_states(ds, ds->main), owner->name) : ds_model(ds, ds->main);
    if (saved_find(saved, parent, item->name))
        return;
    for (int rank = 0; rank < ds->tp_degree; rank++) {
        struct part *part = ds->slices[rank].part;
        joiner->items[rank] = saved_find(
            saved, owner ? saved_find(saved, ds_states(ds, part), owner->name) : ds_model(ds, part), item->name);
    }
    struct item *target = saved_child(saved, parent, item->name);
    const char *name = owner ? owner->name : item->name, *stored = json_get_text(ds->ties, name);
    bool placeholder = !owner && ds->stage3 && item->tensor && shape_count(&item->tensor->shape) == 0;
    target->key = item->key;
    if (placeholder)
        target->tensor = item->tensor;
    target->lost = !placeholder && !join_tensor(joiner, stored ? stored : name, target);
    joiner->left_apart += target->lost;
    for (int rank = 0; !target->lost && rank < ds->tp_degree; rank++)
        if (joiner->items[rank])
            joiner->items[rank]->tensor = NULL;
}

void ds_join_ranks(struct ds *ds)
{
    struct joiner joiner = {ds};
    rules_read(&joiner.rules, ds->tp_info);
    joiner.items = xcalloc((size_t)ds->tp_degree, sizeof *joiner.items);
    joiner.shapes = xcalloc((size_t)ds->tp_degree, sizeof *joiner.shapes);
    for (int rank = 0; rank < ds->tp_degree; rank++) {
        item_each (weight, ds_model(ds, ds->slices[rank].part))
            if (!weight->value.ref)
                join_item(&joiner, NULL, weight);
        item_each (owner, ds_states(ds, ds->slices[rank].part))
            item_each (state, owner)
                join_item(&joiner, owner, state);
    }
    if (joiner.left_apart && !(ds->universal && !joiner.rules.usable))
        problems_add(
            ds->saved->problems, PROBLEM_NOTE, "%s, so each rank's part of %zu tensors is under extra/mp_rank_*",
            joiner.rules.usable
                ? "universal_checkpoint_info and the files at hand do not give every cut that tensor parallelism made"
                : "no file records how tensor parallelism cut the parameters (universal_checkpoint_info would)",
            joiner.left_apart);
    rules_free(&joiner.rules);
    free(joiner.items);
    free(joiner.shapes);
}
