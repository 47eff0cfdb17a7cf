/* The text files of a scene. */
#include "base/checked.h"
#include "overlay/initial.h"
#include "tree/scene.h"

static const struct column INDEX_COLUMNS[] = {
    {"path"},
    {"dtype"},
    {"shape", COLUMN_LIST},
    {"bytes", COLUMN_NUMBER},
    {"shards", COLUMN_NUMBER},
    {"origin"},
    {"named_by"},
    {"saved_key"},
    {"offsets", COLUMN_LIST},
    {"flat_start", COLUMN_NUMBER}, /* of ranks alone */
};

static int compare_rows(const void *a, const void *b)
{
    return text_compare_natural((*(struct slot *const *)a)->path, (*(struct slot *const *)b)->path);
}

static void add_rank_cells(struct table *table, const struct slot *slot)
{
    const struct piece *piece = slot->piece;
    struct box box = piece ? piece_box(piece, slot->member->whole.tensor->shape.ndim) : region_box(&slot->region);
    table_text(table, ints_text(box.start, box.ndim).text, "");
    if (piece ? piece->flat_count >= 0 : slot->region.flat)
        table_int(table, piece ? piece->flat_start : slot->region.flat_start);
    else
        table_text(table, NULL, "");
}

void scene_index(struct scene *scene, struct table *table, bool (*keep)(const void *context, const struct slot *),
                 const void *context)
{
    VEC(const struct slot *) rows = {0};
    *table = (struct table){INDEX_COLUMNS, COUNT_OF(INDEX_COLUMNS) - (scene->rank < 0 ? 2 : 0)};
    vec_each (row, &scene->rows)
        if (!keep || keep(context, *row))
            vec_push(&rows, *row);
    vec_sort(&rows, compare_rows);
    vec_each (row, &rows) {
        const struct slot *slot = *row;
        const struct entry *entry = slot->member->entry, *source = slot->member->source;
        struct shape shape = region_shape(&slot->region);
        table_text(table, slot->path, "");
        table_text(table, dtype_name(slot->region.dtype), "");
        table_text(table, shape_text(&shape).text, "");
        table_int(table, (int64_t)region_bytes(&slot->region));
        table_int(table, slot->piece ? 1 : source->shards);
        table_text(table,
                   !slot->piece                   ? entry_origin_name(source)
                   : slot->region.tensor->damaged ? "damaged"
                                                  : "saved",
                   "");
        table_text(table, named_by_name(entry->named_by), "");
        table_text(table, source->saved_key, "%");
        if (scene->rank >= 0)
            add_rank_cells(table, slot);
    }
    vec_free(&rows);
}

static json_t *count_things(const struct scene *scene, uint64_t *bytes)
{
    json_int_t roles[3] = {0}, missing = 0, damaged = 0, shards = 0, files = 0;
    *bytes = 0;
    vec_each (row, &scene->rows) {
        const struct entry *source = (*row)->member->source;
        missing += source->origin == ORIGIN_MISSING;
        if (source->origin == ORIGIN_MISSING)
            continue;
        roles[(*row)->member->entry->role]++;
        damaged += source->tensor->damaged;
        shards += source->shards;
        *bytes = min_u64(*bytes + region_bytes(&(*row)->region), INT64_MAX);
    }
    vec_each (file, &scene->checkpoint->catalog->files.files)
        files += (*file)->stamp.size >= 0;
    return json_pack("{s:I,s:I,s:I,s:I,s:I,s:I,s:I}", "model", roles[ROLE_MODEL], "optim", roles[ROLE_STATE], "extra",
                     roles[ROLE_EXTRA], "missing", missing, "damaged", damaged, "shards", shards, "files", files);
}

json_t *scene_info(struct scene *scene)
{
    const struct checkpoint *checkpoint = scene->checkpoint;
    const struct catalog *catalog = checkpoint->catalog;
    json_t *world_size = json_object_get(catalog->facts, "world_size");
    struct buffer optimizer = {0};
    uint64_t bytes;
    describe_optimizers(scene->view->snapshot, &optimizer);
    json_t *counts = count_things(scene, &bytes);
    json_t *info =
        json_pack("{s:o,s:O,s:O,s:o,s:o,s:I,s:o,s:o,s:O}", "checkpoint", json_text(catalog->path), "format",
                  json_object_get(catalog->facts, "format"), "world_size",
                  json_integer_value(world_size) ? world_size : json_null(), "optimizer",
                  json_text(optimizer.length ? buffer_text(&optimizer) : NULL), "counts", counts, "bytes",
                  (json_int_t)bytes, "index", json_text(catalog->index_trouble ? NULL : catalog->place.index),
                  "overlay", json_text(checkpoint->overlay->db_path ? catalog->place.overlay : NULL),
                  "other_checkpoints", catalog->location.siblings);
    if (*scene->name)
        json_object_update_new(
            info, json_pack("{s:o,s:I}", "view", json_text(scene->name), "ranks", (json_int_t)scene_ranks(scene)));
    buffer_free(&optimizer);
    return info;
}

void scene_text(struct scene *scene, const struct slot *slot, struct buffer *out)
{
    if (slot->kind == SLOT_INDEX) {
        struct table table;
        scene_index(scene, &table, NULL, NULL);
        table_write(&table, TABLE_TSV, out);
        table_free(&table);
    } else if (slot->kind == SLOT_INFO) {
        json_t *info = scene_info(scene);
        json_write_pretty(out, info);
        json_decref(info);
    } else if (slot->kind == SLOT_PROBLEMS) {
        problems_write(&scene->view->problems, out);
        problems_write(&scene->checkpoint->catalog->problems, out);
    } else if (slot->kind == SLOT_GROUPS) {
        json_write_pretty(out, scene->view->groups);
    } else {
        buffer_puts(out, slot->member->entry->json);
    }
}
