/* Like checkpoint.c, but on what the real frameworks wrote. That reaches more of each reader, and is far slower.
 *
 * An input is a line "<fixture>/ckpt/<file>" and then the bytes that replace that file, in a folder of links to the
 * rest of the fixture. So a mutation is met among files that are sound, as damage is. */
#include <fcntl.h>
#include <unistd.h>

#include "input.h"
#include "store/disk.h"
#include "walk.h"

static void link_folder(struct fileset *files, const char *folder, const char *into, const char *replaced,
                        const uint8_t *data, size_t size)
{
    const struct listing *listing = fileset_list(files, folder);
    struct error err;
    disk_make_folders(fileset_join(files, into, folder), 0700, &err);
    vec_each (name, &listing->folders)
        link_folder(files, fileset_join(files, folder, *name), into, replaced, data, size);
    vec_each (name, &listing->files) {
        const char *path = fileset_join(files, folder, *name), *copy = fileset_join(files, into, path);
        int fd = text_is(path, replaced) ? creat(copy, 0600) : -1;
        if (fd >= 0 ? disk_write(fd, data, size, 0, copy, &err) < 0 || close(fd) < 0
                    : symlink(fileset_join(files, files->root, path), copy) < 0)
            abort();
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const uint8_t *newline = size ? memchr(data, '\n', min_u64(size, 200)) : NULL;
    if (!newline)
        return -1;
    char *line = xstrndup((const char *)data, (size_t)(newline - data)), *inner = strstr(line, "/ckpt/");
    char *original = xformat("%s/%s", getenv("CKPTFS_FIXTURES"), line), into[] = "/dev/shm/ckptfs-fuzz-XXXXXX";
    struct stat status;
    bool usable =
        inner && path_is_confined(line) && stat(original, &status) == 0 && S_ISREG(status.st_mode) && mkdtemp(into);
    if (usable) {
        struct fileset files;
        original[strlen(original) - strlen(inner) + strlen("/ckpt")] = '\0';
        fileset_init(&files, original);
        link_folder(&files, "", into, inner + strlen("/ckpt/"), newline + 1, size - (size_t)(newline + 1 - data));
        walk_checkpoint(into, 10);
        disk_remove_tree(into);
        fileset_free(&files);
    }
    free(original);
    free(line);
    return usable ? 0 : -1;
}
