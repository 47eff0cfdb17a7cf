#include "overlay/change.h"

#include <unistd.h>

#include "base/checked.h"
#include "store/disk.h"
#include "tensor/cast.h"

enum { BLOCK_BYTES = 1 << 20 };

struct data_file {
    int fd;
    char *name;
};

static void close_data(struct overlay *overlay, struct data_file *file, bool committed)
{
    if (file->name && !committed)
        overlay_remove_data(overlay, file->name);
    if (file->name)
        close(file->fd);
    free(file->name);
}

static int check_padding(const struct region *value, int64_t real, char *block, struct error *err)
{
    size_t size = dtype_size(value->dtype);
    for (uint64_t at = (uint64_t)real * size, end = region_bytes(value); at < end; at += BLOCK_BYTES) {
        size_t length = min_u64(BLOCK_BYTES, end - at);
        if (region_read(value, value->dtype, at, length, block, err) < 0)
            return -1;
        for (size_t i = 0; i < length; i++)
            if (block[i] & (dtype_is_float(value->dtype) && (i + 1) % size == 0 ? 0x7f : 0xff)) /* -0.0 is zero too */
                return fail(err, EINVAL, "its padding, past element %lld, is not zero", (long long)real);
    }
    return 0;
}

/* Streams the first `count` elements to a durable file. */
static int write_data(struct overlay *overlay, const struct region *value, int64_t count, struct data_file *file,
                      struct error *err)
{
    if (overlay_prepare(overlay, err) < 0 || (file->fd = overlay_create_data(overlay, &file->name, err)) < 0)
        return -1;
    char *block = xmalloc(BLOCK_BYTES);
    int rc = check_padding(value, count, block, err);
    for (uint64_t at = 0, end = (uint64_t)count * dtype_size(value->dtype); rc == 0 && at < end; at += BLOCK_BYTES) {
        size_t length = min_u64(BLOCK_BYTES, end - at);
        rc = region_read(value, value->dtype, at, length, block, err) < 0
                 ? -1
                 : disk_write(file->fd, block, length, (int64_t)at, overlay->data_folder, err);
    }
    free(block);
    if (rc == 0 && fsync(file->fd) < 0)
        rc = fail_errno(err, "cannot write %s", overlay->data_folder);
    return rc < 0 ? -1 : disk_sync(overlay->data_folder, err);
}

static void drop_files(struct overlay *overlay, sqlite3_stmt *rows)
{
    while (database_next(&overlay->db, rows))
        vec_push(&overlay->dropped, xstrdup(column_text(rows, 0)));
}

static void drop_patches(struct overlay *overlay, const char *path)
{
    drop_files(overlay, database_query(&overlay->db, "SELECT file FROM patches WHERE path = ?", "s", path));
    database_run(&overlay->db, "DELETE FROM patches WHERE path = ?", "s", path);
}

/* Patches that the new one hides entirely are dropped, so that writing again and again takes no more disk. */
static void add_patch(struct overlay *overlay, const char *path, const struct region *part, const char *file,
                      int64_t now)
{
    struct database *db = &overlay->db;
    struct box box = region_box(part);
    struct shape_text offsets = ints_text(box.start, box.ndim), sizes = ints_text(box.size, box.ndim);
    int64_t first = min_i64(part->flat_start, volume(box.size, box.ndim)), count = region_real_count(part);
    if (count == shape_count(&part->tensor->shape))
        drop_patches(overlay, path);
#define SAME_PLACE "FROM patches WHERE path = ? AND offsets = ? AND sizes = ? AND flat_start = ? AND flat_count = ?"
    drop_files(overlay,
               database_query(db, "SELECT file " SAME_PLACE, "sssii", path, offsets.text, sizes.text, first, count));
    database_run(db, "DELETE " SAME_PLACE, "sssii", path, offsets.text, sizes.text, first, count);
    database_run(db, "INSERT INTO patches VALUES(NULL,?,?,?,?,?,?)", "sssiis", path, offsets.text, sizes.text, first,
                 count, file);
    database_run(db, "UPDATE changes SET changed_ns = ? WHERE path = ?", "is", now, path);
}

static void add_change(struct overlay *overlay, const struct entry *entry, const char *base, const void *constant,
                       int64_t now)
{
    const struct tensor *tensor = entry->tensor;
    database_run(&overlay->db, "INSERT OR IGNORE INTO changes VALUES(?,?,?,?,?,?,?,?,?)", "ssssssbii", entry->path,
                 entry->fqn, entry->state, dtype_name(tensor->dtype), shape_text(&tensor->shape).text, base, constant,
                 constant ? dtype_size(tensor->dtype) : 0, (int64_t)entry->is_number, now);
}

/* A master refers to the saved weight, and so takes no disk; only a weight that has been written is copied. */
static int copy_written_weight(struct overlay *overlay, const struct entry *weight, const struct entry *master,
                               int64_t now, struct error *err)
{
    struct region value = region_whole(weight->tensor), whole = region_whole(master->tensor);
    struct data_file file = {0};
    value.dtype = whole.dtype;
    int rc = write_data(overlay, &value, region_count(&value), &file, err);
    if (rc == 0)
        add_patch(overlay, master->path, &whole, file.name, now);
    close_data(overlay, &file, rc == 0);
    return rc;
}

struct primer {
    struct overlay *overlay;
    const struct snapshot *snapshot;
    const struct priming *priming;
    const json_t *new_group;
    const char *written; /* the state whose value the user is giving */
    int64_t now;         /* 0 while only looking */
    size_t count;
};

static int prime_state(struct primer *primer, const struct parameter *parameter, const struct initial_state *state,
                       struct arena *arena, struct error *err)
{
    struct tensor tensor;
    tensor_init(&tensor, state->dtype, &state->shape);
    struct entry entry = {path_of_state(arena, parameter->fqn, state->name),
                          ROLE_STATE,
                          parameter->fqn,
                          state->name,
                          &tensor,
                          .is_number = state->is_number};
    if (state->inexact && !primer->overlay->options->inexact && !text_is(state->name, primer->written))
        return fail(err, EINVAL, "%s: %s; pass --inexact to prime it all the same", entry.path, state->inexact);
    primer->count++;
    if (primer->now)
        add_change(primer->overlay, &entry, state->is_master ? BASE_WEIGHT : BASE_CONSTANT,
                   state->is_master ? NULL : state->value, primer->now);
    if (primer->priming && primer->priming->report && (primer->now || primer->priming->dry_run))
        primer->priming->report(primer->priming->context, entry.path, state);
    return primer->now && state->is_master && parameter->weight->changed_ns
               ? copy_written_weight(primer->overlay, parameter->weight, &entry, primer->now, err)
               : 0;
}

static int prime_parameter(struct primer *primer, const char *fqn, struct error *err)
{
    const struct snapshot *snapshot = primer->snapshot;
    const struct parameter *known = map_get(&snapshot->by_fqn, fqn);
    struct parameter parameter = known ? *known
                                       : (struct parameter){fqn, .weight = snapshot_weight(snapshot, fqn),
                                                            .group_number = json_array_size(snapshot->groups)};
    if (!known && !parameter.weight)
        return fail(err, ENOENT, "%s: the model has no such parameter", fqn);
    if (!known && json_integer_value(json_object_get(snapshot->catalog->facts, "named_by")) == NAMED_NONE)
        return fail(err, EINVAL, "%s: may be one of the optimizer's unnamed ids; name them with --names first", fqn);
    parameter.group = parameter.group ? parameter.group : primer->new_group;
    initial_states plan = {0};
    struct arena arena = {0};
    int rc = plan_missing(snapshot, &parameter, true, &plan, err);
    vec_each (state, &plan)
        rc = rc < 0 ? rc : prime_state(primer, &parameter, state, &arena, err);
    vec_free(&plan);
    arena_free(&arena);
    return rc;
}

static void store_groups(struct overlay *overlay, const json_t *groups)
{
    struct buffer text = {0};
    json_write(&text, groups);
    database_run(&overlay->db, "UPDATE overlay SET groups = ?", "s", groups ? buffer_text(&text) : NULL);
    buffer_free(&text);
}

/* Slips that a trainer would notice only at its first step, such as YAML's reading 3e-4 as text. */
static int check_options(const json_t *group, const json_t *before, struct error *err)
{
    const char *key;
    const json_t *was;
    json_object_foreach ((json_t *)before, key, was) {
        const json_t *option = json_object_get(group, key);
        double number;
        if (json_is_number(was) && !json_to_number(option, &number) && (json_is_string(option) || text_is(key, "lr")))
            return fail(err, EINVAL, "`%s` must be a number, without quotes", key);
        if (json_is_array(was) && option && !json_is_array(option) && !json_is_null(option))
            return fail(err, EINVAL, "`%s` must be a list of %zu values, in brackets", key, json_array_size(was));
    }
    return 0;
}

static int check_new_group(const struct optimizer_kind *kind, const json_t *group, struct error *err)
{
    json_t *defaults = optimizer_defaults(kind);
    int rc = check_options(group, defaults, err);
    json_decref(defaults);
    return rc < 0 ? fail_in(err, "--set") : 0;
}

/* For a checkpoint with no optimizer at all. Primed parameters join the one group by themselves. */
static json_t *make_group(const struct snapshot *snapshot, const struct priming *priming)
{
    bool has_state = snapshot->exemplars[json_array_size(snapshot->groups)].plain;
    json_t *group = snapshot->chosen && !json_array_size(snapshot->groups) && !has_state
                        ? optimizer_defaults(snapshot->chosen)
                        : NULL;
    json_object_update(group, (json_t *)priming->options);
    json_object_set_new(group, "params", json_array());
    return group;
}

static int prime_all(struct primer *primer, struct priming *priming, struct error *err)
{
    json_t *group = make_group(primer->snapshot, priming);
    int rc = json_object_size(priming->options) && !group
                 ? fail(err, EINVAL,
                        "--set is for a checkpoint without an optimizer; edit param_groups.json in a mount instead")
                 : 0;
    if (group)
        rc = check_new_group(primer->snapshot->chosen, group, err);
    primer->new_group = group;
    priming->made_group = group != NULL;
    vec_each (fqn, &priming->fqns)
        rc = rc < 0 ? rc : prime_parameter(primer, *fqn, err);
    if (group && primer->now) {
        json_t *groups = json_pack("[O]", group);
        vec_each (fqn, &priming->fqns) /* SGD without momentum has no state that would bring them in */
            if (!primer->count)
                json_array_append_new(json_object_get(group, "params"), json_text(*fqn));
        store_groups(primer->overlay, groups);
        json_decref(groups);
    }
    json_decref(group);
    return rc;
}

int change_prime(struct overlay *overlay, struct priming *priming, struct error *err)
{
    /* Look first, so that nothing is made on disk where there is nothing to do. */
    struct snapshot *snapshot = overlay_snapshot(overlay);
    struct primer primer = {overlay, snapshot, priming};
    int rc = prime_all(&primer, priming, err);
    snapshot_drop(snapshot);
    if (rc < 0 || priming->dry_run || !(primer.count || (priming->made_group && priming->fqns.count)))
        return rc;
    primer = (struct primer){overlay, NULL, priming};
    if (overlay_begin(overlay, &primer.now, err) < 0)
        return -1;
    primer.snapshot = overlay->current;
    return overlay_end(overlay, prime_all(&primer, priming, err), err);
}

/* A number of any type may go to a 0-dim tensor; it is converted here, into `scalar`. */
static int convert(const struct region *part, struct tensor *value, struct tensor *scalar, struct arena *arena,
                   struct region *converted, struct error *err)
{
    struct shape wanted = region_shape(part);
    enum dtype from = value->dtype, to = part->tensor->dtype;
    *converted = region_whole(value);
    if (!shape_equal(&value->shape, &wanted))
        return fail(err, EINVAL, "the value has shape %s, not %s", shape_text(&value->shape).text,
                    shape_text(&wanted).text);
    if (from == to || (DTYPES[from].class == DTYPES[to].class && cast_is_target(dtype_part(to)))) {
        converted->dtype = to;
        return 0;
    }
    double number;
    uint8_t element[16];
    if (part->tensor->shape.ndim > 0 || DTYPES[from].class == CLASS_COMPLEX || DTYPES[from].class == CLASS_PACKED)
        return fail(err, EINVAL, "the value's dtype is %s, which is not cast to %s", dtype_name(from), dtype_name(to));
    if (region_read_number(converted, &number, err) < 0)
        return -1;
    if (!cast_from_double(element, to, number))
        return fail(err, EINVAL, "the value %g does not fit the dtype %s", number, dtype_name(to));
    struct box box = box_whole(&wanted);
    tensor_init(scalar, to, &wanted);
    tensor_add_piece(scalar, arena, &box, source_of_constant(element, to), 0);
    *converted = region_whole(scalar);
    return 0;
}

static int commit_patch(struct overlay *overlay, const char *path, const struct region *part, const char *file,
                        struct error *err)
{
    struct primer primer = {overlay};
    if (overlay_begin(overlay, &primer.now, err) < 0)
        return -1;
    const struct entry *entry = snapshot_find(primer.snapshot = overlay->current, path);
    if (!entry || entry->tensor->dtype != part->tensor->dtype ||
        !shape_equal(&entry->tensor->shape, &part->tensor->shape))
        return overlay_end(overlay, fail(err, ESTALE, "it was reverted while the value was being written"), err);
    bool is_saved = catalog_find(overlay->catalog, path);
    primer.written = entry->state;
    int rc = is_saved ? 0 : prime_parameter(&primer, entry->fqn, err);
    if (is_saved)
        add_change(overlay, entry, BASE_SAVED, NULL, primer.now);
    add_patch(overlay, path, part, file, primer.now);
    return overlay_end(overlay, rc, err);
}

int change_write(struct overlay *overlay, const char *path, const struct region *part, struct tensor *value,
                 struct error *err)
{
    struct tensor scalar = {0};
    struct arena arena = {0};
    struct region converted;
    struct data_file file = {0};
    int rc = convert(part, value, &scalar, &arena, &converted, err) < 0 ||
                     write_data(overlay, &converted, region_real_count(part), &file, err) < 0
                 ? -1
                 : commit_patch(overlay, path, part, file.name, err);
    close_data(overlay, &file, rc == 0);
    tensor_release(&scalar);
    arena_free(&arena);
    return rc;
}

/* Tools such as jq write 1.0 as 1, and an optimizer may mind. */
static void keep_reals(json_t *now, const json_t *before)
{
    const char *key;
    json_t *member;
    size_t i;
    json_array_foreach (now, i, member) {
        if (json_is_integer(member) && json_is_real(json_array_get(before, i)))
            json_array_set_new(now, i, json_real(json_number_value(member)));
        else
            keep_reals(member, json_array_get(before, i));
    }
    json_object_foreach (now, key, member) {
        if (json_is_integer(member) && json_is_real(json_object_get(before, key)))
            json_object_set_new(now, key, json_real(json_number_value(member)));
        else
            keep_reals(member, json_object_get(before, key));
    }
}

static int check_groups(const struct snapshot *snapshot, const json_t *groups, struct error *err)
{
    struct map seen = {0};
    const json_t *group, *name;
    size_t g, i;
    int rc = json_is_array(groups) ? 0 : fail(err, EINVAL, "it must be a list of groups");
    json_array_foreach (groups, g, group) {
        if (rc == 0 && !json_is_array(json_object_get(group, "params")))
            rc = fail(err, EINVAL, "group %zu has no list of `params`", g);
        rc = rc < 0 ? rc : check_options(group, json_array_get(snapshot->groups, 0), err);
        json_array_foreach (json_object_get(group, "params"), i, name) {
            const char *fqn = json_string_value(name);
            if (rc == 0 && (!fqn || (!snapshot_weight(snapshot, fqn) && !map_get(&snapshot->by_fqn, fqn))))
                rc = fail(err, EINVAL, "group %zu lists %s, which is no parameter's name", g, fqn ? fqn : "something");
            else if (rc == 0 && map_get(&seen, fqn))
                rc = fail(err, EINVAL, "%s is listed twice", fqn);
            else if (rc == 0)
                map_put(&seen, fqn, fqn);
        }
    }
    map_free(&seen);
    return rc;
}

int change_groups(struct overlay *overlay, json_t *groups, struct error *err)
{
    int64_t now;
    if (overlay_begin(overlay, &now, err) < 0)
        return -1;
    int rc = groups ? check_groups(overlay->current, groups, err) : 0;
    keep_reals(groups, overlay->current->groups);
    store_groups(overlay, groups);
    return overlay_end(overlay, rc, err);
}

int change_revert(struct overlay *overlay, const strings *paths, struct error *err)
{
    int64_t now;
    if (overlay_begin(overlay, &now, err) < 0)
        return -1;
    vec_each (path, paths) {
        drop_patches(overlay, *path);
        database_run(&overlay->db, "DELETE FROM changes WHERE path = ?", "s", *path);
    }
    return overlay_end(overlay, 0, err);
}
