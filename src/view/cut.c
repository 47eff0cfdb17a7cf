/* Cuts a parameter over a mesh, and has its states follow. */
#include "base/checked.h"
#include "view/view.h"

struct box member_box_for(const struct member *member, const struct box *of_parameter)
{
    struct box box = box_whole(&member->whole.tensor->shape);
    struct shape unused;
    int axes[MAX_AXES];
    state_shape(member->form, member->parameter, &unused, axes);
    for (int axis = 0; axis < of_parameter->ndim; axis++) {
        if (axes[axis] >= 0) {
            box.start[axes[axis]] = of_parameter->start[axis];
            box.size[axes[axis]] = of_parameter->size[axis];
        }
    }
    return box;
}

bool member_box_leads(const struct member *member, const struct box *of_parameter)
{
    struct shape unused;
    int axes[MAX_AXES];
    state_shape(member->form, member->parameter, &unused, axes);
    for (int axis = 0; axis < of_parameter->ndim; axis++)
        if (axes[axis] < 0 && of_parameter->start[axis] > 0)
            return false;
    return true;
}

static int axis_of(const struct mesh_cut *term, const struct member *member)
{
    int axis = term->kind == CUT_TENSOR_PARALLEL ? member->split_axis : term->axis;
    return axis < member->parameter->ndim ? axis : -1;
}

int64_t view_distinct_shards(const struct view *view, const struct member *member)
{
    int64_t count = 1;
    vec_each (term, &view->spec.mesh)
        count *= axis_of(term, member) >= 0 ? term->parts : 1;
    return count;
}

struct cutting {
    struct box box;
    bool repeats;       /* a lower rank has the same */
    int64_t flat_index; /* the rank's place along a flat cut that has not been made */
};

static struct cutting cut(const struct view *view, const struct member *member, int64_t rank, bool flat_as_rows)
{
    struct cutting cutting = {box_whole(member->parameter)};
    struct shape unused;
    int axes[MAX_AXES];
    state_shape(member->form, member->parameter, &unused, axes);
    for (size_t i = view->spec.mesh.count; i-- > 0;) {
        const struct mesh_cut *term = &view->spec.mesh.at[i];
        int64_t index = rank % term->parts;
        int axis = axis_of(term, member);
        rank /= term->parts;
        if (term->kind == CUT_FLAT && !flat_as_rows)
            cutting.flat_index = index;
        else if (axis >= 0 && axes[axis] >= 0)
            box_chunk(&cutting.box, axis, term->parts, index);
        else
            cutting.repeats |= index > 0;
    }
    cutting.box = member_box_for(member, &cutting.box);
    return cutting;
}

bool view_distinct_box(const struct view *view, const struct member *member, int64_t rank, struct box *box)
{
    struct cutting cutting = cut(view, member, rank, true);
    *box = cutting.box;
    return !cutting.repeats;
}

bool view_cut(const struct view *view, const struct member *member, int64_t rank, struct arena *arena,
              struct region *region)
{
    if (!member->whole.tensor || member->form == FORM_UNKNOWN)
        return false;
    struct cutting cutting = cut(view, member, rank, false);
    struct box *box = &cutting.box;
    if (member->form == FORM_PER_SHARD) { /* every element is the same count */
        box->start[0] = box->size[0] == view->spec.ranks ? rank : 0;
        box->size[0] = min_i64(box->size[0], 1);
    }
    *region = member->whole;
    region->start = arena_copy(arena, box->start, (size_t)box->ndim * sizeof(int64_t));
    region->size = arena_copy(arena, box->size, (size_t)box->ndim * sizeof(int64_t));
    if (view->spec.mesh.at[0].kind == CUT_FLAT && member->form == FORM_POINT) {
        region->flat = true;
        region->flat_count = divide_up(volume(box->size, box->ndim), view->spec.mesh.at[0].parts);
        region->flat_start = cutting.flat_index * region->flat_count;
    }
    return true;
}
