/* --resize NAME:AXIS=N */
#include <inttypes.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/checked.h"
#include "store/disk.h"
#include "surgery/planner.h"
#include "tensor/cast.h"
#include "tensor/region.h"

/* A new row has had no gradient, so what sums gradients starts at zero. What divides a step must not: a row with a
 * second moment of zero and an old step count would take huge first steps. TorchRec's table stands before its names. */
static const char *const START_AT_ZERO[] = {
    "exp_avg", "momentum_buffer", "grad_avg", "prev", "prev_iter", "row_counter", "mu", "trace", "mu", NULL};
static const char *const START_AT_MEAN[] = {
    MASTER,           "nu",        "nu_max", "ax",        "exp_avg_sq", "max_exp_avg_sq", "exp_inf",   "square_avg",
    "acc_delta",      "variance",  "sum",    "step_size", "row_var",    "col_var",        "momentum2", "exp_avg_sq_row",
    "exp_avg_sq_col", "momentum1", "nu",     NULL};

struct resizing {
    struct planner *planner;
    int axis;
    int64_t size;
    const struct tensor *averaged; /* the last tensor whose mean was taken */
    double *mean;
};

/* Adds up the rows in float64, in one pass over the tensor. */
static int sum_rows(struct tensor *tensor, int axis, double *sums, struct error *err)
{
    enum { BLOCK = 128 << 10 };
    const struct shape *shape = &tensor->shape;
    struct region region = region_whole(tensor);
    size_t size = dtype_size(tensor->dtype);
    int64_t total = shape_count(shape), inner = volume(shape->dim + axis + 1, shape->ndim - axis - 1);
    double *numbers = xcalloc(BLOCK, sizeof *numbers + size);
    int rc = 0;
    for (int64_t first = 0; first < total; first += BLOCK) {
        int64_t count = min_i64(BLOCK, total - first);
        rc = region_read(&region, tensor->dtype, (uint64_t)first * size, (size_t)count * size, numbers + BLOCK, err);
        if (rc < 0)
            break;
        cast_to_doubles(numbers, numbers + BLOCK, tensor->dtype, (size_t)count);
        for (int64_t done = 0, run; done < count; done += run) {
            int64_t at = first + done;
            double *into = sums + at / inner / shape->dim[axis] * inner + at % inner;
            run = min_i64(inner - at % inner, count - done);
            for (int64_t i = 0; i < run; i++)
                into[i] += numbers[done + i];
        }
    }
    free(numbers);
    return rc;
}

static int take_mean(struct resizing *resizing, const struct entry *entry, int axis, int64_t count, struct error *err)
{
    if (resizing->averaged == entry->tensor)
        return 0;
    free(resizing->mean);
    resizing->averaged = entry->tensor;
    resizing->mean = xcalloc((size_t)count + 1, sizeof *resizing->mean);
    if (sum_rows(entry->tensor, axis, resizing->mean, err) < 0)
        return fail_in(err, "%s", entry->path);
    for (int64_t i = 0; i < count; i++)
        resizing->mean[i] /= (double)entry->tensor->shape.dim[axis];
    return 0;
}

static void close_file(void *context)
{
    struct file *file = context;
    close(file->fd);
    file_free(file);
}

/* All the rows of one option share a file in memory, since a glob may name thousands of tensors. */
static int add_row(struct planner *planner, enum dtype dtype, const struct shape *shape, const void *bytes,
                   struct error *err)
{
    struct surgery *surgery = planner->surgery;
    struct window window = surgery->values.count
                               ? surgery->values.at[surgery->values.count - 1]->pieces.at->source.window
                               : (struct window){0};
    if (!window.file) {
        int fd = memfd_create("ckptfs", MFD_CLOEXEC);
        if (fd < 0)
            return fail_errno(err, "cannot keep the new rows");
        window.file = file_adopt(fd, "the new rows");
        arena_defer(&surgery->pool->arena, close_file, window.file);
    }
    window.offset += window.length;
    window.length = (uint64_t)shape_count(shape) * dtype_size(dtype);
    surgery_add_window(surgery, dtype, shape, window);
    return disk_write(window.file->fd, bytes, window.length, (int64_t)window.offset, window.file->name, err);
}

/* A weight's row is its master's, rounded, as all its other rows are. */
static json_t *mean_row(struct resizing *resizing, const struct entry *entry, const struct entry *master, int axis,
                        struct error *err)
{
    const struct entry *source = master ? master : entry;
    struct shape shape = entry->tensor->shape;
    shape.dim[axis] = 1;
    size_t count = (size_t)shape_count(&shape);
    if (take_mean(resizing, source, axis, (int64_t)count, err) < 0)
        return NULL;
    char *rounded = xcalloc(2 * count + 1, sizeof(double)), *row = rounded + count * sizeof(double);
    cast(rounded, source->tensor->dtype, resizing->mean, DT_FLOAT64, count);
    cast(row, entry->tensor->dtype, rounded, source->tensor->dtype, count);
    int rc = add_row(resizing->planner, entry->tensor->dtype, &shape, row, err);
    free(rounded);
    return rc < 0 ? NULL : json_pack("{s:I}", "value", (json_int_t)resizing->planner->surgery->values.count - 1);
}

static bool starts_at_zero(const struct param *param, const struct entry *entry)
{
    const char *name = entry->state ? text_last(entry->state, '.') : "";
    bool has_second = false; /* FBGEMM calls the first state `momentum1`, whichever moment it is. */
    for (size_t i = 0; i < param->state_count; i++)
        has_second |=
            text_matches_any(param->states[i]->state, (const char *const[]){"*exp_avg_sq", "*momentum2", NULL});
    return text_matches_any(name, START_AT_ZERO) || (text_is(name, "momentum1") && has_second);
}

static json_t *new_rows(struct resizing *resizing, const struct param *param, const struct entry *entry,
                        const struct entry *master, int axis, struct error *err)
{
    enum dtype dtype = entry->tensor->dtype;
    if (starts_at_zero(param, entry))
        return recipe_of_fill((uint8_t[MAX_ELEMENT_BYTES]){0}, dtype);
    if (entry->state && !text_matches_any(text_last(entry->state, '.'), START_AT_MEAN))
        error_set(err, EINVAL, "what the new rows of %s should hold is not known; --drop optim/%s first", entry->path,
                  param->fqn);
    else if (!dtype_is_float(dtype) || !entry->tensor->shape.dim[axis])
        error_set(err, EINVAL, "%s is %s %s, which has no mean; give the whole of it with --drop and --set",
                  entry->path, dtype_name(dtype), shape_text(&entry->tensor->shape).text);
    else
        return mean_row(resizing, entry, master, axis, err);
    return NULL;
}

static int resize_entry(struct resizing *resizing, const struct param *param, const struct entry *entry,
                        const struct entry *master, struct error *err)
{
    int axis;
    if (entry_axis(entry, resizing->axis, &axis, err) < 0)
        return -1;
    if (axis < 0)
        return 0;
    struct shape shape = entry->tensor->shape;
    int64_t old = shape.dim[axis];
    shape.dim[axis] = resizing->size;
    if (!shape_is_sane(&shape))
        return fail(err, EINVAL, "%s would be past the limit of a tensor's size", entry->path);
    if (dtype_size(entry->tensor->dtype) == 1 && entry->tensor->dtype != DT_BOOL)
        return fail(err, EINVAL,
                    "%s is %s, whose scales would no longer fit; export it with --as dtype=T and edit that",
                    entry->path, dtype_name(entry->tensor->dtype));
    json_t *rows = resizing->size > old ? new_rows(resizing, param, entry, master, axis, err) : NULL;
    if (resizing->size > old && !rows)
        return -1;
    planner_report(resizing->planner, entry->path, "%s to %s%s", shape_text(&entry->tensor->shape).text,
                   shape_text(&shape).text,
                   !rows                           ? ""
                   : json_object_get(rows, "fill") ? ", with zeros"
                                                   : ", with the mean");
    json_t *parts = json_pack("[o]", recipe_of_range(0, min_i64(old, resizing->size)));
    if (rows) {
        json_object_set_new(rows, "count", json_integer(resizing->size - old));
        json_array_append_new(parts, rows);
    }
    planner_tensor(resizing->planner, entry, json_pack("{s:i,s:o}", "axis", axis, "parts", parts));
    return 0;
}

/* The weights come first and then the master, so that its mean is taken once. */
static int resize_tie(struct resizing *resizing, const param_list *names, struct error *err)
{
    const struct param *first = names->at[0];
    const struct entry *master = param_state(first, MASTER);
    if (resizing->axis >= first->shape->ndim)
        return fail(err, EINVAL, "%s has shape %s, and so no axis %d", first->fqn, shape_text(first->shape).text,
                    resizing->axis);
    int64_t old = first->shape->dim[resizing->axis];
    if (old == resizing->size)
        return 0;
    master = master && master->form == FORM_POINT && dtype_is_float(master->tensor->dtype) ? master : NULL;
    vec_each (name, names)
        if (check_states_are_plain(*name, err) < 0 ||
            ((*name)->weight && resize_entry(resizing, *name, (*name)->weight, master, err) < 0))
            return -1;
    if (master && resize_entry(resizing, first, master, NULL, err) < 0)
        return -1;
    vec_each (name, names)
        for (size_t i = 0; i < (*name)->state_count; i++)
            if (!(master && (*name)->states[i] == master) &&
                resize_entry(resizing, *name, (*name)->states[i], NULL, err) < 0)
                return -1;
    config_follow_size(resizing->planner, names, resizing->axis, old, resizing->size);
    return 0;
}

int plan_resize(struct planner *planner, const char *argument, struct error *err)
{
    const char *colon = strrchr(argument, ':');
    int64_t numbers[2];
    if (!colon || !text_scan(colon + 1, "#=#", numbers) || numbers[0] >= MAX_AXES || numbers[1] < 1)
        return fail(err, EINVAL, "must be NAME:AXIS=N, such as lm_head.weight:0=32064, with N from 1 up");
    if (check_states_are_named(planner->model, err) < 0)
        return -1;
    const char *name = arena_strndup(planner->arena, argument, (size_t)(colon - argument));
    const struct param *named = find_param(planner->model, name);
    struct resizing resizing = {.planner = planner, .axis = (int)numbers[0], .size = numbers[1]};
    struct map done = {0};
    int rc = 0;
    named = named ? named : find_implied_owner(planner, name);
    model_each_param (param, planner->model) {
        if (rc < 0 || !param->shape || map_get(&done, param->fqn) ||
            !(named ? param == named : glob_names_weight(planner, name, param)))
            continue;
        param_list names = {0};
        find_tie(planner, param, &names);
        vec_each (each, &names)
            map_put(&done, (*each)->fqn, *each);
        rc = resize_tie(&resizing, &names, err);
        vec_free(&names);
    }
    rc = done.count ? rc : no_such_name(planner, name, err);
    map_free(&done);
    free(resizing.mean);
    return rc;
}
