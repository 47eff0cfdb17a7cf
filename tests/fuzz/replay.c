/* Stands in for libFuzzer: gives a target each file of some folders, and a few of that file's prefixes. It fails if
 * the target rejects a whole file as unusable, since that file would then test nothing. */
#include <stdio.h>

#include "input.h"
#include "store/fileset.h"

static bool replay(struct file *file)
{
    enum { PREFIXES = 16 };
    struct error err;
    struct window window = window_whole(file);
    uint8_t *data = xmalloc(window.length);
    printf("%s\n", file->path);
    fflush(stdout);
    if (window_read(window, 0, data, window.length, &err) < 0)
        abort();
    for (size_t part = 1; part < PREFIXES; part++)
        LLVMFuzzerTestOneInput(data, window.length * part / PREFIXES);
    bool usable = LLVMFuzzerTestOneInput(data, window.length) == 0;
    if (!usable)
        printf("The target cannot use that input.\n");
    free(data);
    return usable;
}

int main(int count, char **words)
{
    size_t replayed = 0, unusable = 0;
    for (int i = 1; i < count; i++) {
        struct fileset files;
        fileset_init(&files, words[i]);
        vec_each (name, &fileset_list(&files, "")->files) {
            unusable += !replay(fileset_add(&files, "", *name));
            replayed++;
        }
        fileset_free(&files);
    }
    return replayed && !unusable ? 0 : 1;
}
