/* From the zip writer to the reader. The files are sparse, so an entry of many GiB costs a page. */
#include <stdio.h>

#include "codec/zip.h"
#include "samples.h"

struct archive {
    struct window window;
    size_t count;
    const uint64_t *sizes;
    uint64_t *offsets; /* of each entry's data, in the file */
};

struct name {
    char text[96];
};

/* Lengths vary, so that every amount of padding occurs. */
static struct name name_of(size_t index)
{
    struct name name;
    snprintf(name.text, sizeof name.text, "archive/%0*zu", (int)(index % 67), index);
    return name;
}

/* The zip starts `lead` bytes into its file, as an item of a DCP file does. An entry ends in a byte of its own. */
static struct archive write_archive(const uint64_t *sizes, size_t count, uint64_t lead)
{
    struct archive archive = {{scratch_file(NULL, 0), lead}, count, sizes, xcalloc(count, sizeof(uint64_t))};
    struct zip_writer writer = {0};
    struct buffer bytes = {0};
    uint64_t at = lead;
    for (size_t i = 0; i < count; i++) {
        zip_write_header(&writer, &bytes, name_of(i).text, sizes[i]);
        archive.offsets[i] = at + bytes.length;
        if (sizes[i] == 0)
            continue;
        scratch_write(archive.window.file, at, bytes.data, bytes.length);
        at += bytes.length + sizes[i] - 1;
        bytes.length = 0;
        buffer_char(&bytes, (char)(i % 100 + 1));
    }
    zip_write_end(&writer, &bytes);
    scratch_write(archive.window.file, at, bytes.data, bytes.length);
    archive.window.length = at + bytes.length - lead;
    scratch_write(archive.window.file, at + bytes.length, BYTES("what follows"));
    buffer_free(&bytes);
    return archive;
}

static void free_archive(struct archive *archive)
{
    scratch_free(archive->window.file);
    free(archive->offsets);
}

static void check_entries(const struct archive *archive, const struct zip *zip, size_t count)
{
    CHECK_INT(zip->entries.count, count);
    for (size_t i = 0; i < count; i++) {
        struct zip_entry *entry = zip_find(zip, name_of(i).text);
        struct packed data;
        uint8_t last;
        CHECK(entry && entry == &zip->entries.at[i] && entry->crc == 0);
        CHECK_OK(zip_locate(zip, entry, &data, &last_error));
        CHECK_INT(data.packing, PACKING_NONE);
        CHECK_INT(data.window.offset, archive->offsets[i]);
        CHECK_INT(data.window.length, archive->sizes[i]);
        CHECK_INT((data.window.offset - archive->window.offset) % 64, 0);
        if (archive->sizes[i] == 0)
            continue;
        CHECK_OK(window_read(data.window, data.window.length - 1, &last, 1, &last_error));
        CHECK_INT(last, i % 100 + 1);
    }
    CHECK(!zip_find(zip, "archive/none"));
}

static void check_round_trip(const uint64_t *sizes, size_t count, uint64_t lead, bool salvage)
{
    struct archive archive = write_archive(sizes, count, lead);
    struct zip zip;
    CHECK(zip_is_complete(archive.window));
    CHECK_OK((salvage ? zip_salvage : zip_open)(&zip, archive.window, &last_error));
    check_entries(&archive, &zip, count);
    zip_close(&zip);
    free_archive(&archive);
}

static void random_archives_come_back(void)
{
    uint64_t sizes[70];
    for (int number = 0; number < 100; number++) {
        check_case("%d", number);
        size_t count = 1 + random_below(COUNT_OF(sizes));
        for (size_t i = 0; i < count; i++)
            sizes[i] = one_in(5) ? 0 : random_below(300);
        check_round_trip(sizes, count, random_below(100), number % 2);
    }
}

/* The first entry's size, then the second's offset, then the directory's, pass through the largest 32-bit number. */
static void sizes_and_offsets_around_4_gib_come_back(void)
{
    for (int shortfall = -2; shortfall < 200; shortfall++) {
        check_case("4 GiB - %d", shortfall);
        check_round_trip((uint64_t[]){4 * GiB - (uint64_t)shortfall, 3}, 2, 0, false);
    }
    for (int salvage = 0; salvage < 2; salvage++)
        check_round_trip((uint64_t[]){10, 5 * GiB, 0, 6 * GiB, 7}, 5, 4 * GiB + 1, salvage);
}

static void more_entries_than_16_bits_count_come_back(void)
{
    static const uint64_t sizes[UINT16_MAX + 1];
    for (size_t count = UINT16_MAX; count <= COUNT_OF(sizes); count++)
        check_round_trip(sizes, count, 0, false);
}

static void a_cut_archive_is_refused_and_its_whole_entries_salvaged(void)
{
    static const uint64_t sizes[] = {20, 0, 100};
    struct archive archive = write_archive(sizes, COUNT_OF(sizes), 0);
    for (struct window cut = archive.window; cut.length-- > 0;) {
        check_case("%zu bytes", (size_t)cut.length);
        struct zip zip;
        size_t whole = 0;
        CHECK(!zip_is_complete(cut));
        CHECK(zip_open(&zip, cut, &last_error) < 0);
        zip_close(&zip);
        while (whole < archive.count && archive.offsets[whole] + sizes[whole] + strlen("PK") <= cut.length)
            whole++; /* only the start of the next record shows that an entry is whole */
        CHECK_OK(zip_salvage(&zip, cut, &last_error));
        check_entries(&archive, &zip, whole);
        zip_close(&zip);
    }
    free_archive(&archive);
}

const struct test TESTS[] = {
    TEST(random_archives_come_back),
    TEST(sizes_and_offsets_around_4_gib_come_back),
    TEST(more_entries_than_16_bits_count_come_back),
    TEST(a_cut_archive_is_refused_and_its_whole_entries_salvaged),
    {NULL},
};
