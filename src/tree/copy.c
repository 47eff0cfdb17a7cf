#include "tree/copy.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/checked.h"
#include "base/lock.h"
#include "store/disk.h"
#include "store/permissions.h"
#include "tree/attributes.h"

#define HIDDEN_NAME ".%.200s.tmp.ckptfs"

enum { CHUNK_BYTES = 512 << 10 }; /* stays in cache between the read and the write */
/* A file admits one write at a time. Where it lies in memory, more threads fill it through mappings. */
enum { MAPPED_BYTES = 4 << 20, MOST_MAPPINGS = 8 };

struct job {
    struct node node;
    const char *path, *name; /* in the tree, and below the destination */
    uint64_t size;
    bool mine;

    struct vfile *file;
    int fd;
    uint64_t next;         /* the first byte that no thread has taken */
    _Atomic uint64_t left; /* bytes not yet written */
    bool ready, mappable, has_writer;
};

struct copier {
    const struct copy_options *options;
    const char *path;              /* in the tree */
    const char *destination, *top; /* top: where the files are being written */
    VEC(struct job) jobs;
    strings folders;
    strings sources; /* the files that the copy is made from */
    mode_t mask;     /* the permissions that those allow */
    struct arena arena;

    struct lock lock;
    pthread_cond_t opened;
    size_t started, end;
    VEC(struct job *) active;
    int mappings;
    bool failed;
};

static const struct file *original_of(const struct job *job)
{
    return node_is_export(&job->node) ? node_export_file(&job->node)->original : NULL;
}

static bool completes(const struct job *job)
{
    return node_is_export(&job->node) && node_export_file(&job->node)->completes;
}

/* The files of one checkpoint, or of one export, are collected one after another. */
static void add_sources(struct copier *copier, const struct node *node)
{
    const struct node *last = copier->jobs.count ? &copier->jobs.at[copier->jobs.count - 1].node : NULL;
    if (!last || node_checkpoint_serial(last) != node_checkpoint_serial(node))
        node_sources(node, &copier->arena, &copier->sources);
    if (node_is_export(node) && !(last && node_is_export(last) && node_export(last) == node_export(node)))
        node_side_files(node, &copier->arena, &copier->sources);
}

/* Takes over the node. */
static int collect(struct copier *copier, struct node *node, const char *path, const char *name, struct error *err)
{
    if (node->type == NODE_FILE) {
        add_sources(copier, node);
        vec_push(&copier->jobs, (struct job){*node, path, name, node_size(node), true, .fd = -1});
        *node = (struct node){0};
        return 0;
    }
    children list = {0};
    int rc = node_enter(node, err);
    vec_push(&copier->folders, name);
    node_list(node, &copier->arena, &list);
    vec_each (entry, &list) {
        struct node child;
        if (rc == 0 && entry->type != NODE_LINK && (rc = node_child(node, entry->name, 0, &child, err)) == 0)
            rc = collect(copier, &child, arena_format(&copier->arena, "%s/%s", path, entry->name),
                         arena_format(&copier->arena, "%s/%s", name, entry->name), err);
    }
    vec_free(&list);
    node_release(node);
    return rc;
}

/* The largest first, so that threads and parts end together; and last what makes a folder look loadable. */
static int compare_jobs(const void *left, const void *right)
{
    const struct job *a = left, *b = right;
    int order = completes(a) - completes(b);
    order = order ? order : node_is_report(&a->node) - node_is_report(&b->node);
    order = order ? order : compare_i64((int64_t)b->size, (int64_t)a->size);
    return order ? order : strcmp(a->name, b->name);
}

static int start_job(struct copier *copier, struct job *job, struct error *err)
{
    char *path = xformat("%s%s", copier->top, job->name), first;
    const struct file *original = copier->options->link ? original_of(job) : NULL;
    int rc = 0;
    job->file = node_open(&job->node, job->path);
    job->left = original ? 0 : job->file->size;
    job->size = job->left;
    unlink(path); /* of an earlier try of this part */
    if (job->file->refusal)
        rc = fail(err, EIO, "%s: %s", copier->path, job->file->refusal);
    else if (original && job->file->size)
        rc = vfile_read(job->file, 0, 1, &first, err);
    if (rc == 0 && original && symlink(original->path, path) < 0)
        rc = fail_errno(err, "cannot link %s%s", copier->destination, job->name);
    if (rc == 0 && !original && (job->fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666 & copier->mask)) < 0)
        rc = fail_errno(err, "cannot write %s%s", copier->destination, job->name);
    job->mappable = job->fd >= 0 && job->size > MAPPED_BYTES && disk_prepare_mapping(job->fd, job->size);
    free(path);
    return rc;
}

static int finish_job(struct copier *copier, struct job *job, bool keep, struct error *err)
{
    int rc = keep && job->fd >= 0 && fsync(job->fd) < 0 && errno != EINVAL
                 ? fail_errno(err, "cannot write %s%s", copier->destination, job->name)
                 : 0;
    if (job->fd >= 0 && close(job->fd) < 0 && keep && rc == 0)
        rc = fail_errno(err, "cannot write %s%s", copier->destination, job->name);
    vfile_free(job->file);
    job->file = NULL;
    job->fd = -1;
    return rc;
}

/* Writers of one file wait for each other in the kernel, so a thread helps with another's only when no file is left. */
static struct job *next_job(struct copier *copier, struct error *err, int *rc)
{
    while (!copier->failed && copier->started < copier->end) {
        struct job *job = &copier->jobs.at[copier->started++];
        if (!job->mine)
            continue;
        vec_push(&copier->active, job);
        lock_release(&copier->lock);
        *rc = start_job(copier, job, err);
        if (*rc == 0 && job->size == 0)
            *rc = finish_job(copier, job, true, err);
        lock_take(&copier->lock);
        job->ready = true;
        copier->failed |= *rc < 0;
        pthread_cond_broadcast(&copier->opened);
        if (job->size)
            return job;
    }
    for (size_t i = 0; !copier->failed && i < copier->active.count;) {
        struct job *job = copier->active.at[i];
        if (!job->ready)
            lock_wait(&copier->lock, &copier->opened);
        else if (job->next < job->size)
            return job;
        else
            copier->active.at[i] = copier->active.at[--copier->active.count];
    }
    return NULL;
}

static int write_range(const struct job *job, uint64_t offset, uint64_t length, char *chunk, const char *name,
                       struct error *err)
{
    for (uint64_t at = offset; at < offset + length; at += CHUNK_BYTES) {
        size_t count = min_u64(CHUNK_BYTES, offset + length - at);
        if (vfile_read(job->file, at, count, chunk, err) < 0 ||
            disk_write(job->fd, chunk, count, (int64_t)at, name, err) < 0)
            return -1;
    }
    return 0;
}

static int map_range(const struct job *job, uint64_t offset, uint64_t length, char *chunk, const char *name,
                     struct error *err)
{
    void *pages = disk_map(job->fd, offset, length);
    if (!pages) /* a write says why */
        return write_range(job, offset, length, chunk, name, err);
    int rc = vfile_read(job->file, offset, length, pages, err);
    munmap(pages, length);
    return rc;
}

/* A turn is whole chunks, since a mapping must start at a page. */
static uint64_t turn_length(const struct job *job, uint64_t least)
{
    uint64_t left = job->size - job->next, end = vfile_end_of_turn(job->file, job->next + min_u64(least, left));
    return min_u64((uint64_t)divide_up((int64_t)(end - job->next), CHUNK_BYTES) * CHUNK_BYTES, left);
}

/* The other threads may be waiting for a file that this one was opening. */
static void give_up(void *context)
{
    struct copier *copier = context;
    lock_take(&copier->lock);
    copier->failed = true;
    pthread_cond_broadcast(&copier->opened);
    lock_release(&copier->lock);
}

static int copy_chunks(void *context, size_t index, size_t worker, struct error *err)
{
    (void)index, (void)worker;
    struct copier *copier = context;
    struct progress *progress = copier->options->progress;
    size_t width = storage_width();
    char *chunk = xmalloc(CHUNK_BYTES), *name = NULL;
    struct job *job = NULL;
    int rc = 0;
    unwind_push(give_up, copier);
    lock_take(&copier->lock);
    while (!copier->failed && storage_width() <= width) {
        if (!job || job->next == job->size) {
            job = next_job(copier, err, &rc);
            free(name);
            name = job ? xformat("%s%s", copier->destination, job->name) : NULL;
        }
        if (!job || copier->failed)
            break;
        bool maps = job->mappable && job->has_writer && copier->mappings < MOST_MAPPINGS, leads = !job->has_writer;
        uint64_t offset = job->next, step = maps ? MAPPED_BYTES : CHUNK_BYTES, length = turn_length(job, step);
        job->next += length;
        job->has_writer = true;
        copier->mappings += maps;
        lock_release(&copier->lock);
        for (uint64_t done = 0, count; rc == 0 && done < length; done += count) {
            count = min_u64(step, length - done);
            rc = progress->cancelled ? fail(err, EINTR, "interrupted")
                                     : (maps ? map_range : write_range)(job, offset + done, count, chunk, name, err);
            progress->done += count;
        }
        if (rc == 0 && atomic_fetch_sub(&job->left, length) == length)
            rc = finish_job(copier, job, true, err);
        lock_take(&copier->lock);
        job->has_writer &= !leads;
        copier->mappings -= maps;
        copier->failed |= rc < 0;
    }
    pthread_cond_broadcast(&copier->opened);
    lock_release(&copier->lock);
    unwind_pop(give_up, copier);
    free(chunk);
    free(name);
    return rc;
}

static bool has_work(const struct copier *copier)
{
    vec_each (job, &copier->active)
        if ((*job)->next < (*job)->size)
            return true;
    return copier->started < copier->end;
}

/* `staging` is the folder that holds the top. */
static int write_files(struct copier *copier, const char *staging, struct error *err)
{
    int rc = disk_make_folders(staging, 0777, err);
    copier->mask = permissions_in_folder(&copier->sources, staging);
    vec_each (folder, &copier->folders)
        rc = rc < 0 ? rc
                    : disk_make_folders(arena_format(&copier->arena, "%s%s", copier->top, *folder), copier->mask, err);
    vec_each (job, &copier->jobs)
        copier->options->progress->total += job->mine && !(copier->options->link && original_of(job)) ? job->size : 0;
    for (int last = 0; last < 2; last++) {
        while (copier->end < copier->jobs.count && completes(&copier->jobs.at[copier->end]) == last)
            copier->end++;
        while (rc == 0 && has_work(copier)) /* again, and wider, if the storage has turned out to be slow */
            rc = parallel_for(storage_width(), storage_width(), copy_chunks, copier, err);
    }
    vec_each (folder, &copier->folders)
        rc = rc < 0 ? rc : disk_sync(arena_format(&copier->arena, "%s%s", copier->top, *folder), err);
    return rc;
}

static int already_there(const char *destination, struct error *err)
{
    return fail(err, EEXIST, "%s: already exists, and is never written over; name a path that does not exist yet",
                destination);
}

/* Renaming a folder cannot replace anything but an empty one. */
static int publish(struct copier *copier, struct error *err)
{
    const char *from = copier->top, *to = copier->destination;
    int rc = copier->folders.count ? rename(from, to) : renameat2(AT_FDCWD, from, AT_FDCWD, to, RENAME_NOREPLACE);
    if (rc < 0 && errno == EINVAL && !copier->folders.count) /* network file systems lack the flag */
        rc = link(from, to) == 0 || (errno != EEXIST && access(to, F_OK) < 0 && rename(from, to) == 0) ? 0 : -1;
    if (rc < 0)
        return errno == EEXIST || errno == ENOTEMPTY ? already_there(to, err) : fail_errno(err, "cannot write %s", to);
    struct error ignored;
    char *parent = path_parent(to);
    disk_sync(parent, &ignored);
    free(parent);
    return 1;
}

/* Appends what tells a subtree's values from those of any other. */
static int identify(const struct subtree *subtree, struct buffer *plan, struct error *err)
{
    const struct checkpoint *checkpoint = subtree->checkpoint;
    char fingerprint[DIGEST_SIZE] = "";
    strings names = {0};
    index_fingerprinted_files(checkpoint->index, &names);
    int rc = index_fingerprint(checkpoint->index, &names, fingerprint, err);
    vec_free(&names);
    buffer_printf(plan, "%s %s %" PRId64 " ", fingerprint, subtree->name, subtree->version->changed_ns);
    vec_each (input, &checkpoint->inputs) {
        buffer_printf(plan, "%a ", input->weight);
        rc = rc < 0 ? rc : identify(input->subtree, plan, err);
    }
    return rc;
}

/* Every part works this out alike. The digest keeps parts of different exports from completing each other. */
static int share_out(struct copier *copier, uint64_t *digest, struct error *err)
{
    const struct copy_options *options = copier->options;
    uint64_t *loads = xcalloc((size_t)options->parts, sizeof *loads);
    struct buffer plan = {0};
    const struct subtree *subtree = copier->jobs.count ? copier->jobs.at[0].node.subtree : NULL;
    int rc = subtree ? identify(subtree, &plan, err) : 0;
    buffer_printf(&plan, "%d", options->link);
    vec_each (job, &copier->jobs) {
        int64_t lightest = 0;
        for (int64_t part = 1; part < options->parts; part++)
            lightest = loads[part] < loads[lightest] ? part : lightest;
        lightest = node_is_report(&job->node) ? 0 : lightest; /* its size may differ between processes */
        loads[lightest] += node_is_report(&job->node) ? 0 : job->size + 1;
        job->mine = lightest == options->part;
        buffer_printf(&plan, " %s %" PRIu64, job->name, node_is_report(&job->node) ? 0 : job->size);
    }
    *digest = XXH3_64bits(plan.data, plan.length);
    buffer_free(&plan);
    free(loads);
    return rc;
}

static const char *mark_of(struct copier *copier, const char *staging, int64_t part)
{
    return arena_format(&copier->arena, "%s/part-%" PRId64 ".done", staging, part);
}

/* Whichever part finds all the marks renames the folder; of several that do, one wins and the others see that. */
static int copy_part(struct copier *copier, const char *hidden, struct error *err)
{
    const struct copy_options *options = copier->options;
    uint64_t digest;
    if (share_out(copier, &digest, err) < 0)
        return -1;
    const char *staging =
        arena_format(&copier->arena, "%s-%" PRId64 "-parts-%016" PRIx64, hidden, options->parts, digest);
    copier->top = arena_format(&copier->arena, "%s/files", staging);
    unlink(mark_of(copier, staging, options->part));
    if (write_files(copier, staging, err) < 0)
        return -1;
    int mark = open(mark_of(copier, staging, options->part), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (mark < 0 || close(mark) < 0)
        return fail_errno(err, "cannot write in %s", staging);
    for (int64_t part = 0; part < options->parts; part++)
        if (access(mark_of(copier, staging, part), F_OK) < 0)
            return access(copier->top, F_OK) < 0;
    if (publish(copier, err) < 0 && access(copier->top, F_OK) == 0)
        return -1;
    disk_remove_tree(staging);
    return 1;
}

static int copy_whole(struct copier *copier, const char *hidden, struct error *err)
{
    char *staging = arena_format(&copier->arena, "%s-XXXXXX", hidden);
    if (!mkdtemp(staging))
        return fail_errno(err, "cannot write %s", copier->destination);
    copier->top = arena_format(&copier->arena, "%s/partial", staging);
    int rc = write_files(copier, staging, err) < 0 ? -1 : publish(copier, err);
    disk_remove_tree(staging);
    return rc;
}

static bool is_empty_folder(const char *path)
{
    DIR *folder = opendir(path);
    int seen = 0;
    while (folder && seen < 3 && readdir(folder))
        seen++;
    return folder && closedir(folder) == 0 && seen < 3;
}

/* In a run, the destination must not lie within any step. */
static int check_outside(const struct node *node, const char *destination, struct error *err)
{
    const char *top = node->tree->top->path, *below = text_after(text_after(destination, top), "/");
    struct node step = {0};
    struct error ignored;
    bool is_inside = node->subtree && path_is_within(destination, node_model(node)->from->path);
    for (size_t i = 0; node->subtree && i < node->subtree->checkpoint->inputs.count; i++)
        is_inside |= path_is_within(destination, node->subtree->checkpoint->inputs.at[i].subtree->version->from->path);
    if (node->tree->saves && node->step != node->tree->top)
        is_inside |= path_is_within(destination, node->tree->saves->path);
    for (const char *end = below; !is_inside && end && node->tree->top->is_run && (end = strchr(end + 1, '/'));) {
        char *path = xstrndup(below, (size_t)(end - below));
        is_inside = tree_resolve(node->tree, path, 0, &step, &ignored) == 0 && !step_is_run(step.step);
        node_release(&step);
        free(path);
    }
    if (!is_inside)
        return 0;
    return fail(err, EINVAL, "%s: is inside the checkpoint, which is never changed; choose a place outside it",
                destination);
}

static int check_destination(const struct node *node, const char *path, const char *destination,
                             const struct copy_options *options, struct error *err)
{
    struct stat status;
    bool exists = lstat(destination, &status) == 0;
    if (exists && S_ISDIR(status.st_mode) && node->type != NODE_FOLDER)
        return fail(err, EISDIR, "%s: already exists, as a folder; name the new file itself, such as %s/%s",
                    destination, destination, text_last(path, '/'));
    if (exists && !(S_ISDIR(status.st_mode) && is_empty_folder(destination)))
        return already_there(destination, err);
    if (check_outside(node, destination, err) < 0)
        return -1;
    if (options->parts && node->type != NODE_FOLDER)
        return fail(err, EINVAL, "--part splits a folder between processes, and this is one file");
    return 0;
}

int tree_copy(struct node *node, const char *path, const char *destination, const struct copy_options *options,
              struct error *err)
{
    struct copier copier = {.options = options, .path = path};
    char *whole = path_resolve(destination), *parent = path_parent(whole);
    struct stat status;
    bool is_link = lstat(destination, &status) == 0 && S_ISLNK(status.st_mode);
    copier.destination = whole;
    lock_init(&copier.lock, LOCK_COPY);
    pthread_cond_init(&copier.opened, NULL);
    int rc = is_link ? already_there(destination, err)
             : node_enter(node, err) < 0 || check_destination(node, path, whole, options, err) < 0
                 ? -1
                 : collect(&copier, node, path, "", err);
    vec_sort(&copier.jobs, compare_jobs);
    bool links_any = false;
    vec_each (job, &copier.jobs)
        links_any |= original_of(job) && text_has_suffix(job->name, ".distcp");
    if (rc == 0 && options->link && !links_any)
        rc = fail(err, EINVAL,
                  "--link: the output has none of the checkpoint's own files; it has them only for DCP from a DCP "
                  "checkpoint, with no view, --like or --world-size");
    const char *hidden = arena_format(&copier.arena, "%s/" HIDDEN_NAME, parent, text_last(whole, '/'));
    if (rc == 0)
        rc = disk_make_folders(parent, 0777, err) < 0 ? -1
             : options->parts                         ? copy_part(&copier, hidden, err)
                                                      : copy_whole(&copier, hidden, err);
    vec_each (job, &copier.jobs) {
        finish_job(&copier, job, false, err);
        node_release(&job->node);
    }
    vec_free(&copier.jobs);
    vec_free(&copier.folders);
    vec_free(&copier.sources);
    vec_free(&copier.active);
    arena_free(&copier.arena);
    lock_destroy(&copier.lock);
    pthread_cond_destroy(&copier.opened);
    free(parent);
    free(whole);
    return rc;
}

size_t tree_copy_attempts(const char *destination)
{
    char *whole = path_resolve(destination), *parent = path_parent(whole);
    char *prefix = xformat(HIDDEN_NAME, text_last(whole, '/'));
    DIR *folder = opendir(parent);
    size_t count = 0;
    for (const struct dirent *entry; folder && (entry = readdir(folder));)
        count += text_after(entry->d_name, prefix) && strstr(entry->d_name + strlen(prefix), "-parts-");
    if (folder)
        closedir(folder);
    free(prefix);
    free(parent);
    free(whole);
    return count;
}
