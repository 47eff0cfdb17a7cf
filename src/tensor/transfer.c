#include "tensor/transfer.h"

#include "base/checked.h"

enum {
    SCRATCH_BYTES = 256 << 10, /* stays in the second-level cache */
    VECTOR_RUN = 1024,         /* from this length on, the kernel scatters runs faster than a second copy does */
    LONE_RUN = 256,            /* from this length on, a run is worth a read of its own, which spares the gaps */
    CHEAP_GAP = 4096,          /* copying this much costs about one read */
    MOST_VECTORS = 256,
};

/* Drops axes of one, sorts the rest outermost first for one side, and joins those that are one run on both. */
static void simplify(struct transfer *t, bool by_source)
{
    int count = 0;
    for (int i = 0; i < t->ndim; i++) {
        struct transfer_axis axis = t->axes[i];
        if (axis.size == 1)
            continue;
        int at = count++;
        for (; at > 0 && (by_source ? t->axes[at - 1].from < axis.from : t->axes[at - 1].to < axis.to); at--)
            t->axes[at] = t->axes[at - 1];
        t->axes[at] = axis;
    }
    t->ndim = 0;
    for (int i = 0; i < count; i++) {
        struct transfer_axis axis = t->axes[i], *outer = t->ndim ? &t->axes[t->ndim - 1] : NULL;
        if (outer && outer->from == axis.from * axis.size && outer->to == axis.to * axis.size)
            *outer = (struct transfer_axis){outer->size * axis.size, axis.from, axis.to};
        else
            t->axes[t->ndim++] = axis;
    }
    if (t->ndim == 0)
        t->axes[t->ndim++] = (struct transfer_axis){1, (int64_t)dtype_size(t->dtype), (int64_t)dtype_size(t->dtype)};
}

static inline void copy_elements(const struct transfer_axis *axis, size_t size, const char *from, char *to)
{
    for (int64_t i = 0, count = axis->size, step = axis->from, stride = axis->to; i < count; i++)
        memcpy(to + i * stride, from + i * step, size);
}

static void copy_line(const struct transfer_axis *axis, size_t size, const char *from, char *to)
{
    static const char zeros[16];
    if (axis->to == (int64_t)size && axis->from == (int64_t)size)
        memcpy(to, from, (size_t)axis->size * size);
    else if (axis->to == (int64_t)size && axis->from == 0 && memcmp(from, zeros, size) == 0)
        memset(to, 0, (size_t)axis->size * size);
    else if (size == 2) /* constant sizes become plain moves */
        copy_elements(axis, 2, from, to);
    else if (size == 4)
        copy_elements(axis, 4, from, to);
    else if (size == 8)
        copy_elements(axis, 8, from, to);
    else
        copy_elements(axis, size, from, to);
}

static void copy_axes(const struct transfer_axis *axes, int ndim, size_t size, const char *from, char *to)
{
    if (ndim == 1)
        copy_line(axes, size, from, to);
    for (int64_t i = 0; ndim > 1 && i < axes->size; i++)
        copy_axes(axes + 1, ndim - 1, size, from + i * axes->from, to + i * axes->to);
}

void transfer_from_memory(struct transfer *transfer, const void *from, void *to)
{
    simplify(transfer, false);
    copy_axes(transfer->axes, transfer->ndim, dtype_size(transfer->dtype), from, to);
}

static void negate(uint8_t *number, size_t size, bool is_float)
{
    uint64_t bits = is_float ? load_le(number, size) ^ (uint64_t)1 << (8 * size - 1) : 0 - load_le(number, size);
    memcpy(number, &bits, size);
}

static void apply_fixes(uint8_t *bytes, size_t length, enum dtype dtype, unsigned fixes)
{
    size_t size = dtype_size(dtype_part(dtype));
    bool is_complex = DTYPES[dtype].class == CLASS_COMPLEX;
    for (size_t at = 0; fixes && at < length; at += size) {
        if (fixes & FIX_SWAP) {
            uint64_t swapped = __builtin_bswap64(load_le(bytes + at, size)) >> (64 - 8 * size);
            memcpy(bytes + at, &swapped, size);
        }
        bool conjugated = fixes & FIX_CONJUGATE && is_complex && at / size % 2;
        if (conjugated != ((fixes & FIX_NEGATE) != 0))
            negate(bytes + at, size, dtype_is_float(dtype_part(dtype)));
    }
}

struct reading {
    struct file *file;
    unsigned fixes;
    char *scratch;
    struct error *err;
};

/* The source is one run, and the destination is runs of the innermost axis. */
static int read_in_place(struct reading *reading, const struct transfer *t, uint64_t offset, char *to)
{
    const struct transfer_axis *inner = &t->axes[t->ndim - 1];
    size_t run = (size_t)(inner->size * inner->from);
    struct iovec vectors[MOST_VECTORS];
    int64_t index[MAX_AXES] = {0};
    for (int count = 0, axis = 0; axis >= 0;) {
        vectors[count++] = (struct iovec){to, run};
        for (axis = t->ndim - 2; axis >= 0 && ++index[axis] == t->axes[axis].size; axis--) {
            to -= (index[axis] - 1) * t->axes[axis].to;
            index[axis] = 0;
        }
        to += axis >= 0 ? t->axes[axis].to : 0;
        if (count == MOST_VECTORS || axis < 0) {
            if (file_read_pinned(reading->file, offset, vectors, count, reading->err) < 0)
                return -1;
            offset += (uint64_t)count * run;
            count = 0;
        }
    }
    return 0;
}

static int read_and_scatter(struct reading *reading, struct transfer t, uint64_t offset, size_t span, char *to)
{
    if (!reading->scratch)
        reading->scratch = xmalloc(SCRATCH_BYTES);
    if (file_read_pinned(reading->file, offset, &(struct iovec){reading->scratch, span}, 1, reading->err) < 0)
        return -1;
    apply_fixes((uint8_t *)reading->scratch, span, t.dtype, reading->fixes);
    transfer_from_memory(&t, reading->scratch, to);
    return 0;
}

/* The axes are sorted for the source. Halves the outermost until what is left is worth one read. */
static int read_block(struct reading *reading, struct transfer *t, uint64_t offset, char *to)
{
    int64_t size = (int64_t)dtype_size(t->dtype), span = size, useful = size, run = size;
    bool one_run = true;
    for (int i = t->ndim - 1; i >= 0; i--) {
        const struct transfer_axis *axis = &t->axes[i];
        if (axis->size == 1)
            continue;
        one_run &= axis->from == span;
        run = axis->from == run ? run * axis->size : run;
        useful *= axis->from ? axis->size : 1;
        span += (axis->size - 1) * axis->from;
    }
    const struct transfer_axis *inner = &t->axes[t->ndim - 1];
    bool inner_is_run = inner->from == size && inner->to == size;
    if (one_run && !reading->fixes && inner_is_run && (inner->size * size >= VECTOR_RUN || inner->size * size == span))
        return read_in_place(reading, t, offset, to);
    /* NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): run divides useful */
    bool dense = span <= useful + useful / 16 || (run < LONE_RUN && span / (useful / run) <= CHEAP_GAP);
    if (dense && span <= SCRATCH_BYTES)
        return read_and_scatter(reading, *t, offset, (size_t)span, to);

    struct transfer_axis *outer = t->axes;
    while (outer->size == 1)
        outer++;
    int64_t whole = outer->size, half = whole / 2;
    outer->size = half;
    int rc = read_block(reading, t, offset, to);
    outer->size = whole - half;
    if (rc == 0)
        rc = read_block(reading, t, offset + (uint64_t)(half * outer->from), to + half * outer->to);
    outer->size = whole;
    return rc;
}

int transfer_from_file(struct transfer *transfer, struct window window, uint64_t offset, unsigned fixes, void *to,
                       struct error *err)
{
    uint64_t span = dtype_size(transfer->dtype);
    for (int i = 0; i < transfer->ndim; i++)
        span += (uint64_t)((transfer->axes[i].size - 1) * transfer->axes[i].from);
    if (!range_fits(offset, span, window.length))
        return fail_file(err, EIO, window.file->name, "is damaged: a shard is shorter than its shape needs");
    if (file_pin(window.file, err) < 0)
        return -1;
    struct reading reading = {.file = window.file, .fixes = fixes, .err = err};
    simplify(transfer, true);
    int rc = read_block(&reading, transfer, window.offset + offset, to);
    free(reading.scratch);
    return file_unpin(window.file, rc, err);
}
