#include "format/torch/loader.h"

#include "base/checked.h"
#include "codec/safetensors.h"
#include "codec/sniff.h"
#include "codec/tar.h"
#include "format/claims.h"
#include "format/safetensors_file.h"
#include "format/unfold.h"

enum { MOST_NAMED_LOSSES = 100 };

struct pickles {
    struct loader *loader;
    VEC(struct torch_file) files;
};

struct loader loader_begin(struct saved *saved, const struct unit *unit)
{
    struct part *part = saved_add_part(saved, unit->label, unit->role);
    return (struct loader){.saved = saved, .unit = unit, .part = part, .target = part->root, .last_rank_read = -1};
}

void loader_add(struct loader *loader, const char *name, int rank)
{
    vec_push(&loader->queue, (struct unit_file){.name = name, .number = rank});
}

static bool is_safetensors(struct file *file, int rank)
{
    if (rank > 0 && text_has_suffix(file->name, ".pt")) /* Trusting the name spares thousands of reads. */
        return false;
    enum content content = sniff_content(window_whole(file));
    return content == CONTENT_SAFETENSORS || (content == CONTENT_OTHER && text_has_suffix(file->name, ".safetensors"));
}

static int read_safetensors(struct loader *loader, struct file *file, int rank, struct error *err)
{
    bool has_offsets = false, was_incomplete = loader->part->incomplete;
    loader->part->incomplete = false;
    int rc = claim_safetensors(loader->saved, loader->part, file, rank, &has_offsets, err);
    if (!loader->part->incomplete)
        loader->last_rank_read = (int)max_i64(loader->last_rank_read, rank);
    loader->part->incomplete |= was_incomplete;
    loader->has_offsets |= has_offsets;
    loader->has_safetensors = true;
    if (rc < 0 && err->code == PAST_LIMIT)
        return -1;
    if (rc < 0)
        saved_note_loss(loader->saved, err);
    return 0;
}

static int use_pickle(void *context, size_t index, struct unfolder *unfolder, struct error *err)
{
    (void)index;
    const struct pickles *pickles = context;
    const struct loader *loader = pickles->loader;
    struct value root = unfolder->save->root;
    bool merges = value_is_dict(root) && (pickles->files.count > 1 || loader->target->parent);
    if (merges && loader->part->role != PART_SIDE)
        return unfold_except(unfolder, root, NULL, loader->target, err);
    return unfold(unfolder, root, loader->target, err);
}

int loader_read(struct loader *loader, struct error *err)
{
    struct saved *saved = loader->saved;
    struct pickles pickles = {.loader = loader};
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < loader->queue.count; i++) {
        int rank = loader->queue.at[i].number;
        struct file *file = fileset_add(saved->files, loader->unit->folder, loader->queue.at[i].name);
        if (is_safetensors(file, rank))
            rc = read_safetensors(loader, file, rank, err);
        else
            vec_push(&pickles.files, torch_file_of(file, rank));
    }
    if (rc == 0)
        rc = unfold_each(saved, pickles.files.at, pickles.files.count, use_pickle, &pickles, err);
    vec_each (file, &pickles.files)
        loader->part->incomplete |= file->lost && !file->used;
    vec_free(&pickles.files);
    vec_free(&loader->queue);
    loader->part->ordered = !loader->has_safetensors;
    if (loader->part->role != PART_SIDE)
        saved->format = loader->has_offsets ? "dcp-safetensors" : loader->has_safetensors ? "safetensors" : "torch";
    return rc;
}

void loader_settle(struct loader *loader, int64_t ranks)
{
    /* Offsets come without a whole shape. Where one writer has put every tensor at the origin, they are all whole. */
    struct item *root = loader->has_offsets ? loader->part->root : NULL;
    bool are_whole = !loader->part->from_ranks;
    item_each (item, root)
        are_whole &= claims_start_at_origin(item);
    item_each (item, root)
        if (item->claims)
            claims_infer_whole(item, are_whole);
    claims_settle(loader->saved, loader->part, ranks);
}

int64_t unit_total(const struct unit *unit, int first)
{
    int64_t total = unit->numbering.expected;
    vec_each (file, &unit->files)
        total = max_i64(total, file->number + 1 - first);
    return total;
}

void unit_missing_files(struct fileset *files, const struct unit *unit, int first, strings *paths)
{
    const struct numbering *numbering = &unit->numbering;
    int64_t next = first, end = first + unit_total(unit, first);
    for (size_t i = 0; i <= unit->files.count; i++) {
        int64_t present = i < unit->files.count ? unit->files.at[i].number : end;
        for (; next < present && paths->count < MOST_NAMED_LOSSES; next++)
            vec_push(paths, fileset_join(files, unit->folder,
                                         arena_format(&files->arena, "%s%0*d%s", numbering->before, numbering->digits,
                                                      (int)next, numbering->after)));
        next = max_i64(next, present + 1);
    }
}

void loader_note_missing(struct loader *loader, int first)
{
    strings paths = {0};
    unit_missing_files(loader->saved->files, loader->unit, first, &paths);
    vec_each (path, &paths) {
        struct error err;
        error_set_file(&err, EIO, *path, "is missing; restore it from a copy");
        saved_note_loss(loader->saved, &err);
        loader->part->incomplete = true;
    }
    vec_free(&paths);
}

bool file_is_whole(struct file *file)
{
    struct window window = window_whole(file);
    struct safetensors image;
    struct error ignored;
    enum content content = sniff_content(window);
    if (content == CONTENT_TAR)
        return tar_is_complete(window);
    if (content != CONTENT_SAFETENSORS)
        return content == CONTENT_ZIP ? zip_is_complete(window) : content != CONTENT_OTHER;
    bool whole = safetensors_open(&image, window, &ignored) == 0 && image.complete;
    safetensors_close(&image);
    return whole;
}

bool unit_is_whole(struct fileset *files, const struct unit *unit)
{
    vec_each (file, &unit->files)
        if (!file_is_whole(fileset_add(files, unit->folder, file->name)))
            return false;
    return (int64_t)unit->files.count >= unit->numbering.expected;
}
