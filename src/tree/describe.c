#include "tree/describe.h"

#include "base/checked.h"
#include "codec/pickle_json.h"
#include "model/groups.h"
#include "model/priming.h"
#include "tensor/derive.h"

enum { RANK_COLUMNS = 2 }; /* The last columns are only in a rank's index. */
static const struct column INDEX_COLUMNS[] = {
    {"path"},   {"dtype"},    {"shape", COLUMN_LIST}, {"bytes", COLUMN_NUMBER}, {"shards", COLUMN_NUMBER},
    {"origin"}, {"named_by"}, {"saved_key"},          {"offsets", COLUMN_LIST}, {"flat_start", COLUMN_NUMBER},
};

static void add_rank_cells(struct table *table, const struct entry *entry, const struct shard *shard)
{
    const struct piece *piece = shard->piece;
    struct box box = piece ? piece_box(piece, entry->tensor->shape.ndim) : region_box(&shard->region);
    table_ints(table, box.start, box.ndim);
    if (piece ? piece->flat_count >= 0 : shard->region.flat)
        table_int(table, piece ? piece->flat_start : shard->region.flat_start);
    else
        table_text(table, NULL, "");
}

static void add_row(void *context, const struct entry *entry, const struct shard *shard)
{
    struct table *table = context;
    struct shape shape = region_shape(&shard->region);
    const char *origin_of_piece = shard->piece && shard->region.tensor->damaged ? "damaged" : "saved";
    table_text(table, shard->path, "");
    table_text(table, dtype_name(shard->region.dtype), "");
    table_ints(table, shape.dim, shape.ndim);
    table_int(table, (int64_t)region_bytes(&shard->region));
    table_int(table, shard->piece ? 1 : entry->shards);
    table_text(table, shard->piece ? origin_of_piece : entry_origin_name(entry), "");
    table_text(table, named_by_name(entry->named_by), "");
    table_text(table, entry->saved_key, "%");
    if (table->width == COUNT_OF(INDEX_COLUMNS))
        add_rank_cells(table, entry, shard);
}

void describe_index_begin(const struct node *node, const strings *globs, bool only_missing, entry_list *listed,
                          struct table *table)
{
    entry_list all = {0};
    *table = (struct table){.columns = INDEX_COLUMNS,
                            .width = COUNT_OF(INDEX_COLUMNS) - (node->rank == WHOLE_VIEW ? RANK_COLUMNS : 0)};
    model_entries(node_model(node), &all);
    *listed = (entry_list){.at = all.at, .capacity = all.capacity};
    vec_each (entry, &all)
        if ((!globs->count || globs_match(globs, (*entry)->path)) &&
            (!only_missing || (*entry)->origin == ORIGIN_MISSING))
            listed->at[listed->count++] = *entry;
    entries_sort(listed);
}

void describe_index_add(const struct node *node, const struct entry *entry, struct table *table)
{
    struct arena scratch = {0};
    view_each_shard(node->subtree->view, entry, node->rank, &scratch, add_row, table);
    arena_free(&scratch);
}

static void write_index(const struct node *node, struct buffer *out)
{
    struct table table;
    entry_list listed;
    describe_index_begin(node, &(strings){0}, false, &listed, &table);
    vec_each (entry, &listed)
        describe_index_add(node, *entry, &table);
    table_write(&table, TABLE_TSV, out);
    table_free(&table);
    vec_free(&listed);
}

static json_t *count_things(const struct model *model, uint64_t *bytes)
{
    json_int_t roles[ROLE_EXTRA + 1] = {0}, missing = 0, damaged = 0, shards = 0, files = 0;
    entry_list entries = {0};
    *bytes = 0;
    model_entries(model, &entries);
    vec_each (each, &entries) {
        const struct entry *entry = *each;
        missing += entry->origin == ORIGIN_MISSING;
        if (!entry_is_present(entry))
            continue;
        roles[entry->role]++;
        damaged += tensor_is_damaged(entry->tensor);
        shards += entry->shards;
        *bytes = min_u64(*bytes + tensor_bytes(entry->tensor), INT64_MAX);
    }
    vec_free(&entries);
    vec_each (file, &model->from->files->files)
        files += (*file)->stamp.size >= 0;
    return json_pack("{s:I,s:I,s:I,s:I,s:I,s:I,s:I}", "model", roles[ROLE_MODEL], "optim", roles[ROLE_STATE], "extra",
                     roles[ROLE_EXTRA], "missing", missing, "damaged", damaged, "shards", shards, "files", files);
}

/* A merge has no index, overlay or folder of its own. */
static void describe_merge(const struct checkpoint *merge, json_t *info)
{
    json_t *inputs = json_array();
    double total = 0;
    vec_each (input, &merge->inputs)
        total += input->weight;
    vec_each (input, &merge->inputs)
        json_array_append_new(inputs,
                              json_pack("{s:o,s:f}", "checkpoint", json_text(input->subtree->version->from->path),
                                        "weight", merge->merged->from->adapter_folder ? 1 : input->weight / total));
    json_object_update_new(info, json_pack("{s:n,s:n,s:n,s:[],s:o}", "world_size", "index", "overlay",
                                           "other_checkpoints", "merged_from", inputs));
}

json_t *describe_info(const struct node *node)
{
    const struct checkpoint *checkpoint = node->subtree->checkpoint;
    const struct view *view = node->subtree->view;
    const struct provenance *from = view->model->from;
    struct buffer optimizer = {0};
    uint64_t bytes;
    json_t *info = json_object();
    describe_optimizers(view->base, &optimizer);
    json_object_set_new(info, "checkpoint", json_text(from->path));
    json_object_set_new(info, "format", json_text(from->traits.format));
    json_object_set_new(info, "world_size",
                        from->traits.world_size ? json_integer(from->traits.world_size) : json_null());
    json_object_set_new(info, "optimizer", json_text(optimizer.length ? buffer_text(&optimizer) : NULL));
    json_object_set_new(info, "counts", count_things(view->model, &bytes));
    json_object_set_new(info, "bytes", json_integer((json_int_t)bytes));
    json_object_set_new(info, "index",
                        json_text(index_trouble(checkpoint->index) ? NULL : index_place(checkpoint->index)->index));
    json_object_set_new(info, "overlay", json_text(overlay_folder(checkpoint->overlay)));
    json_object_set_new(info, "overlay_changes", json_integer((json_int_t)model_overlay_changes(view->model)));
    json_object_set(info, "other_checkpoints", index_location(checkpoint->index)->siblings);
    if (checkpoint->merged)
        describe_merge(checkpoint, info);
    if (*node->subtree->name) {
        json_object_set_new(info, "view", json_text(node->subtree->name));
        json_object_set_new(info, "ranks", json_integer(view_ranks(view)));
    }
    buffer_free(&optimizer);
    return info;
}

void describe_text(const struct node *node, struct buffer *out)
{
    if (node->kind == KIND_FAILURE) {
        buffer_puts(out, node->text);
    } else if (node->kind == KIND_INDEX) {
        write_index(node, out);
    } else if (node->kind == KIND_PROBLEMS) {
        view_write_notes(node->subtree->view, out);
        problems_write(checkpoint_problems(node->subtree->checkpoint), out);
    } else {
        json_t *shown = node->kind == KIND_INFO     ? describe_info(node)
                        : node->kind == KIND_GROUPS ? groups_to_json(node_model(node))
                                                    : value_to_json(node->entry->value);
        json_write_pretty(out, shown);
        json_decref(shown);
    }
}
