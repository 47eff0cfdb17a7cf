/* Rewrites one file of a template. A file is rewritten once when it is planned, to report on it and to learn its size,
 * and again whenever it is opened, so that the plan of a thousand ranks holds none of their pickles. */
#include "base/checked.h"
#include "codec/pickle_json.h"
#include "codec/safetensors.h"
#include "export/resume.h"

struct pickling {
    struct torch_writer *writer;
    const struct rewriter *rewriter;
    size_t *storages; /* for each held tensor, the number of its storage, counted from 1 */
};

static void write_held(void *context, const char *path)
{
    const struct pickling *pickling = context;
    const struct held_tensor *held = rewriter_referent(pickling->rewriter, path);
    size_t *storage = &pickling->storages[held - pickling->rewriter->held.at];
    struct region region = region_whole(held->tensor);
    if (held->is_number) {
        torch_writer_number(pickling->writer, &region, held->name);
    } else if (*storage) {
        torchsave_write_tensor(&pickling->writer->pickle, region.dtype, &held->tensor->shape, *storage - 1);
    } else {
        torch_writer_tensor(pickling->writer, &region, held->name);
        *storage = pickling->writer->storages.count;
    }
}

void write_rewritten(struct torch_writer *writer, const struct rewriter *rewriter, struct value value)
{
    struct pickling pickling = {
        .writer = writer, .rewriter = rewriter, .storages = xcalloc(rewriter->held.count, sizeof(size_t))};
    const char *obstacle = value_obstacle(value, UNPICKLER_FREE);
    if (obstacle)
        error_set(&writer->failure, EINVAL, "the template holds what cannot be written again: %s", obstacle);
    else
        pickle_value(&writer->pickle, value,
                     value_obstacle(value, UNPICKLER_WEIGHTS_ONLY) ? UNPICKLER_FREE : UNPICKLER_WEIGHTS_ONLY,
                     write_held, &pickling);
    free(pickling.storages);
}

static void free_rewriter(void *rewriter)
{
    rewriter_free(rewriter);
}

struct rewriter *export_rewriter(struct export *export, const struct fit *fit, struct report *report)
{
    struct rewriter *rewriter = arena_new(&export->arena, struct rewriter);
    *rewriter = (struct rewriter){
        .carrier = {.fit = fit, .report = report, .heap = export->values, .arena = &export->arena}, .rank = NONE};
    arena_defer(&export->arena, free_rewriter, rewriter);
    return rewriter;
}

/* Fills `out` with the new file. */
typedef int file_rewriter(struct rewriter *rewriter, const struct mirrored *mirrored, struct vfile *out,
                          struct error *err);

static int rewrite_torch(struct rewriter *rewriter, const struct mirrored *mirrored, struct vfile *out,
                         struct error *err)
{
    struct torchsave save;
    struct torch_writer writer;
    int rc = torchsave_open(&save, (struct packed){.window = window_whole(mirrored->file)}, false, err);
    if (rc == 0 && (text_after(value_class(save.root), "__torch__") || save.window.offset ||
                    (!save.folder && !pickle_persistent_count(save.pickle) &&
                     locations_include(rewriter->locations, mirrored->file))))
        rc = fail(err, EINVAL, "%s: is not a file as torch.save writes it", mirrored->file->name);
    if (rc == 0) {
        rewriter->save = &save;
        struct value value = rewrite(rewriter, mirrored->label, save.root);
        torch_writer_begin(&writer);
        if (!save.folder && !pickle_persistent_count(save.pickle) && save.window.length == pickle_length(save.pickle) &&
            !rewriter->held.count) {
            write_rewritten(&writer, rewriter, value); /* It was a bare pickle, and stays one. */
            pickle_op(&writer.pickle, OP_STOP);
            buffer_add(&out->bytes, writer.pickle.data, writer.pickle.length);
            buffer_free(&writer.pickle);
        } else {
            write_rewritten(&writer, rewriter, value);
            torch_writer_end(&writer, out);
        }
        rc = writer.failure.code ? fail(err, EINVAL, "%s: %s", mirrored->file->name, writer.failure.text) : 0;
    }
    torchsave_close(&save);
    return rc;
}

struct keyed_array {
    const char *key;
    struct array array;
};

static int compare_offsets(const void *left, const void *right)
{
    const struct window *a = &((const struct keyed_array *)left)->array.storage.window,
                        *b = &((const struct keyed_array *)right)->array.storage.window;
    return a->offset != b->offset ? compare_i64((int64_t)a->offset, (int64_t)b->offset)
                                  : compare_i64((int64_t)a->length, (int64_t)b->length);
}

/* The header stays as it is, since every tensor keeps its key, dtype, shape and place. */
static int rewrite_safetensors(struct rewriter *rewriter, const struct mirrored *mirrored, struct vfile *out,
                               struct error *err)
{
    struct safetensors image;
    VEC(struct keyed_array) arrays = {0};
    int rc = safetensors_open(&image, window_whole(mirrored->file), err);
    for (size_t i = 0; rc == 0 && i < image.names.count; i++) {
        vec_push(&arrays, (struct keyed_array){.key = image.names.at[i]});
        rc = safetensors_array(&image, image.names.at[i], &arrays.at[i].array, err);
    }
    vec_sort(&arrays, compare_offsets);
    struct site top = site_of_file(&rewriter->carrier, mirrored->label, mirrored->rank, (struct cursor){0});
    uint64_t end = image.data.offset;
    if (rc == 0)
        vfile_add_window(out, (struct window){.file = mirrored->file, .length = end});
    for (size_t i = 0; rc == 0 && i < arrays.count; i++) {
        const struct array *array = &arrays.at[i].array;
        struct site site = site_below(&rewriter->carrier, &top, arrays.at[i].key, (struct cursor){0});
        struct region region = region_whole(rewrite_array(rewriter, &site, array));
        if (array->lost || array->storage.window.offset != end)
            rc = fail(err, EINVAL, "%s: its tensors do not lie end to end", mirrored->file->name);
        vfile_add_region(out, &region, array->dtype, site.name);
        end += array->storage.window.length;
    }
    vec_free(&arrays);
    safetensors_close(&image);
    return rc;
}

struct rewriting {
    struct mirrored mirrored;
    file_rewriter *rewrite;
};

static int rewrite_file(const struct export *export, const struct rewriting *rewriting, struct report *report,
                        struct vfile *out, struct error *err)
{
    const struct conversion *conversion = export->conversion;
    struct rewriter rewriter = {
        .carrier = {.fit = &conversion->fit, .report = report, .heap = pickle_new(), .arena = &out->arena},
        .locations = &conversion->locations,
        .rank = rewriting->mirrored.rank,
        .holds_copy = rewriting->mirrored.holds_copy};
    int rc = rewriting->rewrite(&rewriter, &rewriting->mirrored, out, err);
    pickle_free(rewriter.carrier.heap);
    rewriter_free(&rewriter);
    return rc;
}

static void build_rewritten(const struct export *export, const struct export_file *file, struct vfile *out)
{
    struct error err;
    if (rewrite_file(export, file->subject, NULL, out, &err) < 0 && !out->refusal)
        out->refusal = xformat("the template cannot be read any more: %s", err.text);
}

static bool add_rewritten(struct export *export, const char *name, struct rewriting rewriting)
{
    struct report *report = &export->conversion->report;
    struct vfile *trial = vfile_new();
    struct error err;
    size_t changes = report->changes;
    if (rewrite_file(export, &rewriting, report, trial, &err) < 0)
        report_refusal(report, "the template cannot be rewritten: %s", err.text);
    uint64_t size = vfile_finish(trial);
    vfile_free(trial);
    if (changes == report->changes)
        return false;
    export_add(export, name, build_rewritten, arena_copy(&export->arena, &rewriting, sizeof rewriting))->size_plus_one =
        size + 1;
    return true;
}

bool mirror_torch(struct export *export, const char *name, struct mirrored mirrored)
{
    return add_rewritten(export, name, (struct rewriting){.mirrored = mirrored, .rewrite = rewrite_torch});
}

bool mirror_safetensors(struct export *export, const char *name, struct mirrored mirrored)
{
    return add_rewritten(export, name, (struct rewriting){.mirrored = mirrored, .rewrite = rewrite_safetensors});
}

struct export_file *export_add_json(struct export *export, const char *name, struct value value)
{
    struct buffer text = {0};
    value_write_json(&text, value);
    struct export_file *file = export_add_text(export, name, buffer_text(&text));
    buffer_free(&text);
    return file;
}

static struct pickle *read_json(struct file *file)
{
    struct buffer text = {0};
    struct error ignored;
    struct pickle *saved = window_read_text(window_whole(file), &text, &ignored) < 0
                               ? NULL
                               : pickle_from_json(buffer_text(&text), text.length, file->name, &ignored);
    buffer_free(&text);
    return saved;
}

bool mirror_json(struct export *export, const char *name, struct mirrored mirrored)
{
    struct report *report = &export->conversion->report;
    size_t changes = report->changes;
    struct pickle *saved = read_json(mirrored.file);
    struct rewriter *rewriter = export_rewriter(export, &export->conversion->fit, report);
    if (saved) {
        struct value value = rewrite(rewriter, mirrored.label, pickle_root(saved));
        if (changes != report->changes)
            export_add_json(export, name, value);
    }
    pickle_free(saved);
    return changes != report->changes;
}

/* The table of states for the ids in a file that holds a bare list of groups. */
static struct value table_for_groups(struct export *export, struct rewriter *rewriter, struct file *file)
{
    struct torchsave save;
    struct error ignored;
    struct value table = {0}, dict = value_new_dict(export->values, NULL, 0);
    if (torchsave_open(&save, (struct packed){.window = window_whole(file)}, false, &ignored) == 0) {
        dict_add(export->values, dict, "state", value_new_dict(export->values, NULL, 0));
        dict_add(export->values, dict, "param_groups", save.root);
        table = value_get(rewrite(rewriter, "", dict), "state");
    }
    torchsave_close(&save);
    return table;
}

static const char *sibling_name(struct arena *arena, const char *name, const char *leaf)
{
    return arena_format(arena, "%.*s%s", (int)(text_last(name, '/') - name), name, leaf);
}

struct new_shard {
    const struct rewriter *rewriter;
    struct value table;
};

static void build_shard(const struct export *export, const struct export_file *file, struct vfile *out)
{
    const struct new_shard *shard = file->subject;
    struct torch_writer writer;
    (void)export;
    torch_writer_begin(&writer);
    write_rewritten(&writer, shard->rewriter, shard->table);
    torch_writer_end(&writer, out);
}

bool mirror_empty_index(struct export *export, const char *name, struct file *file)
{
    struct conversion *conversion = export->conversion;
    struct pickle *saved = read_json(file), *heap = export->values;
    struct value index = saved ? pickle_root(saved) : (struct value){0}, table = {0};
    const char *leaf = value_string(value_get(value_get(index, "metadata"), "param_groups"));
    struct file *groups = leaf ? map_get(&conversion->fit.template->from->files->files_by_name,
                                         sibling_name(&export->arena, file->name, leaf))
                               : NULL;
    struct rewriter *rewriter = export_rewriter(export, &conversion->fit, &conversion->report);
    rewriter->locations = &conversion->locations;
    if (groups && !value_length(value_get(index, "weight_map")))
        table = table_for_groups(export, rewriter, groups);
    if (value_length(table)) {
        struct value map = value_new_dict(heap, NULL, 0);
        for (size_t i = 0; i < value_length(table); i++)
            dict_add(heap, map, member_name(&export->arena, table, i), value_new_string(heap, FIRST_SHARD_OF_STATES));
        export_add_json(export, name, dict_with(heap, index, "weight_map", map));
        export_add(export, sibling_name(&export->arena, name, FIRST_SHARD_OF_STATES), build_shard,
                   arena_copy(&export->arena, &(struct new_shard){rewriter, table}, sizeof(struct new_shard)));
    }
    pickle_free(saved);
    return value_length(table) > 0;
}
