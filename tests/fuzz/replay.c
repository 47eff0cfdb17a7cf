/* Stands in for libFuzzer: gives a target each file of a folder, and each of that file's first few prefixes. */
#include <stdio.h>

#include "input.h"
#include "store/fileset.h"

int main(int count, char **words)
{
    enum { PREFIXES = 16 };
    struct fileset files;
    struct error err;
    size_t replayed = 0;
    fileset_init(&files, count == 2 ? words[1] : "");
    vec_each (name, &fileset_list(&files, "")->files) {
        struct window window = window_whole(fileset_add(&files, "", *name));
        uint8_t *data = xmalloc(window.length);
        if (window_read(window, 0, data, window.length, &err) < 0)
            abort();
        printf("%s\n", *name);
        fflush(stdout);
        for (size_t part = 1; part <= PREFIXES; part++)
            LLVMFuzzerTestOneInput(data, window.length * part / PREFIXES);
        replayed++;
        free(data);
    }
    fileset_free(&files);
    return replayed ? 0 : 1;
}
