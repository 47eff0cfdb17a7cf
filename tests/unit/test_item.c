/* Small items, whose frames are compared instead of parsed, against the parser. */
#include "codec/item.h"
#include "samples.h"

static struct buffer random_item(void)
{
    /* Several of these give items of one length. */
    static const struct shape shapes[] = {{2, {2, 6}}, {2, {6, 2}}, {2, {3, 4}}, {1, {12}}, {0}, {2, {0, 3}}, {1, {9}}};
    static const enum dtype dtypes[] = {DT_FLOAT32, DT_INT32, DT_BFLOAT16};
    uint8_t data[12 * 4];
    struct buffer item = {0};
    for (size_t i = 0; i < sizeof data; i++)
        data[i] = (uint8_t)random_below(256);
    write_torch_save(&item, RANDOM_OF(dtypes), &RANDOM_OF(shapes), data);
    return item;
}

/* Returns whether the item was taken for a small one. */
static bool check_against_parser(const struct buffer *item)
{
    uint8_t bytes[SMALL_ITEM_BYTES];
    struct array parsed;
    struct error err;
    uint64_t lead = random_below(100), span = 0;
    struct file *file = scratch_file(NULL, 0);
    scratch_write(file, lead, item->data, item->length);
    struct packed packed = {.window = {file, lead, item->length}};
    const struct array *small = item_read_small(packed, bytes);
    if (small) {
        CHECK_INT(item_locate(packed, &parsed, &err), 0);
        CHECK(small->dtype == parsed.dtype && shape_equal(&small->shape, &parsed.shape));
        CHECK(memcmp(small->strides, parsed.strides, (size_t)parsed.shape.ndim * sizeof *parsed.strides) == 0);
        CHECK(!parsed.fixes && !parsed.storage.packing && array_span(&parsed, &span));
        CHECK_INT(lead + small->skip, parsed.storage.window.offset + parsed.skip);
        CHECK(memcmp(bytes + small->skip, item->data + small->skip, span) == 0);
    }
    scratch_free(file);
    return small;
}

static void items_of_one_length_are_told_apart(void)
{
    for (int number = 0; number < 500; number++) {
        struct buffer item = random_item();
        check_case("%d", number);
        CHECK(check_against_parser(&item));
        buffer_free(&item);
    }
}

static void a_known_frame_hides_no_damage(void)
{
    struct buffer item = random_item();
    for (size_t at = 0; at < item.length; at++) {
        char flip = (char)(1 << random_below(8));
        check_case("byte %zu", at);
        CHECK(check_against_parser(&item));
        item.data[at] ^= flip;
        check_against_parser(&item);
        item.data[at] ^= flip;
    }
    buffer_free(&item);
}

const struct test TESTS[] = {
    TEST(items_of_one_length_are_told_apart),
    TEST(a_known_frame_hides_no_damage),
    {NULL},
};
