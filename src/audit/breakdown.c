#include "audit/breakdown.h"

#include "audit/scan.h"
#include "base/checked.h"

/* Tensors can have millions of rows or pieces, so only this many are measured at once. */
enum { BATCH = 16384 };

struct label {
    const struct entry *entry;
    int64_t number;
};

struct breaker {
    enum breakdown by;
    struct progress *progress;
    portion_visitor *visit;
    void *context;
    int64_t rank; /* The one whose shards are being listed. */

    scan_list jobs;
    VEC(struct label) labels;
    struct arena batch;

    VEC(struct portion *) layers;
    struct map layer_by_path;
    struct arena arena;
};

const char *fqn_layer(struct arena *arena, const char *fqn)
{
    for (const char *part = fqn, *dot; (dot = strchr(part, '.')); part = dot + 1)
        if (dot > part && part + strspn(part, "0123456789") == dot)
            return arena_strndup(arena, fqn, (size_t)(dot - fqn));
    const char *last = strrchr(fqn, '.');
    return arena_strndup(arena, fqn, last && last > fqn ? (size_t)(last - fqn) : strlen(fqn));
}

static void add_to_layer(struct breaker *breaker, const struct entry *entry, const struct portion *portion)
{
    struct arena *arena = &breaker->arena;
    const char *layer = entry->role == ROLE_EXTRA ? NULL : fqn_layer(arena, entry->fqn);
    const char *names = layer && !text_is(layer, entry->fqn) ? arena_format(arena, "%s.*", layer) : entry->fqn;
    const char *path = entry->role == ROLE_MODEL   ? arena_format(arena, "model/%s", names)
                       : entry->role == ROLE_STATE ? arena_format(arena, "optim/%s/%s", names, entry->state)
                                                   : entry->path;
    struct portion *sum = map_get(&breaker->layer_by_path, path);
    if (!sum) {
        sum = arena_new(arena, struct portion);
        *sum = (struct portion){
            .path = path, .dtype = portion->dtype, .layer = layer, .number = NONE, .stats = stats_empty()};
        map_put(&breaker->layer_by_path, path, sum);
        vec_push(&breaker->layers, sum);
    }
    sum->dtype = text_is(sum->dtype, portion->dtype) ? sum->dtype : NULL;
    stats_merge(&sum->stats, &portion->stats);
}

static void finish_batch(struct breaker *breaker)
{
    const struct entry *failed = NULL;
    scan_tensors(breaker->jobs.at, breaker->jobs.count, breaker->progress);
    for (size_t i = 0; i < breaker->labels.count; i++) {
        const struct scan *job = &breaker->jobs.at[i];
        const struct label *label = &breaker->labels.at[i];
        struct shape shape = region_shape(&job->region), whole = label->entry->tensor->shape;
        if (breaker->by == BY_ROW && label->number != NONE)
            shape = shape_of(whole.dim + 1, whole.ndim - 1);
        struct shape_text text = shape_text(&shape);
        struct portion portion = {.path = label->entry->path,
                                  .dtype = dtype_name(job->region.dtype),
                                  .shape = text.text,
                                  .number = label->number,
                                  .stats = job->own.stats,
                                  .failure = job->failure};
        if (breaker->by == BY_LAYER && !job->failure)
            add_to_layer(breaker, label->entry, &portion);
        else if (!job->failure || failed != label->entry)
            breaker->visit(breaker->context, &portion);
        failed = job->failure ? label->entry : failed;
    }
    scans_free(&breaker->jobs);
    vec_free(&breaker->labels);
    arena_free(&breaker->batch);
}

static void add_job(struct breaker *breaker, const struct entry *entry, int64_t number, struct region region)
{
    vec_push(&breaker->jobs, (struct scan){.region = region});
    vec_push(&breaker->labels, (struct label){.entry = entry, .number = number});
}

static void finish_if_full(struct breaker *breaker)
{
    if (breaker->jobs.count >= BATCH)
        finish_batch(breaker);
}

static void add_rows(struct breaker *breaker, const struct entry *entry)
{
    struct region region = region_whole(entry->tensor);
    int64_t length = region_row_length(&region), rows = region_count(&region) / length;
    region.flat = true;
    region.flat_count = length;
    for (int64_t row = 0; row < rows; row++) {
        region.flat_start = row * length;
        add_job(breaker, entry, row, region);
        finish_if_full(breaker);
    }
}

static void add_shard(void *context, const struct entry *entry, const struct shard *shard)
{
    struct breaker *breaker = context;
    add_job(breaker, entry, breaker->rank, shard->region);
}

static void release_tensor(void *tensor)
{
    tensor_release(tensor);
}

/* Each piece is read by itself, so that a replica gives its own rank's bytes. */
static int add_pieces(struct breaker *breaker, const struct entry *entry, struct error *err)
{
    struct error unreadable;
    if (entry->tensor->derivation)
        return fail(err, EINVAL,
                    "%s: no rank saved it as this view shows it; add a sharding term to --as, such as dim0=8",
                    entry->path);
    if (tensor_pieces(entry->tensor, &unreadable) < 0 || tensor_check(entry->tensor, &unreadable) < 0)
        breaker->visit(breaker->context, &(struct portion){.path = entry->path, .failure = unreadable.text});
    vec_each (piece, &entry->tensor->pieces) {
        if (piece_check(piece, entry->tensor, &unreadable) < 0)
            continue;
        struct tensor *part = arena_new(&breaker->batch, struct tensor);
        tensor_of_piece(part, &breaker->batch, entry->tensor, piece);
        arena_defer(&breaker->batch, release_tensor, part);
        add_job(breaker, entry, piece_file(piece) && piece->rank >= 0 ? piece->rank : NONE, region_whole(part));
    }
    return 0;
}

int break_down(const struct view *view, const entry_list *tensors, enum breakdown by, struct progress *progress,
               portion_visitor *visit, void *context, struct error *err)
{
    struct breaker breaker = {.by = by, .progress = progress, .visit = visit, .context = context};
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < tensors->count; i++) {
        const struct entry *entry = tensors->at[i];
        if (by == BY_RANK && view->spec.ranks)
            for (breaker.rank = 0; breaker.rank < view_ranks(view); breaker.rank++)
                view_each_shard(view, entry, breaker.rank, &breaker.batch, add_shard, &breaker);
        else if (by == BY_RANK)
            rc = add_pieces(&breaker, entry, err);
        else if (by == BY_ROW && entry->tensor->shape.ndim && shape_count(&entry->tensor->shape))
            add_rows(&breaker, entry);
        else
            add_job(&breaker, entry, NONE, region_whole(entry->tensor));
        finish_if_full(&breaker);
    }
    finish_batch(&breaker);
    vec_each (layer, &breaker.layers)
        visit(context, *layer);
    vec_free(&breaker.layers);
    map_free(&breaker.layer_by_path);
    arena_free(&breaker.arena);
    return rc;
}
