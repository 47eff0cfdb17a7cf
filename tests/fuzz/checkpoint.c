/* Every format reader, through naming and the index to reads, views and exports.
 *
 * An input is a whole checkpoint. Each of its files is a line "==> <name>" and then the file's bytes, up to the next
 * "==> ". The seeds, from make_seeds.py, are as small as each format allows, and the slow steps after
 * the readers are mostly skipped when a mutation has not changed what the readers find. */
#include <fcntl.h>
#include <unistd.h>
#include <xxhash.h>

#include "format/format.h"
#include "format/orbax/blob.h"
#include "input.h"
#include "store/disk.h"
#include "store/fileset.h"
#include "walk.h"

enum { MOST_FILES = 12, LONGEST_NAME = 100 };

static const char MARK[] = "==> ";
static char folder[] = "/dev/shm/ckptfs-fuzz-XXXXXX";

/* A mutation would seldom get past the checksum of an OCDBT node. */
static void mend_node(int fd, const char *bytes, size_t length)
{
    if (length < 6 || memcmp(bytes, "\x0c\xdb", 2) != 0)
        return;
    uint32_t crc = crc32c(bytes, length - sizeof crc);
    if (pwrite(fd, &crc, sizeof crc, (off_t)(length - sizeof crc)) < 0)
        abort();
}

/* False if the name is not a relative path that a file can have. */
static bool write_file(const char *name, const char *bytes, size_t length)
{
    struct error err;
    if (!path_is_confined(name))
        return false;
    char *path = xformat("%s/%s", folder, name), *parent = path_parent(path);
    int fd = !strchr(name, '/') || disk_make_folders(parent, 0700, &err) == 0 ? creat(path, 0600) : -1;
    if (fd >= 0) {
        if (disk_write(fd, bytes, length, 0, path, &err) < 0)
            abort();
        mend_node(fd, bytes, length);
        close(fd);
    }
    free(parent);
    free(path);
    return fd >= 0;
}

static bool write_files(const char *at, const char *end)
{
    for (int count = 0; at < end; count++) {
        at += strlen(MARK);
        const char *newline = memchr(at, '\n', min_u64((size_t)(end - at), LONGEST_NAME));
        if (!newline || count == MOST_FILES)
            return false;
        char name[LONGEST_NAME] = "";
        memcpy(name, at, (size_t)(newline - at));
        const char *bytes = newline + 1, *next = memmem(bytes, (size_t)(end - bytes), MARK, strlen(MARK));
        at = next ? next : end;
        if (!write_file(name, bytes, (size_t)(at - bytes)))
            return false;
    }
    return true;
}

static uint64_t digest_item(const struct item *item, struct problems *problems, uint64_t digest)
{
    struct tensor *tensor = item->tensor;
    digest = XXH3_64bits_withSeed(item->name, item->name ? strlen(item->name) : 0, digest + item->lost);
    if (!tensor)
        return digest;
    if (!tensor->derivation && !tensor->layout)
        tensor_survey(tensor, "tensor", problems);
    read_tensor(tensor);
    return XXH3_64bits_withSeed(tensor->shape.dim, (size_t)tensor->shape.ndim * sizeof *tensor->shape.dim,
                                digest + tensor->dtype + 64 * tensor->pieces.count);
}

/* Runs the readers, reads each tensor, and digests the names, dtypes and shapes. Returns 0 if the readers refuse. */
static uint64_t read_checkpoint(void)
{
    struct location location;
    struct error err;
    uint64_t digest = 0;
    if (location_find(&location, folder, &err) == 0) {
        struct fileset files;
        struct problems problems;
        struct saved saved;
        fileset_init(&files, location.root);
        problems_init(&problems);
        saved_init(&saved, &files, &problems);
        digest = location.is_run || format_read(&location, &saved, &err) == 0;
        for (size_t i = 0; digest && i < saved.items.count; i++)
            digest = digest_item(saved.items.at[i], &problems, digest);
        saved_free(&saved);
        problems_free(&problems);
        fileset_free(&files);
    }
    location_free(&location);
    return digest;
}

/* One in so many goes on anyway, for the sake of the plain values. A process's first input always does, so a find
 * can be run again alone. */
static bool is_worth_walking(uint64_t digest)
{
    enum { ONE_IN = 64 };
    static uint64_t seen[1 << 16], inputs;
    uint64_t *slot = &seen[digest % COUNT_OF(seen)];
    bool is_new = *slot != digest;
    *slot = digest;
    return digest && (is_new || ++inputs % ONE_IN == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size < strlen(MARK) || memcmp(data, MARK, strlen(MARK)) != 0)
        return -1;
    threads_set_count(1);
    memset(strrchr(folder, '-') + 1, 'X', strlen("XXXXXX"));
    if (!mkdtemp(folder))
        abort();
    bool usable = write_files((const char *)data, (const char *)data + size);
    if (usable && is_worth_walking(read_checkpoint()))
        walk_checkpoint(folder, 10);
    disk_remove_tree(folder);
    return usable ? 0 : -1;
}
