#include "convert/refill.h"

#include "base/checked.h"
#include "tensor/derive.h"
#include "tensor/region.h"

struct piece_location {
    uint64_t file, start; /* the file's serial number, and the offset of the first element */
    const struct piece *piece;
    const struct entry *entry; /* the template's */
};

/* Of the entries that share a piece, a state comes first, since its parameter is the one that has the other states. */
static int compare_locations(const void *left, const void *right)
{
    const struct piece_location *a = left, *b = right;
    int order = compare_i64((int64_t)a->file, (int64_t)b->file);
    order = order ? order : compare_i64((int64_t)a->start, (int64_t)b->start);
    order = order ? order : compare_i64(b->entry->role, a->entry->role);
    return order ? order : compare_i64(a->entry->number, b->entry->number);
}

void locations_find(struct locations *locations, const struct fit *fit, struct report *report)
{
    entry_list entries = {0};
    struct error err;
    *locations = (struct locations){.fit = fit};
    model_entries(fit->template, &entries);
    vec_each (entry, &entries) {
        struct tensor *stored = (*entry)->role == ROLE_EXTRA ? NULL : (*entry)->stored;
        if (stored && tensor_pieces(stored, &err) < 0)
            report_refusal(report, "the template cannot be read: %s", err.text);
        for (size_t i = 0; stored && !report->refusal && i < stored->pieces.count; i++) {
            const struct piece *piece = &stored->pieces.at[i];
            const struct source *source = &piece->source;
            if (source->kind == SOURCE_WINDOW && source->packing)
                report_refusal(report, "the template's %s is compressed; give one as its trainer saves it",
                               source->window.file->name);
            else if (source->kind == SOURCE_WINDOW && piece_count(piece, stored->shape.ndim) > 0)
                vec_push(&locations->sorted, (struct piece_location){.file = source->window.file->serial,
                                                                     .start = source->window.offset + source->skip,
                                                                     .piece = piece,
                                                                     .entry = *entry});
        }
    }
    vec_sort(&locations->sorted, compare_locations);
    vec_free(&entries);
}

void locations_free(struct locations *locations)
{
    vec_free(&locations->sorted);
}

/* The first location that is not before this offset of the file. */
static size_t first_from(const struct locations *locations, uint64_t file, uint64_t start)
{
    size_t low = 0, high = locations->sorted.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        const struct piece_location *at = &locations->sorted.at[middle];
        if (at->file < file || (at->file == file && at->start < start))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

bool locations_include(const struct locations *locations, const struct file *file)
{
    return first_from(locations, file->serial, 0) < first_from(locations, file->serial + 1, 0);
}

static void release_tensor(void *tensor)
{
    tensor_release(tensor);
}

struct tensor *tensor_of_array(struct arena *arena, const struct array *array)
{
    struct tensor *tensor = arena_new(arena, struct tensor);
    struct box whole = box_whole(&array->shape);
    tensor_init(tensor, array->dtype, &array->shape);
    arena_defer(arena, release_tensor, tensor);
    tensor_add_piece(tensor, arena, &whole, source_of_array(array, arena), 0);
    return tensor;
}

struct filler {
    const struct fit *fit;
    struct refill request;
    struct arena *arena;
    struct report *report;
    VEC(struct tensor *) parts;
    enum dtype dtype;
};

static const struct entry *fitted_entry(const struct filler *filler, const struct entry *entry)
{
    const struct param *param =
        filler->request.param ? filler->request.param : model_param_at(filler->fit->model, entry->number);
    const char *state = filler->request.state ? filler->request.state : entry->state;
    return state ? param_state(param, state) : param->weight;
}

/* The elements of the piece, as one row. NULL if the fitted model has none for it. */
static struct tensor *values_at(struct filler *filler, const struct piece_location *location)
{
    const struct entry *entry = fitted_entry(filler, location->entry);
    const struct piece *piece = location->piece;
    if (!entry || !shape_equal(&entry->tensor->shape, &location->entry->stored->shape))
        return NULL;
    struct tensor *values = entry->tensor;
    int ndim = values->shape.ndim;
    for (int axis = 0; axis < ndim; axis++)
        values = tensor_slice(filler->arena, values, axis, piece->start[axis], piece->size[axis], 1);
    report_written(filler->report, entry->path);
    if (piece->flat_count < 0)
        return values;
    values = tensor_reshape(filler->arena, values, &(struct shape){.ndim = 1, .dim = {volume(piece->size, ndim)}});
    return tensor_slice(filler->arena, values, 0, piece->flat_start, piece->flat_count, 1);
}

static bool has_strides_of(const struct piece_location *location, const struct source *array, const struct shape *shape)
{
    const int64_t *strides = location->piece->source.strides;
    if (!strides || !array->strides)
        return !strides && !array->strides;
    struct shape size = shape_of(location->piece->size, location->entry->stored->shape.ndim);
    return shape_equal(&size, shape) && memcmp(strides, array->strides, (size_t)shape->ndim * sizeof *strides) == 0;
}

static void add_part(struct filler *filler, struct tensor *part)
{
    part = tensor_reshape(filler->arena, part, &(struct shape){.ndim = 1, .dim = {shape_count(&part->shape)}});
    filler->dtype = filler->dtype ? filler->dtype : part->dtype;
    vec_push(&filler->parts, tensor_cast(filler->arena, part, filler->dtype));
}

/* Where the template is cut in ways that its reader may not have followed, a gap that is not zero is no padding. */
static bool add_padding(struct filler *filler, int64_t start, int64_t end)
{
    static const uint8_t zero[MAX_ELEMENT_BYTES];
    const struct array *array = filler->request.array;
    int64_t stored = min_i64(end, shape_count(&array->shape)) - start;
    if (end <= start)
        return true;
    if (!filler->request.is_padded || array->shape.ndim != 1)
        return false;
    if (filler->report && stored > 0 && !filler->fit->template->from->traits.order_known &&
        !tensors_agree(tensor_slice(filler->arena, tensor_of_array(filler->arena, array), 0, start, stored, 1),
                       tensor_constant(filler->arena, array->dtype, &(struct shape){.ndim = 1, .dim = {stored}}, zero)))
        return false;
    add_part(filler, tensor_constant(filler->arena, filler->dtype ? filler->dtype : array->dtype,
                                     &(struct shape){.ndim = 1, .dim = {end - start}}, zero));
    return true;
}

/* Lays the pieces that start within the array end to end; with `only_whole`, just one that fills it. False if they do
 * not fit. */
static bool add_pieces(struct filler *filler, const struct locations *locations, bool only_whole)
{
    const struct array *array = filler->request.array;
    struct source source = source_of_array(array, filler->arena);
    uint64_t file = source.window.file->serial, start = source.window.offset + source.skip,
             size = dtype_size(array->dtype);
    int64_t count = shape_count(&array->shape), filled = 0, last = -1;
    size_t end = first_from(locations, file, start + (source.strides ? 1 : (uint64_t)count * size));
    for (size_t i = first_from(locations, file, start); i < end; i++) {
        const struct piece_location *location = &locations->sorted.at[i];
        int64_t first = (int64_t)((location->start - start) / size),
                length = piece_count(location->piece, location->entry->stored->shape.ndim);
        bool is_tie = first == last && first + length == filled;
        if (location->entry->stored->dtype != array->dtype || !has_strides_of(location, &source, &array->shape) ||
            length > count - first || (first < filled && !is_tie) || (only_whole && length != count))
            continue;
        struct tensor *values = is_tie && filler->request.state ? NULL : values_at(filler, location);
        if (is_tie)
            continue;
        if (!values || !add_padding(filler, filled, first))
            return false;
        add_part(filler, values);
        last = first;
        filled = first + length;
    }
    return (filled || !only_whole) && add_padding(filler, filled, max_i64(count, filler->request.count)) &&
           filler->parts.count;
}

struct tensor *refill(const struct locations *locations, struct refill request, struct arena *arena,
                      struct report *report)
{
    struct filler filler = {.fit = locations->fit, .request = request, .arena = arena, .report = report};
    struct tensor *whole = NULL;
    if (!request.array->storage.packing &&
        (add_pieces(&filler, locations, true) || (!filler.parts.count && add_pieces(&filler, locations, false))))
        whole = tensor_concat(arena, filler.parts.at, filler.parts.count, 0);
    vec_free(&filler.parts);
    return whole && shape_count(&whole->shape) == shape_count(&request.array->shape)
               ? tensor_reshape(arena, whole, &request.array->shape)
               : whole;
}
