/* Finds the row and the rank that hold most of an anomaly. The index keeps the answer. */
#include <xxhash.h>

#include "base/checked.h"
#include "timeline/timeline.h"

struct site {
    int64_t row, rank;
};

static double amount_in(const struct scan *job, enum measure kind)
{
    return kind == MEASURE_NONFINITE ? (double)(job->own.stats.count - stats_finite(&job->own.stats))
                                     : job->spread.total;
}

struct rank_share {
    double amount, elements;
};

/* A rank must have most of the change, and far more than its share of the elements. */
static int64_t leading_rank(const struct rank_share *shares, size_t count)
{
    struct rank_share all = {0};
    for (size_t rank = 0; rank < count; rank++) {
        all.amount += shares[rank].amount;
        all.elements += shares[rank].elements;
    }
    for (size_t rank = 0; rank < count; rank++)
        if (shares[rank].amount / all.amount > (1 + shares[rank].elements / all.elements) / 2)
            return (int64_t)rank;
    return NONE;
}

static bool counts_for_its_rank(const struct piece *piece)
{
    return piece->copy == 0 && piece->rank >= 0;
}

static int find_rank(const struct scan *whole, enum measure kind, int64_t *rank, struct progress *progress)
{
    struct tensor *tensor = whole->region.tensor;
    struct error ignored;
    scan_list jobs = {0};
    int64_t ranks = 0;
    int rc = tensor_pieces(tensor, &ignored);
    if (rc < 0 || tensor->pieces.count < 2)
        return rc;
    vec_each (piece, &tensor->pieces) {
        if (!counts_for_its_rank(piece))
            continue;
        struct scan job = {
            .region = region_of_piece(tensor, piece), .pairing = whole->pairing, .epsilon = whole->epsilon};
        if (job.pairing)
            job.other = region_of_piece(whole->other.tensor, piece);
        vec_push(&jobs, job);
        ranks = max_i64(ranks, (int64_t)piece->rank + 1);
    }
    scan_tensors(jobs.at, jobs.count, progress);
    struct rank_share *shares = xcalloc((size_t)ranks, sizeof *shares);
    for (size_t i = 0, next = 0; i < tensor->pieces.count && next < jobs.count; i++) {
        const struct piece *piece = &tensor->pieces.at[i];
        if (!counts_for_its_rank(piece))
            continue;
        const struct scan *job = &jobs.at[next++];
        shares[piece->rank].amount += amount_in(job, kind);
        shares[piece->rank].elements += (double)job->own.stats.count;
        rc = job->failure ? -1 : rc;
    }
    *rank = rc < 0 ? NONE : leading_rank(shares, (size_t)ranks);
    free(shares);
    scans_free(&jobs);
    return rc;
}

/* A row must have most of the change, or have changed twice as much as any other. */
static int64_t leading_row(const struct scan *job, enum measure kind)
{
    const struct spread *spread = &job->spread;
    int64_t length = region_row_length(&job->region);
    if (region_count(&job->region) <= length)
        return NONE;
    if (kind == MEASURE_NONFINITE)
        return job->own.first_odd != NONE && amount_in(job, kind) <= (double)length ? job->own.first_odd / length
                                                                                    : NONE;
    return spread->peak > spread->total / 2 || spread->peak > 4 * spread->runner_up ? spread->peak_row : NONE;
}

static void locate(struct anomaly *anomaly, const struct node *root, const struct node *before,
                   struct progress *progress)
{
    const struct model *model = node_model(root);
    const struct entry *entry = model_find(model, anomaly->track->path);
    enum measure kind = anomaly->measure;
    if (!entry || !entry_is_present(entry))
        return;
    bool is_alone = kind == MEASURE_NONFINITE || kind == MEASURE_UPDATE || !before->subtree;
    struct scan job = timeline_job(model, entry, is_alone ? NULL : node_model(before));
    struct index *index = index_of_tensor(entry->tensor);
    struct site site = {.row = NONE, .rank = NONE};
    uint64_t facts[] = {index ? index_key(index, entry->tensor) : 0,
                        is_alone ? 0 : index_key(before->subtree->checkpoint->index, NULL), kind};
    struct memo memo = {.key = XXH3_64bits(facts, sizeof facts), .bytes = &site, .size = sizeof site};
    if (index)
        index_recall(index, &memo, 1);
    if (!memo.is_known) {
        scan_tensors(&job, 1, progress);
        site.row = job.failure ? NONE : leading_row(&job, kind);
        if (!job.failure && find_rank(&job, kind, &site.rank, progress) == 0 && index)
            index_remember(index, &memo, 1);
        free(job.failure);
    }
    anomaly->row = site.row;
    anomaly->rank = site.rank;
}

/* What moved too little has no place. */
static bool has_site(const struct anomaly *anomaly)
{
    return anomaly->value > anomaly->expected;
}

/* A step that has gone since it was read leaves its anomalies without a place. */
void timeline_locate(struct timeline *timeline, size_t count, struct progress *progress)
{
    for (size_t step = 0; step < timeline->steps.count; step++) {
        const struct timeline_step *at = &timeline->steps.at[step];
        struct opened_step two[] = {{.step = at->source}, {.step = step ? at[-1].source : NULL}};
        struct node *root = &two[0].root, *before = &two[1].root;
        for (size_t i = 0; i < min_u64(count, timeline->anomalies.count); i++) {
            struct anomaly *anomaly = &timeline->anomalies.at[i];
            if (anomaly->step != step || !has_site(anomaly))
                continue;
            if (!root->subtree)
                history_open_two(two, timeline->settings, timeline->spec);
            if (two[0].rc < 0 || two[1].rc < 0)
                break;
            locate(anomaly, root, before, progress);
        }
        history_close(root);
        history_close(before);
    }
}
