#include "codec/item.h"

#include <string.h>

#include "codec/torchsave.h"

int item_locate(struct packed item, struct array *array, struct error *err)
{
    struct torchsave save;
    int rc = torchsave_open(&save, item, false, err);
    if (rc == 0)
        rc = torchsave_array(&save, save.root, array, err);
    torchsave_close(&save);
    return rc;
}

enum { FRAME_END_BYTES = 1024, FRAMES = 4 };

/* All that opening an item looks at, and what that gave. The head has the pickle and the local headers up to the
 * storage's, and the tail is the zip's directory without its CRCs. The shards of a tensor mostly have the same frame,
 * and comparing it costs far less than parsing it. */
struct frame {
    size_t item_length, head_length, tail_length;
    uint8_t head[FRAME_END_BYTES], tail[FRAME_END_BYTES];
    struct array array;
};

static bool has_frame(const uint8_t *bytes, size_t length, const struct frame *frame)
{
    return length == frame->item_length && memcmp(bytes, frame->head, frame->head_length) == 0 &&
           memcmp(bytes + length - frame->tail_length, frame->tail, frame->tail_length) == 0;
}

static uint64_t end_of(struct window window)
{
    return window.offset + window.length;
}

/* Whether the item is a zip with the pickle, the elements and the directory in that order, all usable as they lie. */
static bool is_plain(const struct torchsave *save, const struct array *array, size_t directory)
{
    struct window item = save->packed.window, storage = array->storage.window;
    return save->folder && save->window.length == item.length && !save->packed_pickle.packing &&
           !array->storage.packing && !array->fixes && end_of(save->plain_pickle) <= storage.offset &&
           end_of(storage) <= item.offset + directory;
}

static bool learn_frame(struct frame *frame, struct packed item, const uint8_t *bytes, size_t directory)
{
    struct torchsave save;
    struct array array;
    struct error ignored;
    bool is_usable = torchsave_open(&save, item, false, &ignored) == 0 &&
                     torchsave_array(&save, save.root, &array, &ignored) == 0 && is_plain(&save, &array, directory) &&
                     array.storage.window.offset - item.window.offset <= FRAME_END_BYTES;
    torchsave_close(&save);
    if (!is_usable)
        return false;
    frame->item_length = item.window.length;
    frame->head_length = array.storage.window.offset - item.window.offset;
    frame->tail_length = item.window.length - directory;
    memcpy(frame->head, bytes, frame->head_length);
    memcpy(frame->tail, bytes + directory, frame->tail_length);
    frame->array = (struct array){.dtype = array.dtype, .shape = array.shape, .skip = frame->head_length + array.skip};
    memcpy(frame->array.strides, array.strides, sizeof array.strides);
    return true;
}

const struct array *item_read_small(struct packed item, uint8_t bytes[SMALL_ITEM_BYTES])
{
    static _Thread_local struct frame frames[FRAMES];
    static _Thread_local size_t newest;
    struct error ignored;
    size_t length = item.window.length;
    if (item.packing || length > SMALL_ITEM_BYTES || nearby_read(item.window, bytes, &ignored) < 0)
        return NULL;
    size_t directory = zip_blank_checksums(bytes, length);
    if (!directory || length - directory > FRAME_END_BYTES)
        return NULL;
    for (size_t age = 0; age < FRAMES; age++)
        if (has_frame(bytes, length, &frames[(newest - age) % FRAMES]))
            return &frames[(newest - age) % FRAMES].array;
    struct frame *oldest = &frames[++newest % FRAMES];
    return learn_frame(oldest, item, bytes, directory) ? &oldest->array : NULL;
}
