/* What can be learnt of a tensor's health without reading it. */
#include "base/checked.h"
#include "tensor/arithmetic.h"
#include "tensor/layout.h"

static int compare_places(const struct piece *a, const struct piece *b, int ndim)
{
    int order = compare_i64(a->copy, b->copy);
    for (int axis = 0; order == 0 && axis < ndim; axis++)
        order = compare_i64(a->start[axis], b->start[axis]);
    for (int axis = 0; order == 0 && axis < ndim; axis++)
        order = compare_i64(a->size[axis], b->size[axis]);
    order = order ? order : compare_i64(a->flat_start, b->flat_start);
    return order ? order : compare_i64(a->flat_count, b->flat_count);
}

static int compare_pieces(const void *a, const void *b, void *ndim)
{
    int order = compare_places(a, b, *(int *)ndim);
    return order ? order : compare_i64(((const struct piece *)a)->rank, ((const struct piece *)b)->rank);
}

static void number_replicas(struct tensor *tensor)
{
    struct piece *pieces = tensor->pieces.at;
    size_t count = tensor->pieces.count;
    int ndim = tensor->shape.ndim;
    bool increasing = true;
    for (size_t i = 1; increasing && i < count; i++)
        increasing = compare_places(&pieces[i - 1], &pieces[i], ndim) < 0;
    if (increasing)
        return;
    qsort_r(pieces, count, sizeof *pieces, compare_pieces, &ndim);
    for (size_t i = 1, first = 0; i < count; i++) {
        if (compare_places(&pieces[first], &pieces[i], ndim) != 0)
            first = i;
        else if (piece_count(&pieces[i], ndim) > 0)
            pieces[i].copy += (uint32_t)(i - first);
    }
}

static void dispute(void *unused, struct piece *a, struct piece *b)
{
    (void)unused;
    if (piece_file(a) && piece_file(b))
        a->source.kind = b->source.kind = SOURCE_DISPUTED;
}

static int check_traced(void *unused, struct tensor *tensor, const struct selection *part, struct error *err);

static int check_piece(void *tensor, struct piece *piece, const struct selection *part, struct error *err)
{
    if (piece->source.kind == SOURCE_TENSOR)
        return derivation_trace(piece->source.tensor, part, check_traced, NULL, err);
    return piece_check(piece, tensor, err);
}

static int check_box(struct tensor *tensor, const struct box *box, struct error *err)
{
    struct selection selection;
    selection_of_box(&selection, box);
    return derivation_trace(tensor, &selection, check_traced, NULL, err);
}

static int check_traced(void *unused, struct tensor *tensor, const struct selection *part, struct error *err)
{
    const struct derivation *how = tensor->derivation;
    if (!how)
        return tensor_pieces(tensor, err) < 0 ? -1
                                              : layout_cover(tensor->layout, part, false, check_piece, tensor, err);
    if (how->kind == DERIVED_SCALED) {
        struct box scales = derivation_scales_of(how, part);
        if (check_box(how->inputs[1], &scales, err) < 0)
            return -1;
    }
    for (size_t i = 0; i < (how->kind == DERIVED_SCALED ? 1 : how->count); i++) {
        struct selection needed = how->kind == DERIVED_PRODUCT ? arithmetic_factor_of(how, (int)i, part) : *part;
        if (derivation_trace(how->inputs[i], &needed, check_traced, unused, err) < 0)
            return -1;
    }
    return 0;
}

int tensor_check(struct tensor *tensor, struct error *err)
{
    struct box whole = box_whole(&tensor->shape);
    return check_box(tensor, &whole, err);
}

bool tensor_is_compressed(struct tensor *tensor)
{
    while (tensor->derivation && tensor->derivation->count)
        tensor = tensor->derivation->inputs[0];
    return tensor_pieces(tensor, &(struct error){0}) == 0 && tensor->pieces.count && tensor->pieces.at->source.packing;
}

void tensor_survey(struct tensor *tensor, const char *name, struct problems *problems)
{
    struct error err;
    number_replicas(tensor);
    layout_find_overlaps(tensor, dispute, NULL);

    /* The usual case needs no layout: the first copy is sound and adds up to the whole. */
    int64_t held = 0, count = shape_count(&tensor->shape);
    bool disputed = false;
    vec_each (piece, &tensor->pieces) {
        disputed |= piece->source.kind == SOURCE_DISPUTED;
        if (piece->copy == 0 && held < count && piece_check(piece, tensor, &err) == 0)
            held += piece_count(piece, tensor->shape.ndim);
    }
    if (held == count && !disputed)
        return;
    if (disputed) { /* overlapping blocks would be counted twice, and could hide a gap */
        size_t kept = 0;
        vec_each (piece, &tensor->pieces) {
            if (piece->source.kind == SOURCE_DISPUTED)
                problems_add_about(problems,
                                   (struct problem){.severity = PROBLEM_DAMAGE, .kind = PROBLEM_OVERLAP, .path = name},
                                   "the shard of rank %d in %s overlaps another, so neither is used", piece->rank,
                                   piece->source.window.file->name);
            else
                tensor->pieces.at[kept++] = *piece;
        }
        tensor->pieces.count = kept;
    }
    struct layout *layout = layout_build(tensor);
    struct box whole = box_whole(&tensor->shape);
    struct selection all;
    selection_of_box(&all, &whole);
    tensor->damaged = layout_cover(layout, &all, false, check_piece, tensor, &err) < 0;
    layout_free(layout);
    if (tensor->damaged)
        problems_add_about(problems,
                           (struct problem){.severity = PROBLEM_DAMAGE, .kind = PROBLEM_UNREADABLE, .path = name}, "%s",
                           err.text);
}
