/* Cuts a parameter over a mesh, and has its states follow. */
#include <fnmatch.h>

#include "base/checked.h"
#include "view/view.h"

struct box entry_box_for(const struct entry *entry, const struct box *of_param)
{
    struct box box = box_whole(&entry->tensor->shape);
    for (int axis = 0; axis < of_param->ndim; axis++) {
        int own = entry_axis_along(entry, axis);
        if (own >= 0) {
            box.start[own] = of_param->start[axis];
            box.size[own] = of_param->size[axis];
        }
    }
    return box;
}

bool entry_box_leads(const struct entry *entry, const struct box *of_param)
{
    for (int axis = 0; axis < of_param->ndim; axis++)
        if (entry_axis_along(entry, axis) < 0 && of_param->start[axis] > 0)
            return false;
    return true;
}

bool split_matches(const struct split *split, const char *fqn)
{
    struct arena arena = {0};
    bool matches = fnmatch(split->glob, fqn, 0) == 0 ||
                   (text_after(split->glob, "model") && fnmatch(split->glob, path_of_weight(&arena, fqn), 0) == 0);
    arena_free(&arena);
    return matches;
}

static bool is_flat(const struct view *view)
{
    return view->spec.ranks && view->spec.mesh.at[0].kind == CUT_FLAT;
}

bool view_can_cut(const struct view *view, const struct entry *entry)
{
    if (is_flat(view))
        return entry->form == FORM_POINT || entry->form == FORM_SCALAR || entry->form == FORM_PER_SHARD;
    return entry->form != FORM_UNKNOWN;
}

static const struct shape *param_shape(const struct view *view, const struct entry *entry)
{
    const struct shape *shape = model_param_at(view->base, entry->number)->shape;
    return shape ? shape : &entry->tensor->shape;
}

/* The axis of the entry's parameter that a term cuts, or -1. */
static int cut_axis(const struct view *view, const struct mesh_cut *term, const struct entry *entry)
{
    int axis = term->kind == CUT_TENSOR_PARALLEL ? -1 : term->axis;
    for (size_t i = 0; axis < 0 && i < view->spec.splits.count; i++)
        if (split_matches(&view->spec.splits.at[i], model_param_at(view->base, entry->number)->fqn))
            axis = view->spec.splits.at[i].axis;
    return axis < param_shape(view, entry)->ndim ? axis : -1;
}

int64_t view_distinct_shards(const struct view *view, const struct entry *entry, bool of_entry)
{
    int64_t count = 1;
    vec_each (term, &view->spec.mesh) {
        int axis = cut_axis(view, term, entry);
        count *= axis >= 0 && (!of_entry || entry_axis_along(entry, axis) >= 0) ? term->parts : 1;
    }
    return count;
}

struct cutting {
    struct box box;
    bool repeats;       /* a lower rank has the same box */
    int64_t flat_index; /* the rank's place along a flat cut that has not been made */
};

static struct cutting cut(const struct view *view, const struct entry *entry, int64_t rank, bool flat_as_rows)
{
    struct cutting cutting = {.box = box_whole(param_shape(view, entry))};
    for (size_t i = view->spec.mesh.count; i-- > 0;) {
        const struct mesh_cut *term = &view->spec.mesh.at[i];
        int64_t index = rank % term->parts;
        int axis = cut_axis(view, term, entry);
        rank /= term->parts;
        if (term->kind == CUT_FLAT && !flat_as_rows)
            cutting.flat_index = index;
        else if (axis >= 0 && entry_axis_along(entry, axis) >= 0)
            box_chunk(&cutting.box, axis, term->parts, index);
        else
            cutting.repeats |= index > 0;
    }
    cutting.box = entry_box_for(entry, &cutting.box);
    return cutting;
}

bool view_distinct_box(const struct view *view, const struct entry *entry, int64_t rank, struct box *box)
{
    struct cutting cutting = cut(view, entry, rank, true);
    *box = cutting.box;
    return !cutting.repeats;
}

static struct region region_of_rank(const struct view *view, const struct entry *entry, int64_t rank,
                                    struct arena *arena)
{
    struct cutting cutting = cut(view, entry, rank, false);
    struct box *box = &cutting.box;
    if (entry->form == FORM_PER_SHARD) { /* Every element holds the same count. */
        box->start[0] = box->size[0] == view->spec.ranks ? rank : 0;
        box->size[0] = min_i64(box->size[0], 1);
    }
    struct region region = region_whole(entry->tensor);
    region.start = arena_copy(arena, box->start, (size_t)box->ndim * sizeof(int64_t));
    region.size = arena_copy(arena, box->size, (size_t)box->ndim * sizeof(int64_t));
    if (is_flat(view) && entry->form == FORM_POINT) {
        region.flat = true;
        region.flat_count = divide_up(volume(box->size, box->ndim), view->spec.mesh.at[0].parts);
        region.flat_start = cutting.flat_index * region.flat_count;
    }
    return region;
}

int64_t view_ranks(const struct view *view)
{
    return view->spec.saved ? view->model->from->traits.ranks : view->spec.ranks;
}

size_t view_shard_count(const struct view *view, const struct entry *entry, int64_t rank)
{
    if (!entry->tensor || rank == WHOLE_VIEW)
        return entry->tensor != NULL;
    if (!view->spec.saved)
        return view_can_cut(view, entry);
    struct error err;
    size_t count = 0;
    if (!entry->stored)
        return 0;
    if (tensor_pieces(entry->stored, &err) < 0) {
        problems_add_about(view->model->from->problems, (struct problem){.path = entry->path}, "%s", err.text);
        return 0;
    }
    vec_each (piece, &entry->stored->pieces)
        count += piece->rank == rank;
    return count;
}

static void release_tensor(void *tensor)
{
    tensor_release(tensor);
}

static struct shard shard_of_piece(const struct entry *entry, const struct piece *piece, struct arena *arena)
{
    struct tensor *part = arena_new(arena, struct tensor);
    struct error ignored;
    tensor_of_piece(part, arena, entry->stored, piece);
    arena_defer(arena, release_tensor, part);
    part->damaged = piece_check(piece, entry->stored, &ignored) < 0;
    return (struct shard){.path = entry->path, .region = region_whole(part), .piece = piece};
}

void view_each_shard(const struct view *view, const struct entry *entry, int64_t rank, struct arena *arena,
                     shard_visitor *visit, void *context)
{
    size_t count = view_shard_count(view, entry, rank), number = 0;
    if (count == 0)
        return;
    if (rank == WHOLE_VIEW || !view->spec.saved) {
        struct region region =
            rank == WHOLE_VIEW ? region_whole(entry->tensor) : region_of_rank(view, entry, rank, arena);
        visit(context, entry, &(struct shard){.path = entry->path, .region = region});
        return;
    }
    vec_each (piece, &entry->stored->pieces) {
        if (piece->rank != rank)
            continue;
        struct shard shard = shard_of_piece(entry, piece, arena);
        shard.path = count > 1 ? arena_format(arena, "%s@%zu", entry->path, number++) : entry->path;
        visit(context, entry, &shard);
    }
}
