/* Ranges of files, and reads that stay within them. Safe from any thread. */
#pragma once

#include "base/buffer.h"
#include "store/file.h"

/* A range of a file. */
struct window {
    struct file *file;
    uint64_t offset, length;
};

struct window window_whole(struct file *file);
/* False if the part does not lie within the window. */
bool window_part(struct window whole, uint64_t offset, uint64_t length, struct window *part);
/* For headers: a few bytes may come from an earlier read, and so not show that the file has changed since. */
int window_read(struct window window, uint64_t offset, void *bytes, size_t length, struct error *err);
/* For data. The range must lie within the window. */
int window_read_afresh(struct window window, uint64_t offset, void *bytes, size_t length, struct error *err);
/* Appends a text file's contents as plain UTF-8. */
int window_read_text(struct window window, struct buffer *text, struct error *err);
