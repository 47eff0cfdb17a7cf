/* draft.h has the diagram of the states. */
#include "vfs/draft.h"

#include <assert.h>
#include <inttypes.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/checked.h"
#include "base/lock.h"
#include "codec/npy.h"
#include "store/disk.h"
#include "tree/attributes.h"
#include "tree/edit.h"

/* Where the bytes of a draft came from. This decides whether a CLEAN one may be refreshed or shared. */
enum contents {
    CONTENTS_UNCOPIED,  /* They are those of the node, and are copied when they are first needed. */
    CONTENTS_MAPPABLE,  /* They are a copy of the stored file, or come from a writer that may have mapped them. */
    CONTENTS_OVERWRITE, /* A plain writer gave them, perhaps in another layout than the stored file has. */
};

struct draft {
    struct lock lock;
    _Atomic enum draft_state state;
    _Atomic uint64_t size;
    enum contents contents;
    int failure;   /* A FAILED draft answers with this errno value. */
    bool was_read; /* A reader must go on seeing the value that it began with. */
    int fd;        /* It is -1 until there are bytes to keep. */

    char *path;              /* A temporary file has NULL. */
    struct node node;        /* This is the target as it was at the open or the last commit. */
    struct reader *uncopied; /* With CONTENTS_UNCOPIED, this keeps those bytes on the disk. */
    struct reader *fallback; /* It may be NULL. */
};

static atomic_size_t scratch_files;

static void set_contents(struct draft *draft, enum contents contents)
{
    struct reader *earlier = draft->uncopied;
    draft->uncopied = NULL;
    reader_drop(earlier);
    if (contents == CONTENTS_UNCOPIED) {
        struct node node = node_copy(&draft->node);
        draft->uncopied = reader_open_newest(&node, draft->path, CALLER_SERVER);
        draft->size = draft->uncopied->file->size;
    }
    draft->contents = contents;
}

static void drop_fallback(struct draft *draft)
{
    reader_drop(draft->fallback);
    draft->fallback = NULL;
}

static void fail_for_memory(void *thing)
{
    struct draft *draft = thing;
    draft->failure = ENOMEM;
    draft->state = DRAFT_FAILED;
}

struct draft *draft_new(struct node *node, const char *path)
{
    bool has_value = path && !node_is_missing(node);
    struct draft *draft = xmalloc(sizeof *draft);
    *draft = (struct draft){
        .state = DRAFT_CLEAN,
        .fd = -1,
        .path = path ? xstrdup(path) : NULL,
        .node = *node,
    };
    *node = (struct node){0};
    lock_init(&draft->lock, LOCK_DRAFT);
    lock_set_repair(&draft->lock, fail_for_memory, draft);
    set_contents(draft, has_value ? CONTENTS_UNCOPIED : CONTENTS_MAPPABLE);
    return draft;
}

void draft_free(struct draft *draft)
{
    if (draft->fd >= 0) {
        close(draft->fd);
        scratch_files--;
    }
    reader_drop(draft->uncopied);
    reader_drop(draft->fallback);
    node_release(&draft->node);
    lock_destroy(&draft->lock);
    free(draft->path);
    free(draft);
}

enum draft_state draft_state(const struct draft *draft)
{
    return draft->state;
}

uint64_t draft_size(const struct draft *draft)
{
    return draft->size;
}

static uint64_t largest_value(const struct draft *draft)
{
    const struct region *region = node_region(&draft->node);
    if (!draft->path || (region && draft->node.form == FORM_PT)) /* A .pt may hold a view of any storage. */
        return MAX_TENSOR_BYTES;
    if (!region)
        return MAX_TEXT_BYTES;
    return draft->node.form == FORM_BIN ? region_bytes(region) : (uint64_t)region_count(region) * 16 + MiB;
}

static int mark_failed(struct draft *draft, struct error *err)
{
    char *text = xformat("refused: %s", err->text);
    node_note(&draft->node, draft->path ? draft->path : "a temporary file", text);
    free(text);
    draft->failure = err->code;
    draft->state = DRAFT_FAILED;
    return -1;
}

static int check_not_failed(const struct draft *draft, struct error *err)
{
    return draft->state == DRAFT_FAILED ? fail(err, draft->failure, "an earlier write failed") : 0;
}

/* Checkpoint files may take half of the descriptors. Drafts leave an eighth besides, so that reads never run out. */
static int open_scratch(struct draft *draft, struct error *err)
{
    struct rlimit limit;
    if (draft->fd >= 0)
        return 0;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && scratch_files >= limit.rlim_cur / 8 * 3)
        return fail(err, ENFILE,
                    "too many files are being written at once; close some, or mount with a higher ulimit -n");
    draft->fd = edit_open_scratch(&draft->node, err);
    if (draft->fd < 0)
        return -1;
    scratch_files++;
    return 0;
}

static int resize(int fd, uint64_t size, struct error *err)
{
    return ftruncate(fd, (off_t)size) < 0 ? fail_errno(err, "cannot write in the overlay") : 0;
}

static int copy_file(const struct vfile *file, int fd, struct error *err)
{
    char *block = xmalloc(MiB);
    int rc = resize(fd, 0, err);
    for (uint64_t at = 0; rc == 0 && at < file->size; at += MiB) {
        size_t length = min_u64(MiB, file->size - at);
        if (vfile_read(file, at, length, block, err) < 0 ||
            disk_write(fd, block, length, (int64_t)at, "in the overlay", err) < 0)
            rc = -1;
    }
    free(block);
    return rc;
}

/* Makes sure that the scratch file is there, and holds the contents. */
static int load(struct draft *draft, struct error *err)
{
    if (check_not_failed(draft, err) < 0)
        return -1;
    if (open_scratch(draft, err) < 0)
        return mark_failed(draft, err);
    if (draft->contents != CONTENTS_UNCOPIED)
        return 0;
    if (copy_file(draft->uncopied->file, draft->fd, err) < 0)
        return mark_failed(draft, err);
    set_contents(draft, CONTENTS_MAPPABLE);
    return 0;
}

/* Resolves the target as it is now. On failure, `now` is left empty. */
static bool resolve_target(const struct draft *draft, struct node *now)
{
    struct error ignored;
    return tree_resolve(draft->node.tree, draft->path, RESOLVE_MISSING, now, &ignored) == 0;
}

static void set_node(struct draft *draft, struct node *node)
{
    node_release(&draft->node);
    draft->node = *node;
    *node = (struct node){0};
}

/* A patch starts from the newest value, so that it does not undo what others have written since the open. */
static int prepare_change(struct draft *draft, struct error *err)
{
    struct node now = {0};
    if (draft->state == DRAFT_CLEAN && draft->path && !draft->was_read && !node_is_missing(&draft->node) &&
        resolve_target(draft, &now) && !node_is_missing(&now) && node_time(&now) != node_time(&draft->node)) {
        set_node(draft, &now);
        set_contents(draft, CONTENTS_UNCOPIED);
    }
    node_release(&now);
    return load(draft, err);
}

static bool is_lone_header(const struct draft *draft)
{
    const struct region *region = node_region(&draft->node);
    if (draft->state != DRAFT_CHANGED || !draft->path || !region || draft->node.form != FORM_NPY ||
        region_count(region) == 0)
        return false;
    struct file *file = file_adopt(draft->fd, draft->path);
    bool is_header = npy_is_header(window_whole(file));
    file_free(file);
    return is_header;
}

bool draft_is_lone_header(struct draft *draft)
{
    lock_take(&draft->lock);
    bool is_header = is_lone_header(draft);
    lock_release(&draft->lock);
    return is_header;
}

/* The newcomer may have read the stored file's header, so the draft must have the same layout. */
static bool matches_stored(const struct draft *draft, const struct node *stored)
{
    if (draft->state == DRAFT_EMPTY || draft->size != node_size(stored))
        return false;
    return draft->state != DRAFT_CLEAN ||
           (draft->contents != CONTENTS_OVERWRITE && node_time(stored) == node_time(&draft->node));
}

bool draft_is_shareable(struct draft *draft)
{
    struct node now = {0};
    lock_take(&draft->lock);
    bool is_shareable = draft->state != DRAFT_REFUSED && draft->state != DRAFT_FAILED && draft->path &&
                        resolve_target(draft, &now) &&
                        (node_is_missing(&now) ? node_is_missing(&draft->node) : matches_stored(draft, &now));
    lock_release(&draft->lock);
    node_release(&now);
    return is_shareable;
}

ssize_t draft_read(struct draft *draft, uint64_t offset, size_t length, void *out, struct error *err)
{
    lock_take(&draft->lock);
    draft->was_read = true;
    ssize_t count = load(draft, err);
    if (count == 0 && (count = pread(draft->fd, out, length, (off_t)offset)) < 0)
        error_set_errno(err, "cannot read in the overlay");
    lock_release(&draft->lock);
    return count;
}

static int check_size(const struct draft *draft, uint64_t size, struct error *err)
{
    uint64_t largest = largest_value(draft);
    if (size > largest)
        return fail(err, EFBIG, "it is longer than the %" PRIu64 " bytes that a value for it can have", largest);
    return 0;
}

static enum draft_state state_after_extending(const struct draft *draft)
{
    return draft->size == 0 || draft->state == DRAFT_SIZED || is_lone_header(draft) ? DRAFT_SIZED : DRAFT_CHANGED;
}

static int write_locked(struct draft *draft, int64_t offset, size_t length, const char *bytes, struct error *err)
{
    if (prepare_change(draft, err) < 0)
        return -1;
    uint64_t start = offset < 0 ? draft->size : (uint64_t)offset, end = start + length;
    bool only_extends = start > draft->size && length == 1 && *bytes == 0; /* It is the portable ftruncate. */
    enum draft_state next = only_extends ? state_after_extending(draft) : DRAFT_CHANGED;
    if (check_size(draft, end, err) < 0 ||
        disk_write(draft->fd, bytes, length, (int64_t)start, "in the overlay", err) < 0)
        return mark_failed(draft, err);
    draft->size = end > draft->size ? end : draft->size;
    draft->state = next;
    return 0;
}

int draft_write(struct draft *draft, int64_t offset, size_t length, const void *bytes, struct error *err)
{
    lock_take(&draft->lock);
    int rc = write_locked(draft, offset, length, bytes, err);
    lock_release(&draft->lock);
    return rc;
}

static int empty_locked(struct draft *draft, enum contents contents, struct error *err)
{
    if (check_not_failed(draft, err) < 0)
        return -1;
    if (draft->fd >= 0 && resize(draft->fd, 0, err) < 0)
        return mark_failed(draft, err);
    set_contents(draft, contents);
    draft->size = 0;
    draft->state = DRAFT_EMPTY;
    return 0;
}

static int truncate_locked(struct draft *draft, uint64_t size, struct error *err)
{
    if (size == 0)
        return empty_locked(draft, CONTENTS_OVERWRITE, err);
    if (prepare_change(draft, err) < 0)
        return -1;
    enum draft_state next = size > draft->size ? state_after_extending(draft) : DRAFT_CHANGED;
    if (check_size(draft, size, err) < 0 || resize(draft->fd, size, err) < 0)
        return mark_failed(draft, err);
    draft->size = size;
    draft->state = next;
    return 0;
}

int draft_truncate(struct draft *draft, uint64_t size, struct error *err)
{
    lock_take(&draft->lock);
    int rc = truncate_locked(draft, size, err);
    lock_release(&draft->lock);
    return rc;
}

void draft_restart(struct draft *draft, bool is_mappable)
{
    struct error reported_at_close;
    lock_take(&draft->lock);
    empty_locked(draft, is_mappable ? CONTENTS_MAPPABLE : CONTENTS_OVERWRITE, &reported_at_close);
    lock_release(&draft->lock);
}

void draft_set_fallback(struct draft *draft, struct reader *removed)
{
    lock_take(&draft->lock);
    assert(!draft->fallback);
    draft->fallback = reader_hold(removed);
    lock_release(&draft->lock);
}

void draft_drop_target(struct draft *draft)
{
    lock_take(&draft->lock);
    drop_fallback(draft);
    free(draft->path);
    draft->path = NULL;
    lock_release(&draft->lock);
}

static int store_again(const struct reader *file, const char *path, struct error *err)
{
    const struct node *removed = &file->node;
    if (node_region(removed) && text_is(node_origin(removed), "primed"))
        return edit_touch(removed->tree, path, err);
    int fd = edit_open_scratch(removed, err);
    if (fd < 0)
        return -1;
    int rc = copy_file(file->file, fd, err) < 0 ? -1 : edit_commit(removed->tree, path, fd, err);
    close(fd);
    return rc;
}

/* A value that someone else has written since the removal is newer than the fallback, and stays. */
static void restore_fallback(struct draft *draft)
{
    struct node now = {0};
    struct error err;
    if (draft->fallback && resolve_target(draft, &now) && node_time(&now) == node_time(&draft->node) &&
        store_again(draft->fallback, draft->path, &err) < 0) {
        error_prefix(&err, "the earlier value was removed, and could not be put back");
        node_note(&now, draft->path, err.text);
    }
    node_release(&now);
    drop_fallback(draft);
}

static bool has_changes(const struct draft *draft)
{
    return draft->state == DRAFT_SIZED || draft->state == DRAFT_CHANGED || draft->state == DRAFT_REFUSED;
}

void draft_abort(struct draft *draft)
{
    struct error err;
    lock_take(&draft->lock);
    if (has_changes(draft)) {
        error_set(&err, EIO, "its writer was killed");
        mark_failed(draft, &err);
    }
    if (draft->state != DRAFT_CLEAN)
        restore_fallback(draft);
    lock_release(&draft->lock);
}

static void mark_stored(struct draft *draft)
{
    struct node now = {0};
    if (resolve_target(draft, &now))
        set_node(draft, &now);
    drop_fallback(draft);
    draft->state = DRAFT_CLEAN;
}

static int commit_locked(struct draft *draft, struct error *err)
{
    if (check_not_failed(draft, err) < 0)
        return -1;
    if (!draft->path || !has_changes(draft))
        return 0;
    if (edit_commit(draft->node.tree, draft->path, draft->fd, err) < 0) {
        draft->state = DRAFT_REFUSED;
        return -1;
    }
    mark_stored(draft);
    return 0;
}

int draft_commit(struct draft *draft, struct error *err)
{
    lock_take(&draft->lock);
    int rc = commit_locked(draft, err);
    if (rc < 0)
        restore_fallback(draft);
    lock_release(&draft->lock);
    return rc;
}

int draft_commit_as(struct draft *draft, const char *path, struct error *err)
{
    lock_take(&draft->lock);
    assert(!draft->path || draft->state == DRAFT_FAILED);
    int rc = load(draft, err) < 0 ? -1 : edit_commit(draft->node.tree, path, draft->fd, err);
    if (rc >= 0) {
        draft->path = xstrdup(path);
        mark_stored(draft);
    }
    lock_release(&draft->lock);
    return rc;
}

static int finish(void *context, struct error *err)
{
    struct draft *draft = context;
    lock_take(&draft->lock);
    if (draft->state == DRAFT_SIZED || draft->state == DRAFT_CHANGED)
        commit_locked(draft, err);
    if (draft->state == DRAFT_EMPTY && draft->path && largest_value(draft))
        node_note(&draft->node, draft->path, "refused: it was left empty, so the earlier value stays");
    if (draft->state != DRAFT_CLEAN)
        restore_fallback(draft);
    lock_release(&draft->lock);
    return 0;
}

static int note_lack_of_memory(void *context, struct error *err)
{
    (void)err;
    struct draft *draft = context;
    node_note(&draft->node, draft->path, "memory ran out while it was being written, so it may not have been stored");
    return 0;
}

/* The last pages of a mapping are stored after its writer has gone, so only problems.txt can tell of their loss. */
void draft_finish(struct draft *draft)
{
    struct error noted;
    memory_guard(finish, draft, &noted);
    if (draft->state == DRAFT_FAILED && draft->failure == ENOMEM && draft->path)
        memory_guard(note_lack_of_memory, draft, &noted);
}
