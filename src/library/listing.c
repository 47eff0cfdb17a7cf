/* Lists a checkpoint's tensors, its folders, and the tensors' statistics. */
#include "audit/stats_table.h"
#include "library/handles.h"
#include "tree/glob_set.h"

/* Copies the strings into one allocation, behind the pointers to them. */
static char **pack(const strings *names)
{
    size_t bytes = (names->count + 1) * sizeof(char *);
    vec_each (name, names)
        bytes += strlen(*name) + 1;
    char **list = xcalloc(1, bytes), *next = (char *)(list + names->count + 1);
    for (size_t i = 0; i < names->count; i++) {
        list[i] = next;
        next = stpcpy(next, names->at[i]) + 1;
    }
    return list;
}

static int list_tensors(void *context, struct error *err)
{
    (void)err;
    struct request *request = context;
    entry_list tensors = {0};
    strings paths = {0};
    select_tensors(&(struct glob_set){0}, node_model(&request->checkpoint->top), &tensors);
    vec_each (entry, &tensors)
        vec_push(&paths, (*entry)->path);
    request->result = pack(&paths);
    vec_free(&paths);
    vec_free(&tensors);
    return 0;
}

static int list_folder(void *context, struct error *err)
{
    struct request *request = context;
    struct node folder;
    if (node_resolve_typed(&request->checkpoint->top, request->path, &folder, err) < 0)
        return -1;
    struct arena arena = {0};
    children list = {0};
    strings names = {0};
    node_list(&folder, &arena, &list);
    vec_each (child, &list)
        vec_push(&names, child->name);
    request->result = folder.type == NODE_FOLDER ? pack(&names) : NULL;
    vec_free(&names);
    vec_free(&list);
    arena_free(&arena);
    node_release(&folder);
    return request->result ? 0 : fail(err, ENOTDIR, "%s: is not a folder", request->path);
}

char **ckptfs_list(struct ckptfs_checkpoint *checkpoint, const char *folder, struct ckptfs_error *error)
{
    struct request request = {.checkpoint = checkpoint, .path = folder};
    return library_request(folder ? list_folder : list_tensors, request, error);
}

static int write_stats(const entry_list *tensors, struct buffer *out, struct error *err)
{
    struct measurement *rows = xcalloc(tensors->count, sizeof *rows);
    struct table table = {.columns = STATS_COLUMNS, .width = STATS_WIDTH};
    int rc = 0;
    for (size_t i = 0; i < tensors->count; i++)
        rows[i].entry = tensors->at[i];
    measure(rows, tensors->count, &(struct progress){0});
    for (size_t i = 0; i < tensors->count; i++) {
        if (rc == 0 && rows[i].failure)
            rc = fail(err, EIO, "%s: %s", rows[i].entry->path, rows[i].failure);
        else if (rc == 0)
            measurement_add_row(&table, &rows[i]);
        free(rows[i].failure);
    }
    if (rc == 0)
        table_write(&table, TABLE_JSON, out);
    table_free(&table);
    free(rows);
    return rc;
}

static int list_stats(void *context, struct error *err)
{
    struct request *request = context;
    const struct model *model = node_model(&request->checkpoint->top);
    struct glob_set globs = {0};
    struct buffer text = {0};
    entry_list tensors = {0};
    for (const char *const *glob = request->words; *glob; glob++)
        glob_set_add(&globs, *glob);
    select_tensors(&globs, model, &tensors);
    int rc = glob_set_check(&globs, model, NULL, err) < 0 ? -1 : write_stats(&tensors, &text, err);
    request->result = rc < 0 ? NULL : buffer_text(&text);
    vec_free(&tensors);
    glob_set_free(&globs);
    return rc;
}

char *ckptfs_private_stats(struct ckptfs_checkpoint *checkpoint, const char *const *globs, struct ckptfs_error *error)
{
    return library_request(list_stats, (struct request){.checkpoint = checkpoint, .words = globs}, error);
}
