#include "overlay/snapshot.h"

#include "base/checked.h"
#include "overlay/initial.h"
#include "tensor/cast.h"

const struct entry *snapshot_find(const struct snapshot *snapshot, const char *path)
{
    return map_get(&snapshot->by_path, path);
}

const struct entry *snapshot_weight(const struct snapshot *snapshot, const char *fqn)
{
    return map_get_in(&snapshot->by_fqn, snapshot, fqn);
}

const struct entry *parameter_state(const struct parameter *parameter, const char *state)
{
    for (size_t i = 0; parameter && i < parameter->states.count; i++)
        if (text_is(parameter->states.at[i]->state, state))
            return parameter->states.at[i];
    return NULL;
}

const struct shape *parameter_shape(const struct parameter *parameter)
{
    if (parameter->weight)
        return &parameter->weight->tensor->shape;
    const struct shape *largest = NULL;
    vec_each (each, &parameter->states) {
        const struct shape *shape = &(*each)->tensor->shape;
        if (state_is_known((*each)->state) && state_form_of((*each)->state, shape, shape) == FORM_POINT &&
            (!largest || shape->ndim > largest->ndim))
            largest = shape;
    }
    return largest;
}

static struct tensor *new_tensor(struct snapshot *snapshot, enum dtype dtype, const struct shape *shape)
{
    struct tensor *tensor = arena_new(&snapshot->arena, struct tensor);
    tensor_init(tensor, dtype, shape);
    vec_push(&snapshot->tensors, tensor);
    return tensor;
}

static struct entry *add_entry(struct snapshot *snapshot, struct entry entry)
{
    struct entry *kept = arena_copy(&snapshot->arena, &entry, sizeof entry);
    vec_push(&snapshot->entries, kept);
    map_put(&snapshot->by_path, kept->path, kept);
    if (kept->role == ROLE_MODEL)
        map_put_in(&snapshot->by_fqn, snapshot, kept->fqn, kept);
    return kept;
}

static void add_base(struct snapshot *snapshot, struct tensor *tensor, struct source source)
{
    struct box whole = box_whole(&tensor->shape);
    tensor_add_piece(tensor, &snapshot->arena, &whole, source, 0)->copy = UINT32_MAX;
}

static int damaged_overlay(const struct database *db, const char *path, struct error *err)
{
    return fail(err, EIO,
                "%s: its record of %s does not fit the checkpoint; `ckptfs revert` drops the overlay, and --no-overlay "
                "reads without it",
                db->path, path);
}

/* Later patches get lower copies, so that the last write wins. */
static int add_patches(struct snapshot *snapshot, struct entry *entry, struct database *db, const char *folder,
                       struct error *err)
{
    struct tensor *tensor = entry->tensor;
    boxes unwritten = {0};
    uint32_t copy = 0;
    bool sound = true;
    if (shape_count(&tensor->shape))
        vec_push(&unwritten, box_whole(&tensor->shape));
    sqlite3_stmt *rows = database_query(
        db, "SELECT offsets, sizes, flat_start, flat_count, file FROM patches WHERE path = ? ORDER BY id DESC", "s",
        entry->path);
    while (database_next(db, rows)) {
        struct shape start = shape_parse(column_text(rows, 0)), size = shape_parse(column_text(rows, 1));
        struct box box = box_of(start.dim, size.dim, size.ndim), parts[MAX_RANGE_BOXES];
        int64_t first = column_int(rows, 2), count = column_int(rows, 3);
        const char *name = column_text(rows, 4);
        sound = sound && box_fits(&box, &tensor->shape) && first >= 0 && count >= 0 &&
                range_fits((uint64_t)first, (uint64_t)count, (uint64_t)shape_count(&size)) && name &&
                path_is_confined(name);
        if (!sound)
            continue;
        struct file *file = file_new(NULL, arena_format(&snapshot->arena, "%s/%s", folder, name));
        struct source source = {
            .kind = SOURCE_WINDOW, .final = true, .window = {file, 0, (uint64_t)count * dtype_size(tensor->dtype)}};
        vec_push(&snapshot->files, file);
        struct piece *piece = tensor_add_piece(tensor, &snapshot->arena, &box, source, 0);
        piece->flat_start = first;
        piece->flat_count = count;
        piece->copy = copy++;
        for (int i = box_split_range(&box, first, count, parts); i-- > 0;)
            boxes_subtract(&unwritten, &parts[i]);
    }
    if (copy)
        entry->origin = unwritten.count ? ORIGIN_PARTIAL : ORIGIN_WRITTEN;
    entry->shards = copy + (unwritten.count || !copy);
    vec_free(&unwritten);
    return sound ? 0 : damaged_overlay(db, entry->path, err);
}

static struct entry state_entry(struct snapshot *snapshot, const char *fqn, const char *state)
{
    struct arena *arena = &snapshot->arena;
    enum named_by named_by = (enum named_by)json_integer_value(json_object_get(snapshot->catalog->facts, "named_by"));
    return (struct entry){path_of_state(arena, fqn, state), ROLE_STATE,      arena_strdup(arena, fqn),
                          arena_strdup(arena, state),       .saved_key = "", .named_by = named_by};
}

static int apply_change(struct snapshot *snapshot, sqlite3_stmt *row, struct database *db, const char *folder,
                        struct error *err)
{
    enum { PATH, FQN, STATE, DTYPE, SHAPE, BASE, CONSTANT, IS_NUMBER, CHANGED_NS };
    const char *path = column_text(row, PATH), *fqn = column_text(row, FQN), *base = column_text(row, BASE);
    enum dtype dtype = dtype_from_torch(column_text(row, DTYPE));
    struct shape shape = shape_parse(column_text(row, SHAPE));
    if (!path || !fqn || !dtype || !shape_is_sane(&shape))
        return damaged_overlay(db, path ? path : "a tensor", err);
    struct entry *entry = map_get(&snapshot->by_path, path);
    const struct entry *under =
        catalog_find(snapshot->catalog, text_is(base, BASE_WEIGHT) ? path_of_weight(&snapshot->arena, fqn) : path);
    struct source source = {.kind = SOURCE_TENSOR, .tensor = under ? under->tensor : NULL};
    if (text_is(base, BASE_CONSTANT) && sqlite3_column_bytes(row, CONSTANT) == (int)dtype_size(dtype))
        source = source_of_constant(sqlite3_column_blob(row, CONSTANT), dtype);
    else if (!source.tensor || !shape_equal(&source.tensor->shape, &shape) ||
             (source.tensor->dtype != dtype && !(cast_is_target(dtype) && dtype_is_float(source.tensor->dtype))))
        return damaged_overlay(db, path, err);
    if (!entry && !column_text(row, STATE))
        return damaged_overlay(db, path, err);
    if (!entry)
        entry = add_entry(snapshot, state_entry(snapshot, fqn, column_text(row, STATE)));
    entry->tensor = new_tensor(snapshot, dtype, &shape);
    entry->origin = ORIGIN_PRIMED;
    entry->is_number = column_int(row, IS_NUMBER);
    entry->changed_ns = column_int(row, CHANGED_NS);
    entry->stored_id = 0;
    entry->tied_to = NULL;
    add_base(snapshot, entry->tensor, source);
    return add_patches(snapshot, entry, db, folder, err);
}

static int apply_overlay(struct snapshot *snapshot, struct database *db, const char *folder, struct error *err)
{
    int rc = 0;
    for (sqlite3_stmt *rows = database_query(db, "SELECT changed_ns, groups FROM overlay", "");
         database_next(db, rows);) {
        snapshot->changed_ns = column_int(rows, 0);
        json_decref(snapshot->groups);
        snapshot->groups = json_from_text(column_text(rows, 1));
        if (column_text(rows, 1) && !json_is_array(snapshot->groups))
            rc = damaged_overlay(db, "param_groups.json", err);
    }
    sqlite3_stmt *rows = database_query(
        db, "SELECT path, fqn, state, dtype, shape, base, constant, is_number, changed_ns FROM changes ORDER BY rowid",
        "");
    while (database_next(db, rows))
        rc = rc < 0 ? rc : apply_change(snapshot, rows, db, folder, err);
    return database_check(db, err) < 0 ? -1 : rc;
}

static struct parameter *parameter_named(struct snapshot *snapshot, const char *fqn)
{
    struct parameter *parameter = map_get(&snapshot->by_fqn, fqn);
    if (!parameter) {
        parameter = arena_new(&snapshot->arena, struct parameter);
        *parameter =
            (struct parameter){arena_strdup(&snapshot->arena, fqn), path_of_state(&snapshot->arena, fqn, NULL),
                               snapshot_weight(snapshot, fqn), .group_number = json_array_size(snapshot->groups)};
        map_put(&snapshot->by_fqn, parameter->fqn, parameter);
        vec_push(&snapshot->parameters, parameter);
    }
    return parameter;
}

static void join_group(struct parameter *parameter, const json_t *group, size_t number)
{
    parameter->group = group;
    parameter->group_number = number;
}

static void gather_parameters(struct snapshot *snapshot)
{
    json_t *group, *name;
    size_t g, i;
    json_array_foreach (snapshot->groups, g, group)
        json_array_foreach (json_object_get(group, "params"), i, name)
            if (json_is_string(name))
                join_group(parameter_named(snapshot, json_string_value(name)), group, g);
    vec_each (each, &snapshot->entries) {
        const struct entry *entry = *each;
        if (entry->role != ROLE_STATE)
            continue;
        struct parameter *parameter = parameter_named(snapshot, entry->fqn);
        vec_push(&parameter->states, entry);
        /* Where there is one group, a newly primed parameter can only be in that. */
        if (!parameter->group && !catalog_find(snapshot->catalog, entry->path) && !strchr(entry->state, '.') &&
            json_array_size(snapshot->groups) == 1) {
            join_group(parameter, json_array_get(snapshot->groups, 0), 0);
            json_array_append_new(json_object_get(parameter->group, "params"), json_text(parameter->fqn));
        }
        struct entry *weight = (struct entry *)parameter->weight;
        if (weight && weight->is_master && text_is(entry->state, MASTER) && entry->changed_ns) {
            weight->tensor = entry->tensor;
            weight->origin = entry->origin;
            weight->changed_ns = entry->changed_ns;
            weight->stored_id = 0;
        }
    }
}

static void add_missing(struct snapshot *snapshot, struct parameter *parameter)
{
    initial_states plan = {0};
    struct error err;
    if (plan_missing(snapshot, parameter, false, &plan, &err) < 0)
        parameter->trouble = arena_strdup(&snapshot->arena, err.text);
    vec_each (state, &plan) {
        struct entry entry = state_entry(snapshot, parameter->fqn, state->name);
        entry.tensor = new_tensor(snapshot, state->dtype, &state->shape);
        entry.origin = ORIGIN_MISSING;
        entry.is_number = state->is_number;
        add_base(snapshot, entry.tensor, source_of_constant(state->value, state->dtype));
        vec_push(&parameter->missing, add_entry(snapshot, entry));
    }
    vec_free(&plan);
}

struct snapshot *snapshot_make(struct catalog *catalog, const struct optimizer_kind *chosen, struct database *db,
                               const char *folder, struct error *err)
{
    struct snapshot *snapshot = xcalloc(1, sizeof *snapshot);
    snapshot->references = 1;
    snapshot->catalog = catalog;
    snapshot->chosen = chosen;
    vec_each (entry, &catalog->entries)
        add_entry(snapshot, *entry);
    if (db && apply_overlay(snapshot, db, folder, err) < 0) {
        snapshot_drop(snapshot);
        return NULL;
    }
    if (!snapshot->groups)
        snapshot->groups = json_deep_copy(json_object_get(catalog->facts, "groups"));
    gather_parameters(snapshot);
    find_exemplars(snapshot);
    vec_each (parameter, &snapshot->parameters)
        add_missing(snapshot, *parameter);
    return snapshot;
}

struct snapshot *snapshot_hold(struct snapshot *snapshot)
{
    snapshot->references++;
    return snapshot;
}

void snapshot_drop(struct snapshot *snapshot)
{
    if (!snapshot || --snapshot->references > 0)
        return;
    vec_each (tensor, &snapshot->tensors)
        tensor_release(*tensor);
    vec_each (file, &snapshot->files)
        file_free(*file);
    vec_each (parameter, &snapshot->parameters) {
        vec_free(&(*parameter)->states);
        vec_free(&(*parameter)->missing);
    }
    vec_free(&snapshot->tensors);
    vec_free(&snapshot->files);
    vec_free(&snapshot->parameters);
    vec_free(&snapshot->entries);
    map_free(&snapshot->by_path);
    map_free(&snapshot->by_fqn);
    json_decref(snapshot->groups);
    json_decref(snapshot->any_group);
    arena_free(&snapshot->arena);
    free(snapshot);
}

int snapshot_digest(const struct snapshot *snapshot, const struct entry *entry, char digest[DIGEST_SIZE],
                    _Atomic uint64_t *done, struct error *err)
{
    struct region whole = region_whole(entry->tensor);
    if (entry->stored_id && !entry->tensor->damaged &&
        catalog_get_digest(snapshot->catalog, entry->stored_id, digest)) {
        if (done)
            *done += region_bytes(&whole);
        return 0;
    }
    if (digest_region(&whole, digest, done, err) < 0)
        return fail_in(err, "%s", entry->path);
    if (entry->stored_id)
        catalog_put_digest(snapshot->catalog, entry->stored_id, digest);
    return 0;
}
