/* The dcp/ export: cuts the keys into chunks, and lays those out in files. Where it can, it keeps the source's files
 * and adds one of changes, so that a repair costs only what it changes. */
#include "export/dcp.h"

#include "base/checked.h"
#include "tensor/derive.h"

static const char *const NOT_COMPANIONS[] = {"*.distcp", ".metadata", "__*.metadata", NULL};

static const char *in_folder(struct export *export, const char *folder, const char *name)
{
    return arena_format(&export->arena, "%s%s%s", folder, *folder ? "/" : "", name);
}

void dcp_add_box(struct export *export, struct out_key *key, const struct box *box, int64_t rank)
{
    struct dcp_plan *plan = export->plan;
    size_t bytes = (size_t)box->ndim * sizeof(int64_t);
    if (volume(box->size, box->ndim) > 0 || shape_count(&key->shape) == 0)
        vec_push(&plan->chunks, (struct chunk){key, arena_copy(&export->arena, box->start, bytes),
                                               arena_copy(&export->arena, box->size, bytes), rank});
}

static void add_original(struct dcp_plan *plan, struct chunk chunk, struct window window, enum packing packing)
{
    chunk.file = window.file->name;
    chunk.offset = window.offset;
    chunk.length = window.length;
    chunk.is_zstd = packing == PACKING_ZSTD;
    chunk.is_original = true;
    vec_push(&plan->chunks, chunk);
}

/* The saved tensor of an entry with its pieces loaded; NULL if there is none that could be used. */
static struct tensor *stored_tensor(const struct entry *entry)
{
    struct tensor *stored = entry ? entry->stored : NULL;
    struct error ignored;
    return stored && !stored->damaged && tensor_pieces(stored, &ignored) == 0 ? stored : NULL;
}

static bool is_in_boxes(const struct tensor *tensor)
{
    int64_t held = 0;
    vec_each (piece, &tensor->pieces) {
        if (piece->flat_count >= 0)
            return false;
        held += piece->copy == 0 ? piece_count(piece, tensor->shape.ndim) : 0;
    }
    return held == shape_count(&tensor->shape);
}

static bool can_keep(const struct entry *entry)
{
    const struct tensor *tensor = entry->tensor == entry->stored ? stored_tensor(entry) : NULL;
    for (size_t i = 0; tensor && i < tensor->pieces.count; i++)
        if (tensor->pieces.at[i].source.kind != SOURCE_ITEM ||
            piece_check(&tensor->pieces.at[i], tensor, &(struct error){0}) < 0)
            return false;
    return tensor && is_in_boxes(tensor);
}

static bool can_keep_files(const struct export *export)
{
    const struct dcp_plan *plan = export->plan;
    if (!export->model->from->keys.count || !spec_is_empty(&export->view->spec) || export->like ||
        dcp_is_converted(export) || export->options->whole_chunks)
        return false;
    vec_each (key, &plan->keys)
        if (key->entry && !key->as_number && key->entry->stored && !key->entry->changed_ns && !can_keep(key->entry))
            return false;
    return true;
}

/* An entry is cut into its own saved boxes, a primed state into those of its weight, and a flat sharding into rows. */
static void cut_as_saved(struct export *export, struct out_key *key)
{
    const struct entry *entry = key->entry;
    const struct tensor *own = stored_tensor(entry);
    bool follows = !own && view_can_cut(export->view, entry);
    const struct tensor *pattern =
        follows ? stored_tensor(model_param_at(export->model->saved, entry->number)->weight) : own;
    int64_t ranks = export->model->from->traits.ranks;
    struct box whole = box_whole(&key->shape);
    if (!pattern || key->shape.ndim == 0 || entry->form == FORM_SCALAR || (follows && entry->form == FORM_PER_SHARD)) {
        dcp_add_box(export, key, &whole, 0);
    } else if (!is_in_boxes(pattern)) {
        for (int64_t rank = 0; rank < ranks; rank++) {
            struct box rows = whole;
            box_chunk(&rows, 0, ranks, rank);
            dcp_add_box(export, key, &rows, rank);
        }
    } else {
        vec_each (piece, &pattern->pieces) {
            struct box box = piece_box(piece, pattern->shape.ndim);
            if (piece->copy == 0 && piece_count(piece, box.ndim) > 0 && (!follows || entry_box_leads(entry, &box))) {
                box = follows ? entry_box_for(entry, &box) : box;
                dcp_add_box(export, key, &box, piece->rank);
            }
        }
    }
}

/* TorchRec wants a count for each shard that the loading job has of the table, which the --like checkpoint shows best.
 * Gives 0 for any other entry, and where the number stays as it was saved. */
static int64_t counts_wanted(const struct export *export, const struct entry *entry)
{
    const struct model *like = export->like;
    if (entry->form != FORM_PER_SHARD)
        return 0;
    const struct param *table = like ? model_param(like, entry->fqn) : NULL;
    const struct entry *theirs = param_state(table, entry->state);
    if (theirs && theirs->form == FORM_PER_SHARD)
        return shape_count(&theirs->tensor->shape);
    if (table && table->weight)
        return table->weight->shards;
    return export->view->spec.ranks ? view_distinct_shards(export->view, entry, false) : 0;
}

/* A count that cannot be read is left for the reading of the export to report. */
static bool counts_agree(struct tensor *counts)
{
    struct error ignored;
    double first = 0, other = 0;
    int64_t at = 0, one = 1;
    struct region element = {.tensor = counts, .dtype = counts->dtype, .start = &at, .size = &one};
    for (; first == other && at < min_i64(shape_count(&counts->shape), MAX_PIECES); at++) {
        if (region_read_number(&element, &other, &ignored) < 0)
            return true;
        first = at ? first : other;
    }
    return first == other;
}

static void cut_counts(struct export *export, struct out_key *key)
{
    key->shape.dim[0] = counts_wanted(export, key->entry);
    if (!shape_equal(&key->shape, &key->entry->tensor->shape) && !counts_agree(key->entry->tensor))
        export_refuse_inexact(export, "the shards of %s have different counts, and each new shard would get the first",
                              key->entry->path);
    for (int64_t shard = 0; shard < key->shape.dim[0]; shard++)
        dcp_add_box(export, key, &(struct box){.ndim = 1, .start = {shard}, .size = {1}},
                    export->view->spec.ranks ? shard % export->view->spec.ranks : 0);
}

static void cut_tensor(struct export *export, struct out_key *key)
{
    const struct view *view = export->view;
    struct dcp_plan *plan = export->plan;
    const struct entry *entry = key->entry;
    struct box box;
    struct error err;
    if (tensor_is_damaged(entry->tensor) && !export->refusal && tensor_check(entry->tensor, &err) < 0)
        export_refuse(export, "%s: %s. A view with skip= leaves it out", entry->path, err.text);
    if (shape_count(&key->shape) == 0 || (export->options->whole_chunks && !counts_wanted(export, entry))) {
        box = box_whole(&key->shape);
        dcp_add_box(export, key, &box, 0);
    } else if (plan->keeps_files && can_keep(entry)) {
        vec_each (piece, &entry->stored->pieces)
            if (piece->copy == 0 && piece_count(piece, key->shape.ndim) > 0)
                add_original(plan, (struct chunk){.key = key, .start = piece->start, .size = piece->size},
                             piece->source.window, piece->source.packing);
    } else if (counts_wanted(export, entry)) {
        cut_counts(export, key);
    } else if (!view->spec.ranks || !view_can_cut(view, entry)) {
        cut_as_saved(export, key);
    } else {
        for (int64_t rank = 0; rank < view->spec.ranks; rank++)
            if (view_distinct_box(view, entry, rank, &box))
                dcp_add_box(export, key, &box, rank);
    }
}

/* Counts the chunks of a sharded view before any is made, since making too many would exhaust the memory. A cut never
 * gives more chunks than the tensor has elements. */
static bool is_past_limit(const struct export *export)
{
    const struct dcp_plan *plan = export->plan;
    uint64_t chunks = 0;
    vec_each (key, &plan->keys) {
        const struct entry *entry = key->entry;
        if (entry && entry->form == FORM_PER_SHARD)
            chunks += min_u64((uint64_t)counts_wanted(export, entry), MAX_PIECES + 1);
        else if (entry && export->view->spec.ranks && view_can_cut(export->view, entry))
            chunks +=
                (uint64_t)min_i64(view_distinct_shards(export->view, entry, true), shape_count(&entry->tensor->shape));
    }
    return chunks > MAX_PIECES;
}

void dcp_write_item(const struct export *export, const struct chunk *chunk, struct vfile *out)
{
    static const int64_t origin[MAX_AXES];
    const struct out_key *key = chunk->key;
    struct torch_writer writer;
    if (key->bytes) {
        vfile_add_window(out, key->bytes->window);
        return;
    }
    torch_writer_begin(&writer);
    if (key->rewriter) {
        write_rewritten(&writer, key->rewriter, key->value);
    } else if (!key->entry) {
        torch_writer_value(&writer, export->model, key->value, UNPICKLER_FREE);
    } else if (key->as_number) {
        struct region region = region_whole(key->entry->tensor);
        torch_writer_number(&writer, &region, key->entry->path);
    } else { /* A count that was resized to the new number of shards repeats its first element. */
        struct region region = region_whole(key->entry->tensor);
        region.start = shape_equal(&key->shape, &region.tensor->shape) ? chunk->start : origin;
        region.size = chunk->size;
        torch_writer_tensor(&writer, &region, key->entry->path);
    }
    torch_writer_end(&writer, out);
}

static void build_data(const struct export *export, const struct export_file *file, struct vfile *out)
{
    const struct dcp_plan *plan = export->plan;
    for (size_t i = file->first; i < file->first + file->count; i++)
        dcp_write_item(export, plan->by_file[i], out);
}

static int compare_places(const void *left, const void *right)
{
    const struct chunk *a = *(struct chunk *const *)left, *b = *(struct chunk *const *)right;
    int order = strcmp(a->key->folder, b->key->folder);
    order = order ? order : compare_i64(a->rank, b->rank);
    return order ? order : (a > b) - (a < b);
}

static const char *name_changes(struct export *export, const char *folder)
{
    for (int number = 0;; number++) { /* the source may be such an export itself */
        const char *name = in_folder(export, folder, arena_format(&export->arena, "__changes_%d.distcp", number));
        if (!map_get(&export->model->from->files->files_by_name, name))
            return name;
    }
}

static void lay_out(struct export *export, struct dcp_plan *plan)
{
    size_t count = 0;
    plan->by_file = arena_alloc(&export->arena, plan->chunks.count, sizeof *plan->by_file);
    vec_each (chunk, &plan->chunks) {
        chunk->rank = plan->keeps_files ? 0 : chunk->rank;
        if (!chunk->is_original)
            plan->by_file[count++] = chunk;
    }
    qsort(plan->by_file, count, sizeof *plan->by_file, compare_places);
    struct vfile *scratch = vfile_new();
    struct export_file *file = NULL;
    for (size_t i = 0; i < count; i++) {
        struct chunk *chunk = plan->by_file[i];
        const struct chunk *previous = i ? plan->by_file[i - 1] : NULL;
        const char *folder = chunk->key->folder;
        if (previous && file && previous->rank == chunk->rank && text_is(previous->key->folder, folder)) {
            chunk->file = previous->file;
            chunk->offset = previous->offset + previous->length;
        } else {
            chunk->file = plan->keeps_files
                              ? name_changes(export, folder)
                              : in_folder(export, folder,
                                          arena_format(&export->arena, "__%lld_0.distcp", (long long)chunk->rank));
            file = export_add(export, in_folder(export, "dcp", chunk->file), build_data, NULL);
            file->first = i;
        }
        vfile_clear(scratch);
        dcp_write_item(export, chunk, scratch);
        chunk->length = vfile_finish(scratch);
        file->count++;
        file->size_plus_one = chunk->offset + chunk->length + 1;
    }
    vfile_free(scratch);
}

static void add_originals(struct export *export, const struct dcp_plan *plan)
{
    const struct fileset *files = export->model->from->files;
    struct map added = {0};
    vec_each (chunk, &plan->chunks) {
        if (chunk->is_original && !map_get(&added, chunk->file)) {
            struct file *file = map_get(&files->files_by_name, chunk->file);
            map_put(&added, chunk->file, file);
            export_add_copy(export, in_folder(export, "dcp", chunk->file), file, true);
        }
    }
    map_free(&added);
}

/* What the trainer saved beside its DCP files, and will look for there. */
static void add_companions(struct export *export)
{
    static const char *const others[] = {".manager_metadata", "latest_checkpointed_iteration.txt", NULL};
    const struct fileset *files = export->model->from->files;
    const struct listing *listing = map_get(&files->listings_by_name, "");
    struct map taken = {0};
    vec_each (file, &export->files)
        map_put(&taken, (*file)->name, *file);
    for (size_t i = 0; listing && i < listing->files.count; i++) {
        const char *name = listing->files.at[i], *path = in_folder(export, "dcp", name);
        struct file *file = map_get(&files->files_by_name, name);
        if (!file && text_matches_any(name, others))
            file = export_open(export, files->root, name);
        if (file && !file->fault && !text_matches_any(name, NOT_COMPANIONS) && !map_get(&taken, path) &&
            !export_add_edited_file(export, path))
            export_add_copy(export, path, file, true);
    }
    map_free(&taken);
}

/* A rank reads metadata of its own only where there is no .metadata. An added rank repeats one that was saved. */
static void add_metadata_in(struct export *export, const char *folder, const char *listed)
{
    const struct dcp_plan *plan = export->plan;
    if (!plan->owners)
        export_add(export, in_folder(export, "dcp", in_folder(export, folder, ".metadata")), dcp_build_metadata, listed)
            ->completes = true;
    for (int64_t rank = 0; plan->owners && rank < max_i64(plan->owners, export->view->spec.ranks); rank++) {
        const char *name = arena_format(&export->arena, "__%lld.metadata", (long long)rank);
        struct export_file *file =
            export_add(export, in_folder(export, "dcp", in_folder(export, folder, name)), dcp_build_metadata, listed);
        file->first = (size_t)(rank % plan->owners) + 1;
        file->completes = true;
    }
}

/* Accelerate loads each of its folders by itself; the metadata at the top loads them all. */
static void add_metadata(struct export *export, const struct dcp_plan *plan)
{
    struct map folders = {0}, keys = {0};
    bool distinct = true;
    vec_each (key, &plan->keys) {
        const struct out_key *same = map_get(&keys, key->key);
        if (*key->folder && !map_get(&folders, key->folder))
            add_metadata_in(export, key->folder, key->folder);
        distinct &= !same || text_is(same->folder, key->folder);
        map_put(&folders, key->folder, key);
        map_put(&keys, key->key, key);
    }
    if (distinct && (!dcp_is_converted(export) || map_get(&folders, "")))
        add_metadata_in(export, "", dcp_is_converted(export) ? "" : NULL);
    map_free(&folders);
    map_free(&keys);
}

static void free_plan(void *context)
{
    struct dcp_plan *plan = context;
    vec_free(&plan->keys);
    vec_free(&plan->chunks);
}

static void add_chunks(struct export *export, struct out_key *key, tensor_cutter *cut)
{
    struct dcp_plan *plan = export->plan;
    const struct window *item = key->bytes ? &key->bytes->window : NULL;
    struct error err;
    key->first_chunk = plan->chunks.count;
    if (key->entry)
        key->shape = key->entry->tensor->shape;
    if (key->entry && !key->as_number)
        cut(export, key);
    else if (item && plan->keeps_files)
        add_original(plan, (struct chunk){.key = key}, *item, key->bytes->packing);
    else
        vec_push(&plan->chunks, (struct chunk){.key = key, .is_zstd = item && key->bytes->packing == PACKING_ZSTD});
    key->chunk_count = plan->chunks.count - key->first_chunk;
    if (item &&
        (file_check(item->file, &err) < 0 || !range_fits(item->offset, item->length, window_whole(item->file).length)))
        export_refuse(export, "the item %s is lost with %s", key->key, item->file->name);
}

struct dcp_plan *dcp_begin(struct export *export)
{
    struct dcp_plan *plan = export->plan = arena_new(&export->arena, struct dcp_plan);
    arena_defer(&export->arena, free_plan, plan);
    return plan;
}

void dcp_finish(struct export *export, tensor_cutter *cut)
{
    struct dcp_plan *plan = export->plan;
    bool too_many = is_past_limit(export);
    for (size_t i = 0; !too_many && i < plan->keys.count; i++) {
        add_chunks(export, &plan->keys.at[i], cut);
        too_many = plan->chunks.count > MAX_PIECES;
    }
    if (too_many) {
        export_refuse(export, "it would be past the limit of 32 Mi shards; use a view with fewer ranks");
        plan->keys.count = plan->chunks.count = 0;
    }
    add_originals(export, plan);
    lay_out(export, plan);
    if (export->has_source_layout)
        add_companions(export);
    if (export->model->from->keys.count && !dcp_is_converted(export))
        export_check_edited_items(export);
    add_metadata(export, plan);
}

void plan_dcp(struct export *export)
{
    struct dcp_plan *plan = dcp_begin(export);
    export->has_source_layout = export->model->from->keys.count && !export->like && !dcp_is_converted(export);
    dcp_choose_keys(export, plan);
    plan->keeps_files = can_keep_files(export);
    dcp_finish(export, cut_tensor);
}
