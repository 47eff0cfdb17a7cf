#include "export/vfile.h"

#include "base/checked.h"
#include "tensor/derive.h"

struct segment {
    uint64_t offset, length;
    enum { SEGMENT_BYTES, SEGMENT_WINDOW, SEGMENT_REGION } kind;
    enum dtype as;
    const char *name;
    union {
        size_t first_byte;
        struct window window;
        struct region region;
    };
};

struct vfile *vfile_new(void)
{
    return xcalloc(1, sizeof(struct vfile));
}

void vfile_free(struct vfile *file)
{
    if (!file)
        return;
    buffer_free(&file->bytes);
    vec_free(&file->segments);
    arena_free(&file->arena);
    free(file->refusal);
    free(file);
}

void vfile_clear(struct vfile *file)
{
    file->size = file->bytes.length = file->bytes_used = file->segments.count = 0;
    arena_free(&file->arena);
}

static void add(struct vfile *file, struct segment segment)
{
    segment.offset = file->size;
    if (!checked_add(file->size, segment.length, &file->size) || file->size > INT64_MAX) {
        file->size = 0;
        file->refusal = file->refusal ? file->refusal : xstrdup("it would be larger than any file can be");
    }
    if (segment.length)
        vec_push(&file->segments, segment);
}

uint64_t vfile_finish(struct vfile *file)
{
    add(file, (struct segment){.length = file->bytes.length - file->bytes_used,
                               .kind = SEGMENT_BYTES,
                               .first_byte = file->bytes_used});
    file->bytes_used = file->bytes.length;
    return file->size;
}

void vfile_add_region(struct vfile *file, const struct region *region, enum dtype as, const char *name)
{
    struct segment segment = {
        0, (uint64_t)region_count(region) * dtype_size(as), SEGMENT_REGION, as, name, .region = *region};
    size_t bytes = (size_t)region->tensor->shape.ndim * sizeof(int64_t);
    if (region->size) {
        segment.region.start = arena_copy(&file->arena, region->start, bytes);
        segment.region.size = arena_copy(&file->arena, region->size, bytes);
    }
    vfile_finish(file);
    add(file, segment);
}

void vfile_add_window(struct vfile *file, struct window window)
{
    vfile_finish(file);
    add(file, (struct segment){.length = window.length, .kind = SEGMENT_WINDOW, .window = window});
}

static int read_segment(const struct vfile *file, const struct segment *segment, uint64_t offset, size_t length,
                        char *out, struct error *err)
{
    if (segment->kind == SEGMENT_WINDOW)
        return window_read_afresh(segment->window, offset, out, length, err);
    if (segment->kind == SEGMENT_BYTES)
        memcpy(out, file->bytes.data + segment->first_byte + offset, length);
    else if (region_read(&segment->region, segment->as, offset, length, out, err) < 0)
        return fail_in(err, "%s", segment->name);
    return 0;
}

static size_t segment_at(const struct vfile *file, uint64_t offset)
{
    size_t low = 0;
    for (size_t high = file->segments.count; high - low > 1;) {
        size_t middle = low + (high - low) / 2;
        *(file->segments.at[middle].offset <= offset ? &low : &high) = middle;
    }
    return low;
}

uint64_t vfile_end_of_turn(const struct vfile *file, uint64_t end)
{
    const struct segment *segment = &file->segments.at[segment_at(file, end - 1)];
    bool is_compressed = segment->kind == SEGMENT_REGION && tensor_is_compressed(segment->region.tensor);
    return is_compressed ? segment->offset + segment->length : end;
}

int vfile_read(const struct vfile *file, uint64_t offset, size_t length, void *out, struct error *err)
{
    if (file->refusal)
        return fail(err, EIO, "%s", file->refusal);
    size_t low = segment_at(file, offset);
    for (char *next = out; length; low++) {
        const struct segment *segment = &file->segments.at[low];
        size_t taken = min_u64(length, segment->offset + segment->length - offset);
        if (read_segment(file, segment, offset - segment->offset, taken, next, err) < 0)
            return -1;
        next += taken;
        offset += taken;
        length -= taken;
    }
    return 0;
}
