/* The rows of an overlay's database, both ways: how a change is stored, and which edit a row stands for.
 * docs/state.md describes the tables. */
#include "base/checked.h"
#include "overlay/store.h"

static const char *const BASE_NAMES[] = {
    [BASE_SAVED] = "saved", [BASE_CONSTANT] = "constant", [BASE_WEIGHT] = "weight"};

#define SELECT_CHANGES \
    "SELECT path, fqn, state, dtype, shape, base, constant, is_number, changed_ns, rowid FROM changes"
enum { PATH, FQN, STATE, DTYPE, SHAPE, BASE, CONSTANT, IS_NUMBER, CHANGED_NS, NUMBER };

int rows_refuse(const struct database *db, const char *path, struct error *err)
{
    return fail(err, EIO,
                "%s: its record of %s does not fit the checkpoint; `ckptfs revert` drops the overlay, and --no-overlay "
                "reads without it",
                db->path, path ? path : "a tensor");
}

static bool read_change(sqlite3_stmt *row, struct change *change)
{
    *change = (struct change){.fqn = column_text(row, FQN),
                              .state = column_text(row, STATE),
                              .dtype = dtype_from_torch(column_text(row, DTYPE)),
                              .shape = shape_parse(column_text(row, SHAPE)),
                              .is_number = column_int(row, IS_NUMBER),
                              .changed_ns = column_int(row, CHANGED_NS),
                              .number = min_i64(max_i64(column_int(row, NUMBER), 0), INT64_MAX / 2)};
    for (size_t base = 0; base < COUNT_OF(BASE_NAMES); base++)
        if (text_is(column_text(row, BASE), BASE_NAMES[base]))
            change->base = (enum base)base;
    if (!column_text(row, PATH) || !change->fqn || !change->dtype || !shape_is_sane(&change->shape))
        return false;
    if (change->base != BASE_CONSTANT)
        return true;
    if (sqlite3_column_bytes(row, CONSTANT) != (int)dtype_size(change->dtype))
        return false;
    memcpy(change->constant, sqlite3_column_blob(row, CONSTANT), dtype_size(change->dtype));
    return true;
}

static bool read_patches(struct overlay *overlay, const char *path, struct change *change, struct arena *arena)
{
    bool sound = true;
    sqlite3_stmt *rows = database_query(
        &overlay->db,
        "SELECT offsets, sizes, flat_start, flat_count, file FROM patches WHERE path = ? ORDER BY id DESC", "s", path);
    while (database_next(&overlay->db, rows)) {
        struct shape start = shape_parse(column_text(rows, 0)), size = shape_parse(column_text(rows, 1));
        const char *name = column_text(rows, 4);
        sound = sound && start.ndim == size.ndim && name && path_is_confined(name);
        if (sound)
            vec_push(&change->patches,
                     (struct patch){.box = box_of(start.dim, size.dim, size.ndim),
                                    .first = column_int(rows, 2),
                                    .count = column_int(rows, 3),
                                    .file = arena_format(arena, "%s/%s", overlay->data_folder, name)});
    }
    return sound;
}

static int apply_row(struct overlay *overlay, struct editor *editor, sqlite3_stmt *row, struct error *err)
{
    struct change change;
    struct arena arena = {0};
    const char *path = column_text(row, PATH);
    struct edit edit = {.kind = EDIT_SET, .path = path ? path + strspn(path, "0123456789:") : NULL, .change = &change};
    bool fits = read_change(row, &change) && read_patches(overlay, path, &change, &arena) &&
                editor_apply(editor, &edit, err) == 0;
    vec_free(&change.patches);
    arena_free(&arena);
    return fits ? 0 : rows_refuse(&overlay->db, edit.path, err);
}

/* Returns how many rows there were. */
static int64_t apply_rows(struct overlay *overlay, struct editor *editor, sqlite3_stmt *rows, struct error *err)
{
    int64_t count = 0;
    for (; database_next(&overlay->db, rows); count++) {
        if (apply_row(overlay, editor, rows, err) < 0) {
            sqlite3_reset(rows);
            return -1;
        }
    }
    return count;
}

static int apply_groups_text(struct overlay *overlay, struct editor *editor, const char *text, struct error *err)
{
    json_t *groups = json_from_text(text);
    bool fits = (!text || json_is_array(groups)) &&
                editor_apply(editor, &(struct edit){.kind = EDIT_GROUPS, .groups = groups}, err) == 0;
    json_decref(groups);
    return fits ? 0 : rows_refuse(&overlay->db, "param_groups.json", err);
}

static int apply_groups(struct overlay *overlay, struct editor *editor, bool even_if_saved, struct error *err)
{
    sqlite3_stmt *row = database_query(&overlay->db, "SELECT groups FROM overlay", "");
    const char *text = database_next(&overlay->db, row) ? column_text(row, 0) : NULL;
    int rc = text || even_if_saved ? apply_groups_text(overlay, editor, text, err) : 0;
    sqlite3_reset(row);
    return rc;
}

static const struct model *finish(struct overlay *overlay, struct editor *editor, bool failed, struct error *err)
{
    const struct model *model = editor_end(editor, database_number(&overlay->db, "SELECT changed_ns FROM overlay"));
    if (database_check(&overlay->db, err) == 0 && !failed)
        return model;
    model_drop(model);
    return NULL;
}

const struct model *rows_apply_sealed(struct overlay *overlay, const struct model *model, int64_t edit,
                                      const char *groups, struct error *err)
{
    static const char sealed[] = SELECT_CHANGES " WHERE path GLOB ? || ':*' ORDER BY rowid";
    struct editor *editor = editor_begin(model, NULL);
    bool failed = (groups && apply_groups_text(overlay, editor, groups, err) < 0) ||
                  apply_rows(overlay, editor, database_query(&overlay->db, sealed, "i", edit), err) < 0;
    return finish(overlay, editor, failed, err);
}

const struct model *rows_apply_all(struct overlay *overlay, struct error *err)
{
    static const char unsealed[] = SELECT_CHANGES " WHERE coalesce(path, '') NOT GLOB '[0-9]*' ORDER BY rowid";
    const struct model *edited = edits_apply_all(overlay, err);
    if (!edited)
        return NULL;
    struct editor *editor = editor_begin(edited, NULL);
    bool failed = apply_groups(overlay, editor, false, err) < 0 ||
                  apply_rows(overlay, editor, database_query(&overlay->db, unsealed, ""), err) < 0;
    const struct model *model = finish(overlay, editor, failed, err);
    model_drop(edited);
    return model;
}

static int apply_path(struct overlay *overlay, struct editor *editor, const char *path, struct error *err)
{
    int64_t count =
        apply_rows(overlay, editor, database_query(&overlay->db, SELECT_CHANGES " WHERE path = ?", "s", path), err);
    if (count != 0)
        return count < 0 ? -1 : 0;
    return editor_apply(editor, &(struct edit){.kind = EDIT_RESET, .path = path}, err);
}

const struct model *rows_apply_touched(struct overlay *overlay, struct error *err)
{
    struct editor *editor = editor_begin(overlay->current, NULL);
    bool failed = overlay->touched_groups && apply_groups(overlay, editor, true, err) < 0;
    for (size_t i = 0; !failed && i < overlay->touched.count; i++)
        failed = apply_path(overlay, editor, overlay->touched.at[i], err) < 0;
    return finish(overlay, editor, failed, err);
}

static void touch(struct overlay *overlay, const char *path)
{
    strings *touched = &overlay->touched;
    if (!touched->count || !text_is(touched->at[touched->count - 1], path))
        vec_push(touched, arena_strdup(&overlay->arena, path));
}

void rows_add_change(struct overlay *overlay, const char *path, const struct change *change)
{
    bool is_constant = change->base == BASE_CONSTANT;
    database_run(&overlay->db, "INSERT OR IGNORE INTO changes VALUES(?,?,?,?,?,?,?,?,?)", "ssssssbii", path,
                 change->fqn, change->state, dtype_name(change->dtype), shape_text(&change->shape).text,
                 BASE_NAMES[change->base], is_constant ? change->constant : NULL,
                 is_constant ? dtype_size(change->dtype) : 0, (int64_t)change->is_number, overlay->now);
    touch(overlay, path);
}

/* Takes the rows of a DELETE's twin, which selects the files of the patches that are about to go. */
static void drop_files(struct overlay *overlay, sqlite3_stmt *rows)
{
    while (database_next(&overlay->db, rows))
        if (column_text(rows, 0))
            vec_push(&overlay->dropped, arena_strdup(&overlay->arena, column_text(rows, 0)));
}

static void drop_patches(struct overlay *overlay, const char *path)
{
    drop_files(overlay, database_query(&overlay->db, "SELECT file FROM patches WHERE path = ?", "s", path));
    database_run(&overlay->db, "DELETE FROM patches WHERE path = ?", "s", path);
}

/* Patches that the new one hides entirely are dropped, so that writing again and again takes no more disk. */
void rows_add_patch(struct overlay *overlay, const char *path, const struct region *part, const char *file)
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
    database_run(db, "UPDATE changes SET changed_ns = ? WHERE path = ?", "is", overlay->now, path);
    touch(overlay, path);
}

void rows_drop(struct overlay *overlay, const char *path)
{
    drop_patches(overlay, path);
    database_run(&overlay->db, "DELETE FROM changes WHERE path = ?", "s", path);
    touch(overlay, path);
}

void rows_set_groups(struct overlay *overlay, const json_t *groups)
{
    struct buffer text = {0};
    json_write(&text, groups);
    database_run(&overlay->db, "UPDATE overlay SET groups = ?", "s", groups ? buffer_text(&text) : NULL);
    buffer_free(&text);
    rows_set_groups_time(&overlay->db, overlay->now);
    overlay->touched_groups = true;
}

/* An older release passes over this table, so the time counts only beside the text that it was recorded for. */
void rows_set_groups_time(struct database *db, int64_t changed_ns)
{
    database_script(db, "CREATE TABLE IF NOT EXISTS groups_time(groups TEXT, changed_ns INT); DELETE FROM groups_time");
    database_run(db, "INSERT INTO groups_time SELECT groups, ? FROM overlay", "i", changed_ns);
}

int64_t rows_groups_time(struct database *db)
{
    return database_number(db, "SELECT count(*) FROM sqlite_master WHERE name = 'groups_time'")
               ? database_number(db, "SELECT changed_ns FROM groups_time WHERE groups = (SELECT groups FROM overlay)")
               : 0;
}
