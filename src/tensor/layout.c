#include "tensor/layout.h"

#include "base/checked.h"
#include "base/threads.h"

/* Past this many blocks that no cut separates, a layout is no sharding, and all of them count as overlapping. */
enum { MOST_TANGLED = 2048 };

struct block {
    const int64_t *start, *size;
    struct piece *piece;
    int64_t reach; /* the furthest end, on the layer's axis, of this block and those before it */
};

/* The blocks of one copy, sorted along the axis that tells them apart best. */
struct layer {
    struct block *blocks;
    size_t count;
    int axis;
};

struct layout {
    int ndim;
    VEC(struct block) blocks;
    VEC(struct layer) layers;
    struct arena arena;
};

static void add_blocks(struct layout *layout, struct piece *piece)
{
    if (piece_count(piece, layout->ndim) == 0)
        return;
    if (piece->flat_count < 0) {
        vec_push(&layout->blocks, (struct block){piece->start, piece->size, piece});
        return;
    }
    struct box box = piece_box(piece, layout->ndim), parts[MAX_RANGE_BOXES];
    size_t bytes = (size_t)layout->ndim * sizeof(int64_t);
    int count = box_split_range(&box, piece->flat_start, piece->flat_count, parts);
    for (int i = 0; i < count; i++)
        vec_push(&layout->blocks, (struct block){arena_copy(&layout->arena, parts[i].start, bytes),
                                                 arena_copy(&layout->arena, parts[i].size, bytes), piece});
}

static int compare_copies(const void *a, const void *b, void *unused)
{
    (void)unused;
    return compare_i64(((const struct block *)a)->piece->copy, ((const struct block *)b)->piece->copy);
}

static int compare_starts(const void *a, const void *b, void *axis)
{
    return compare_i64(((const struct block *)a)->start[*(int *)axis], ((const struct block *)b)->start[*(int *)axis]);
}

static void sort_blocks(struct block *blocks, size_t count, int (*compare)(const void *, const void *, void *),
                        int axis)
{
    for (size_t i = 1; i < count; i++) { /* writers mostly list them in order already */
        if (compare(&blocks[i - 1], &blocks[i], &axis) > 0) {
            qsort_r(blocks, count, sizeof *blocks, compare, &axis);
            return;
        }
    }
}

static struct layout *split_into_layers(const struct tensor *tensor)
{
    struct layout *layout = xcalloc(1, sizeof *layout);
    layout->ndim = tensor->shape.ndim;
    vec_each (piece, &tensor->pieces)
        add_blocks(layout, piece);
    sort_blocks(layout->blocks.at, layout->blocks.count, compare_copies, 0);
    vec_each (block, &layout->blocks) {
        if (block == layout->blocks.at || block->piece->copy != block[-1].piece->copy)
            vec_push(&layout->layers, (struct layer){.blocks = block});
        layout->layers.at[layout->layers.count - 1].count++;
    }
    return layout;
}

/* The axis on which a slice meets the fewest blocks. */
static int choose_axis(const struct layer *layer, const struct shape *shape)
{
    int best = 0;
    double fewest = 0;
    for (int axis = 0; axis < shape->ndim; axis++) {
        double met = 0;
        for (size_t i = 0; i < layer->count; i++)
            met += (double)layer->blocks[i].size[axis] / (double)shape->dim[axis];
        if (axis == 0 || met < fewest) {
            best = axis;
            fewest = met;
        }
    }
    return best;
}

struct layout *layout_build(const struct tensor *tensor)
{
    struct layout *layout = split_into_layers(tensor);
    for (size_t k = 0; layout->ndim && k < layout->layers.count; k++) {
        struct layer *layer = &layout->layers.at[k];
        int axis = layer->axis = choose_axis(layer, &tensor->shape);
        int64_t reach = 0;
        sort_blocks(layer->blocks, layer->count, compare_starts, axis);
        for (struct block *block = layer->blocks; block < layer->blocks + layer->count; block++)
            block->reach = reach = max_i64(reach, block->start[axis] + block->size[axis]);
    }
    return layout;
}

void layout_free(struct layout *layout)
{
    if (!layout)
        return;
    vec_free(&layout->blocks);
    vec_free(&layout->layers);
    arena_free(&layout->arena);
    free(layout);
}

/* A block that holds some of the wanted elements. */
struct hit {
    const struct block *block;
    struct error *failure;
};

/* Elements that are still to be found, and the first layer that may have them. */
struct request {
    struct selection selection;
    size_t layer;
    bool after_failure;
};

struct cover {
    struct request request;
    VEC(struct hit) hits;
    size_t visited; /* The number of hits that were visited one at a time. */
    VEC(struct request) pending;
    piece_visitor *visit;
    void *context;
};

/* Returns how many of the requested elements the layer holds. */
static int64_t find_hits(struct cover *cover, const struct layer *layer)
{
    const struct selection *wanted = &cover->request.selection;
    const struct selected_axis *along = &wanted->axes[layer->axis];
    size_t low = 0, high = wanted->ndim ? layer->count : 0;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (layer->blocks[middle].reach > along->start)
            high = middle;
        else
            low = middle + 1;
    }
    int64_t held = 0;
    cover->hits.count = 0;
    for (const struct block *block = layer->blocks + low; block < layer->blocks + layer->count; block++) {
        struct selection part;
        if (wanted->ndim && block->start[layer->axis] > along->start + (along->size - 1) * along->step)
            break;
        if (selection_intersect(wanted, block->start, block->size, &part)) {
            vec_push(&cover->hits, (struct hit){.block = block});
            held += selection_count(&part);
        }
    }
    return held;
}

static int visit_hit(void *context, size_t index, size_t worker, struct error *err)
{
    (void)worker;
    struct cover *cover = context;
    struct hit *hit = &cover->hits.at[cover->visited + index];
    struct selection part;
    selection_intersect(&cover->request.selection, hit->block->start, hit->block->size, &part);
    if (cover->visit(cover->context, hit->block->piece, &part, err) < 0)
        hit->failure = memcpy(xmalloc(sizeof *err), err, sizeof *err);
    return 0;
}

/* Asks the next layer for the requested elements that lie within a box. */
static void request_later(struct cover *cover, const int64_t *start, const int64_t *size, bool after_failure)
{
    struct request later = {.layer = cover->request.layer + 1, .after_failure = after_failure};
    if (selection_intersect(&cover->request.selection, start, size, &later.selection))
        vec_push(&cover->pending, later);
}

static void request_holes(struct cover *cover)
{
    struct box bounds = {0};
    boxes holes = {0};
    selection_bounds(&cover->request.selection, &bounds);
    vec_push(&holes, bounds);
    vec_each (hit, &cover->hits) {
        struct box held = box_of(hit->block->start, hit->block->size, bounds.ndim);
        boxes_subtract(&holes, &held);
    }
    vec_each (hole, &holes)
        request_later(cover, hole->start, hole->size, cover->request.after_failure);
    vec_free(&holes);
}

/* After a failure, the error of that failure says more, and is kept. */
static int report_gap(const struct request *request, struct error *err)
{
    if (request->after_failure)
        return -1;
    struct box gap;
    selection_bounds(&request->selection, &gap);
    return fail(
        err, EIO,
        "no shard holds the elements from %s on, of shape %s; a rank's file may be lost, or lack `rank<N>` in its name",
        ints_text(gap.start, gap.ndim).text, ints_text(gap.size, gap.ndim).text);
}

static int serve_request(struct cover *cover, const struct layout *layout, bool in_parallel, struct error *err)
{
    const struct request *request = &cover->request;
    if (request->layer >= layout->layers.count)
        return report_gap(request, err);
    bool last = request->layer + 1 == layout->layers.count;
    if (find_hits(cover, &layout->layers.at[request->layer]) < selection_count(&request->selection)) {
        request_holes(cover);
        if (last && cover->pending.count)
            return report_gap(&cover->pending.at[cover->pending.count - 1], err);
    }
    struct error unused;
    for (cover->visited = 0; cover->visited < cover->hits.count && !(in_parallel && storage_is_slow());
         cover->visited++)
        visit_hit(cover, 0, 0, &unused);
    int rc = parallel_for(cover->hits.count - cover->visited, IO_THREADS, visit_hit, cover, &unused);
    vec_each (hit, &cover->hits) {
        if (!hit->failure)
            continue;
        if (rc == 0 && !request->after_failure)
            *err = *hit->failure;
        free(hit->failure);
        if (last || hit->block->piece->source.final)
            rc = -1;
        else
            request_later(cover, hit->block->start, hit->block->size, true);
    }
    return rc;
}

int layout_cover(const struct layout *layout, const struct selection *selection, bool in_parallel, piece_visitor *visit,
                 void *context, struct error *err)
{
    if (selection_count(selection) == 0)
        return 0;
    struct cover cover = {.request.selection = *selection, .visit = visit, .context = context};
    int rc;
    while ((rc = serve_request(&cover, layout, in_parallel, err)) == 0 && cover.pending.count)
        cover.request = cover.pending.at[--cover.pending.count];
    vec_free(&cover.hits);
    vec_free(&cover.pending);
    return rc;
}

struct search {
    int ndim;
    void (*found)(void *context, struct piece *, struct piece *);
    void *context;
};

static void compare_pairs(const struct search *search, const struct block *blocks, size_t count)
{
    for (size_t i = 1; i < count; i++) {
        struct box box = box_of(blocks[i].start, blocks[i].size, search->ndim), shared;
        if (count > MOST_TANGLED)
            search->found(search->context, blocks[i - 1].piece, blocks[i].piece);
        for (size_t j = 0; count <= MOST_TANGLED && j < i; j++)
            if (box_intersect(&box, blocks[j].start, blocks[j].size, &shared))
                search->found(search->context, blocks[j].piece, blocks[i].piece);
    }
}

/* Shardings are made of straight cuts. Splitting at those, axis after axis, leaves only true tangles to compare. */
static void separate(const struct search *search, struct block *blocks, size_t count, int first_axis, int depth)
{
    for (int tried = 0; count > 1 && tried < search->ndim && depth < MAX_NESTING; tried++) {
        int axis = (first_axis + tried) % search->ndim;
        sort_blocks(blocks, count, compare_starts, axis);
        size_t group = 0;
        int64_t reach = 0;
        for (size_t i = 0; i < count; i++) {
            if (i > 0 && blocks[i].start[axis] >= reach) {
                separate(search, blocks + group, i - group, axis + 1, depth + 1);
                group = i;
            }
            reach = max_i64(reach, blocks[i].start[axis] + blocks[i].size[axis]);
        }
        if (group > 0) {
            separate(search, blocks + group, count - group, axis + 1, depth + 1);
            return;
        }
    }
    compare_pairs(search, blocks, count);
}

void layout_find_overlaps(const struct tensor *tensor, void (*found)(void *context, struct piece *, struct piece *),
                          void *context)
{
    struct search search = {tensor->shape.ndim, found, context};
    struct layout *layout = split_into_layers(tensor);
    vec_each (layer, &layout->layers)
        separate(&search, layer->blocks, layer->count, 0, 0);
    layout_free(layout);
}
