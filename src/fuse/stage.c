#include "fuse/stage.h"

#include <inttypes.h>
#include <unistd.h>

#include "base/checked.h"
#include "codec/npy.h"
#include "fuse/process.h"
#include "store/disk.h"
#include "tree/edit.h"

struct stage {
    atomic_int references;
    struct tree *tree;
    struct node near; /* for notes */
    int fd;
    _Atomic uint64_t size;
    atomic_bool filled, dirty, refused;
    atomic_int broken; /* an errno value: some write did not arrive, so the rest must never be committed */

    pthread_mutex_t lock;
    char *path;
    uint64_t largest;  /* that a valid value could be */
    int64_t base_time; /* of the contents that it was filled from; 0 if they have been replaced */
    bool untouched;    /* fresh, and not written since */
    bool has_elements;
    pid_t writer;
    atomic_bool paged;
};

static uint64_t largest_value(const struct node *node)
{
    if (node->kind != KIND_TENSOR)
        return MAX_TEXT_BYTES;
    if (node->form == FORM_PT) /* it may hold a view of any storage */
        return MAX_TENSOR_BYTES;
    return node->form == FORM_BIN ? region_bytes(&node->shard.region)
                                  : (uint64_t)region_count(&node->shard.region) * 16 + MiB;
}

struct stage *stage_new(const struct node *near, const char *path, bool fresh, struct error *err)
{
    int fd = edit_open_scratch(near, err);
    if (fd < 0) {
        node_note(near, path, err->text);
        return NULL;
    }
    struct stage *stage = xmalloc(sizeof *stage);
    *stage = (struct stage){
        1, near->tree, node_copy(near), fd, .filled = fresh, .path = path ? xstrdup(path) : NULL, .untouched = fresh};
    stage->largest = path ? largest_value(near) : MAX_TENSOR_BYTES;
    stage->has_elements = path && near->kind == KIND_TENSOR && region_count(&near->shard.region) > 0;
    pthread_mutex_init(&stage->lock, NULL);
    return stage;
}

struct stage *stage_hold(struct stage *stage)
{
    stage->references++;
    return stage;
}

void stage_drop(struct stage *stage)
{
    if (!stage || --stage->references > 0)
        return;
    close(stage->fd);
    node_release(&stage->near);
    pthread_mutex_destroy(&stage->lock);
    free(stage->path);
    free(stage);
}

uint64_t stage_size(struct stage *stage)
{
    return stage->size;
}

bool stage_is_filled(struct stage *stage)
{
    return stage->filled;
}

bool stage_is_dirty(struct stage *stage)
{
    return stage->dirty;
}

bool stage_is_paged(struct stage *stage)
{
    return stage->paged;
}

bool stage_is_sound(struct stage *stage)
{
    return !stage->refused && !stage->broken;
}

static int give_up(struct stage *stage, struct error *err)
{
    char *text = xformat("refused: %s", err->text);
    node_note(&stage->near, stage->path ? stage->path : "a temporary file", text);
    free(text);
    stage->broken = err->code;
    return -1;
}

static int copy_contents(struct stage *stage, const struct node *node, struct error *err)
{
    struct vfile *file = node_open(node, stage->path);
    char *block = xmalloc(MiB);
    int rc = ftruncate(stage->fd, 0) < 0 ? fail_errno(err, "cannot write in the overlay") : 0;
    for (uint64_t at = 0; rc == 0 && at < file->size; at += MiB) {
        size_t length = min_u64(MiB, file->size - at);
        rc = vfile_read(file, at, length, block, err) < 0
                 ? -1
                 : disk_write(stage->fd, block, length, (int64_t)at, "in the overlay", err);
    }
    stage->size = file->size;
    free(block);
    vfile_free(file);
    return rc;
}

/* Makes sure that a change starts from the present value, which someone else may have replaced meanwhile. */
static int fill(struct stage *stage, struct error *err)
{
    if (stage->broken)
        return fail(err, stage->broken, "an earlier write failed");
    if (stage->filled && (stage->dirty || !stage->base_time))
        return 0;
    struct node node;
    int rc = tree_resolve(stage->tree, stage->path, RESOLVE_MISSING, &node, err);
    if (rc == 0 && (!stage->filled || node_time(&node) != stage->base_time)) {
        rc = copy_contents(stage, &node, err);
        stage->base_time = node_time(&node);
    }
    node_release(&node);
    stage->filled = true;
    return rc < 0 ? give_up(stage, err) : 0;
}

ssize_t stage_read(struct stage *stage, uint64_t offset, size_t length, void *out, struct error *err)
{
    pthread_mutex_lock(&stage->lock);
    ssize_t count = fill(stage, err) < 0 ? -1 : pread(stage->fd, out, length, (off_t)offset);
    pthread_mutex_unlock(&stage->lock);
    return count;
}

static int check_size(struct stage *stage, uint64_t size, struct error *err)
{
    if (size <= stage->largest)
        return 0;
    error_set(err, EFBIG, "it is longer than the %" PRIu64 " bytes that a value for it can have", stage->largest);
    return give_up(stage, err);
}

static void mark_changed(struct stage *stage, uint64_t size, pid_t writer)
{
    stage->size = size;
    stage->dirty = true;
    stage->untouched &= size == 0;
    stage->writer = writer ? writer : stage->writer;
}

int stage_write(struct stage *stage, int64_t offset, size_t length, const void *bytes, pid_t writer, struct error *err)
{
    pthread_mutex_lock(&stage->lock);
    int rc = fill(stage, err);
    uint64_t start = offset < 0 ? stage->size : (uint64_t)offset, end = start + length;
    rc = rc < 0 ? rc : check_size(stage, end, err);
    if (rc == 0 && disk_write(stage->fd, bytes, length, (int64_t)start, "in the overlay", err) < 0)
        rc = give_up(stage, err);
    stage->paged = stage->paged || !writer;
    if (rc == 0)
        mark_changed(stage, end > stage->size ? end : stage->size, writer);
    pthread_mutex_unlock(&stage->lock);
    return rc;
}

int stage_truncate(struct stage *stage, uint64_t size, pid_t writer, struct error *err)
{
    pthread_mutex_lock(&stage->lock);
    if (size == 0 && !stage->broken) {
        stage->filled = stage->untouched = true;
        stage->base_time = 0;
    }
    int rc = fill(stage, err) < 0 ? -1 : check_size(stage, size, err);
    if (rc == 0 && ftruncate(stage->fd, (off_t)size) < 0) {
        error_set_errno(err, "cannot write in the overlay");
        rc = give_up(stage, err);
    }
    if (rc == 0)
        mark_changed(stage, size, writer);
    pthread_mutex_unlock(&stage->lock);
    return rc;
}

static int commit(struct stage *stage, const char *path, struct error *err)
{
    if (stage->broken)
        return fail(err, stage->broken, "an earlier write failed");
    int rc = edit_commit(stage->tree, path, stage->fd, err);
    stage->refused = rc < 0;
    stage->dirty = rc < 0;
    struct node node;
    if (rc == 0 && tree_resolve(stage->tree, path, 0, &node, err) == 0) {
        stage->base_time = node_time(&node);
        node_release(&node);
    }
    return rc < 0 ? -1 : 1;
}

/* It has new contents that owe nothing to the stored ones, and may still be committed. */
static bool is_replacing(const struct stage *stage)
{
    return stage->dirty && !stage->broken && !stage->base_time;
}

bool stage_awaits_pages(struct stage *stage)
{
    pthread_mutex_lock(&stage->lock);
    bool awaits = is_replacing(stage) && !stage->paged;
    pthread_mutex_unlock(&stage->lock);
    return awaits;
}

pid_t stage_awaits_data(struct stage *stage)
{
    pthread_mutex_lock(&stage->lock);
    bool awaits = is_replacing(stage) && stage->path && form_of_name(stage->path) == FORM_NPY && stage->has_elements;
    if (awaits) {
        struct file *file = file_adopt(stage->fd, stage->path);
        awaits = npy_is_header(window_whole(file));
        file_free(file);
    }
    pid_t writer = awaits ? stage->writer : 0;
    pthread_mutex_unlock(&stage->lock);
    return writer;
}

int stage_flush(struct stage *stage, pid_t closer, struct error *err)
{
    pthread_mutex_lock(&stage->lock);
    /* A killed process closes its files too, and the right size does not show that it had finished. */
    if (stage->dirty && !stage->broken && closer && process_was_killed(closer) &&
        (closer == stage->writer || !process_is_running(stage->writer))) {
        error_set(err, EINTR, "its writer was killed");
        give_up(stage, err);
    }
    /* Shells and dd close once before they write anything. */
    int rc = stage->broken ? fail(err, stage->broken == EINTR ? EIO : stage->broken, "an earlier write failed")
             : stage->dirty && !stage->untouched && stage->path ? commit(stage, stage->path, err)
                                                                : 0;
    pthread_mutex_unlock(&stage->lock);
    return rc;
}

void stage_finish(struct stage *stage, bool replaces)
{
    struct error noted;
    pthread_mutex_lock(&stage->lock);
    if (stage->untouched && (replaces || stage->dirty) && stage->path && stage->largest && !stage->broken)
        node_note(&stage->near, stage->path, "refused: it was left empty, so the earlier value stays");
    pthread_mutex_unlock(&stage->lock);
    if (stage_is_sound(stage))
        stage_flush(stage, 0, &noted); /* what came through a mapping, after the last close */
}

int stage_land(struct stage *stage, const char *path, struct error *err)
{
    pthread_mutex_lock(&stage->lock);
    int rc = commit(stage, path, err);
    stage->refused = false;
    if (rc > 0)
        stage->path = xstrdup(path);
    pthread_mutex_unlock(&stage->lock);
    return rc;
}
