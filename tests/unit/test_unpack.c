/* Compressed data read through the cache: in order, in no order, from many threads, nested, and damaged. */
#include <sys/mman.h>
#include <unistd.h>
#include <zstd.h>

#include "base/limits.h"
#include "base/threads.h"
#include "check.h"
#include "store/disk.h"
#include "store/unpack.h"

/* This is more than the cache holds for two threads. */
#define LARGE (40 * MiB)

static char *plain_bytes(size_t length)
{
    char *bytes = xcalloc(length, 1);
    for (size_t at = 0; at + 8 <= length; at += 256)
        random_fill(bytes + at, 8);
    return bytes;
}

static void add_frame(struct buffer *out, const void *bytes, size_t length)
{
    size_t start = out->length, room = ZSTD_compressBound(length);
    out->length = start + ZSTD_compress(buffer_extend(out, room), room, bytes, length, 1);
}

static struct packed chunk_of(const struct buffer *stored, uint64_t most)
{
    int fd = memfd_create("chunk", 0);
    CHECK_OK(disk_write(fd, stored->data, stored->length, 0, "chunk", &last_error));
    return (struct packed){
        .window = window_whole(file_adopt(fd, "chunk")), .packing = PACKING_ZSTD_CHUNK, .most = most};
}

static struct packed compress(const char *bytes, size_t length)
{
    struct buffer stored = {0};
    threads_set_count(2);
    add_frame(&stored, bytes, length);
    struct packed packed = chunk_of(&stored, length);
    buffer_free(&stored);
    return packed;
}

static void discard(struct packed packed)
{
    close(packed.window.file->fd);
    file_free(packed.window.file);
}

static int read_part(const struct packed *packed, uint64_t offset, void *bytes, size_t length, struct error *err)
{
    struct window plain;
    if (unpack_acquire(packed, &plain, err) < 0)
        return -1;
    int rc = window_read(plain, offset, bytes, length, err);
    unpack_release(plain);
    return rc;
}

static void check_part(const struct packed *packed, const char *wanted, uint64_t offset, size_t length)
{
    struct error err;
    char *got = xmalloc(length);
    if (read_part(packed, offset, got, length, &err) < 0)
        FAIL("%s", err.text);
    CHECK_BYTES(got, wanted + offset, length);
    free(got);
}

static void a_read_in_order_unpacks_what_it_needs_once(void)
{
    char *bytes = plain_bytes(LARGE);
    struct packed packed = compress(bytes, LARGE);
    struct unpack_totals before = unpack_totals();
    check_part(&packed, bytes, 0, 100);
    CHECK(unpack_totals().unpacked - before.unpacked < MiB);
    for (uint64_t at = 0; at < LARGE; at += 300000)
        check_part(&packed, bytes, at, min_u64(300000, LARGE - at));
    CHECK_INT(unpack_totals().unpacked - before.unpacked, LARGE);
    CHECK_INT(unpack_totals().spilt, before.spilt);
    discard(packed);
    free(bytes);
}

static void a_read_in_no_order_costs_a_few_passes(void)
{
    char *bytes = plain_bytes(LARGE);
    struct packed packed = compress(bytes, LARGE);
    struct unpack_totals before = unpack_totals();
    for (int i = 0; i < 500; i++)
        check_part(&packed, bytes, random_below(LARGE - 1000), 1000);
    CHECK(unpack_totals().unpacked - before.unpacked <= 4 * LARGE);
    CHECK_INT(unpack_totals().spilt - before.spilt, LARGE);
    discard(packed);
    free(bytes);
}

enum { STREAMS = 6, STREAM_BYTES = 7 << 20, READS = 3000, READ_BYTES = 20000 };

struct crowd {
    char *bytes[STREAMS];
    struct packed packed[STREAMS];
    uint64_t offsets[READS];
};

static int read_in_crowd(void *context, size_t index, size_t worker, struct error *err)
{
    (void)worker, (void)err;
    const struct crowd *crowd = context;
    check_part(&crowd->packed[index % STREAMS], crowd->bytes[index % STREAMS], crowd->offsets[index], READ_BYTES);
    return 0;
}

static void many_threads_share_streams(void)
{
    struct crowd crowd;
    for (int i = 0; i < STREAMS; i++) {
        crowd.bytes[i] = plain_bytes(STREAM_BYTES);
        crowd.packed[i] = compress(crowd.bytes[i], STREAM_BYTES);
        crowd.packed[i].packing = i % 2 ? PACKING_ZSTD : PACKING_ZSTD_CHUNK;
    }
    for (int i = 0; i < READS; i++)
        crowd.offsets[i] = random_below(STREAM_BYTES - READ_BYTES);
    CHECK_OK(parallel_for(READS, 8, read_in_crowd, &crowd, &last_error));
    for (int i = 0; i < STREAMS; i++) {
        discard(crowd.packed[i]);
        free(crowd.bytes[i]);
    }
}

static void a_chunk_may_lie_in_compressed_data(void)
{
    char *bytes = plain_bytes(5000), byte;
    struct buffer node = {0};
    buffer_fill(&node, 'x', 77);
    add_frame(&node, bytes, 5000);
    struct packed packed = compress(node.data, node.length);
    packed.most = 5000;
    packed.inner = (struct inner_range){.offset = 77, .length = (uint32_t)node.length - 77};
    check_part(&packed, bytes, 123, 4000);
    packed.inner.length++;
    CHECK(read_part(&packed, 0, &byte, 1, &last_error) < 0);
    discard(packed);
    buffer_free(&node);
    free(bytes);
}

static void a_chunk_of_another_length_is_refused(void)
{
    static const size_t lengths[] = {1000, 3 * MiB};
    for (size_t i = 0; i < 3 * COUNT_OF(lengths); i++) {
        size_t length = lengths[i / 3];
        char *bytes = plain_bytes(length), byte;
        struct packed packed = compress(bytes, length);
        packed.most += i % 3 == 0;
        packed.most -= i % 3 == 1;
        packed.window.length -= i % 3 == 2;
        check_case("case %zu", i);
        CHECK(read_part(&packed, packed.most - 1, &byte, 1, &last_error) < 0);
        CHECK(read_part(&packed, 0, &byte, 1, &last_error) < 0);
        discard(packed);
        free(bytes);
    }
}

const struct test TESTS[] = {
    TEST(a_read_in_order_unpacks_what_it_needs_once),
    TEST(a_read_in_no_order_costs_a_few_passes),
    TEST(many_threads_share_streams),
    TEST(a_chunk_may_lie_in_compressed_data),
    TEST(a_chunk_of_another_length_is_refused),
    {NULL},
};
