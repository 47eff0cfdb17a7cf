/* npy, safetensors and torch.save: from our writers to our readers, and headers spelt out by hand. */
#include "base/text.h"
#include "codec/npy.h"
#include "codec/safetensors.h"
#include "codec/torchsave.h"
#include "samples.h"
#include "tensor/gather.h"

struct sample {
    enum dtype dtype;
    struct shape shape;
    size_t length;
    uint8_t data[243 * 16];
};

static void random_sample(struct sample *sample, enum dtype dtype)
{
    sample->dtype = dtype;
    sample->shape = random_shape(3);
    sample->length = (size_t)shape_count(&sample->shape) * dtype_size(dtype);
    random_fill(sample->data, sample->length);
    check_case("%s %s", dtype_name(dtype), shape_text(&sample->shape).text);
}

static void check_array(const struct array *array, const struct sample *sample)
{
    struct box whole = box_whole(&sample->shape);
    struct arena arena = {0};
    struct tensor tensor;
    CHECK_TEXT(dtype_name(array->dtype), dtype_name(sample->dtype));
    CHECK_TEXT(shape_text(&array->shape).text, shape_text(&sample->shape).text);
    tensor_init(&tensor, array->dtype, &array->shape);
    tensor_add_piece(&tensor, &arena, &whole, source_of_array(array, &arena), 0);
    uint8_t got[sizeof sample->data];
    CHECK_OK(gather_box(&tensor, &whole, got, &last_error));
    CHECK_BYTES(got, sample->data, sample->length);
    tensor_release(&tensor);
    arena_free(&arena);
}

static void npy_comes_back_only_at_its_full_length(void)
{
    for (int number = 0; number < 1000; number++) {
        struct sample sample;
        struct buffer bytes = {0};
        struct array array;
        random_sample(&sample, random_dtype());
        if (!DTYPES[sample.dtype].numpy)
            continue;
        npy_write_header(&bytes, sample.dtype, &sample.shape);
        CHECK_INT(bytes.length % 64, 0);
        buffer_add(&bytes, sample.data, sample.length);
        struct file *file = scratch_file(buffer_text(&bytes), bytes.length + 1);
        CHECK_OK(npy_read((struct window){file, 0, bytes.length}, &array, &last_error));
        check_array(&array, &sample);
        CHECK(npy_read(window_whole(file), &array, &last_error) < 0);
        CHECK(npy_read((struct window){file, 0, random_below(bytes.length)}, &array, &last_error) < 0);
        scratch_free(file);
        buffer_free(&bytes);
    }
}

static void an_npy_header_is_that_of_numpy(void)
{
    static const char start[] = "\x93NUMPY\1\0\x76\0{'descr': '<f4', 'fortran_order': False, 'shape': (3,), }";
    struct buffer bytes = {0};
    npy_write_header(&bytes, DT_FLOAT32, &(struct shape){1, {3}});
    CHECK_INT(bytes.length, 128);
    CHECK_BYTES(bytes.data, start, sizeof start - 1);
    CHECK_TEXT(buffer_text(&bytes) + sizeof start - 1 + strspn(bytes.data + sizeof start - 1, " "), "\n");
    buffer_free(&bytes);
}

/* Twelve bytes of data follow the header. */
static struct file *npy_file(char version, const char *header)
{
    struct buffer bytes = {0};
    buffer_puts(&bytes, "\x93NUMPY");
    buffer_le(&bytes, (uint64_t)version, 2);
    buffer_le(&bytes, strlen(header), version == 1 ? 2 : 4);
    buffer_printf(&bytes, "%saAbBcCdDeEfF", header);
    struct file *file = scratch_file(bytes.data, bytes.length);
    buffer_free(&bytes);
    return file;
}

static void npy_is_read_in_any_order_and_version(void)
{
    static const char *const cases[][2] = {
        {"{'descr': '>u2', 'fortran_order': False, 'shape': (2, 3), }\n", "AaBbCcDdEeFf"},
        {"{'descr': '<u2', 'fortran_order': True, 'shape': (2, 3), }\n", "aAcCeEbBdDfF"},
        {"{\"shape\":(2L,3L),\"fortran_order\":True,\"descr\":\">u2\"}", "AaCcEeBbDdFf"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct sample sample = {DT_UINT16, {2, {2, 3}}, 12};
        struct file *file = npy_file((char)(i + 1), cases[i][0]);
        struct array array;
        check_case("%s", cases[i][0]);
        memcpy(sample.data, cases[i][1], sample.length);
        CHECK_OK(npy_read(window_whole(file), &array, &last_error));
        check_array(&array, &sample);
        scratch_free(file);
    }
}

static void bad_npy_headers_are_refused(void)
{
    static const char *const headers[] = {
        "{'descr': '|O', 'fortran_order': False, 'shape': (12,), }",
        "{'descr': [('a', '<f4')], 'fortran_order': False, 'shape': (3,), }",
        "{'descr': '<f4', 'shape': (3,), }",
        "{'descr': '<f4', 'fortran_order': False, 'shape': (-3,), }",
        "{'descr': '<f4', 'fortran_order': False, 'shape': (4611686018427387907,), }", /* wraps around to 12 bytes */
        "{'descr': '<f4', 'fortran_order': False, 'shape': (1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,3), }",
    };
    for (size_t i = 0; i < COUNT_OF(headers); i++) {
        struct file *file = npy_file(1, headers[i]);
        struct array array;
        check_case("%s", headers[i]);
        CHECK(npy_read(window_whole(file), &array, &last_error) < 0);
        scratch_free(file);
    }
}

static void safetensors_come_back(void)
{
    static const char *const names[] = {"layers.0.weight", "", "a \"b\" \\ \n \xc3\xa9"};
    json_t *metadata = json_pack("{s:s}", "note", "kept");
    for (int number = 0; number < 300; number++) {
        struct sample samples[COUNT_OF(names)];
        struct safetensors_writer writer = {0};
        struct buffer bytes = {0};
        size_t count = (size_t)number / 2 % (COUNT_OF(names) + 1);
        for (size_t i = 0; i < count; i++) {
            do
                random_sample(&samples[i], random_dtype());
            while (!safetensors_holds(samples[i].dtype, samples[i].shape.ndim));
            safetensors_write_tensor(&writer, names[i], samples[i].dtype, &samples[i].shape);
        }
        safetensors_write_header(&writer, number % 2 ? metadata : NULL, &bytes);
        CHECK_INT(bytes.length % 8, 0);
        for (size_t i = 0; i < count; i++)
            buffer_add(&bytes, samples[i].data, samples[i].length);

        struct file *file = scratch_file(bytes.data, bytes.length);
        struct safetensors image;
        struct array array;
        CHECK_OK(safetensors_open(&image, window_whole(file), &last_error));
        CHECK(image.complete && image.names.count == count);
        CHECK_TEXT(value_string(value_get(image.metadata, "format")), "pt");
        CHECK_TEXT(value_string(value_get(image.metadata, "note")), number % 2 ? "kept" : NULL);
        for (size_t i = 0; i < count; i++) {
            CHECK_OK(safetensors_array(&image, names[i], &array, &last_error));
            check_array(&array, &samples[i]);
        }
        CHECK(safetensors_array(&image, "none", &array, &last_error) < 0);
        safetensors_close(&image);
        struct window cut = {file, 0, random_below(bytes.length)};
        CHECK(safetensors_open(&image, cut, &last_error) < 0 || !image.complete);
        safetensors_close(&image);
        scratch_free(file);
        buffer_free(&bytes);
    }
    json_decref(metadata);
}

static void safetensors_must_agree_with_their_offsets(void)
{
    static const struct {
        const char *dtype, *shape, *offsets;
        bool sound;
    } cases[] = {
        {"U8", "[4]", "[4,8]", true},  {"U8", "[4]", "[2,6]", false},     {"U8", "[4]", "[5,9]", false},
        {"U8", "[4]", "[8,4]", false}, {"U8", "[4]", "[4]", false},       {"U8", "[5]", "[4,8]", false},
        {"F9", "[4]", "[4,8]", false}, {"U8", "[-2,-2]", "[4,8]", false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char *header = xformat("{\"a\":{\"dtype\":\"U8\",\"shape\":[4],\"data_offsets\":[0,4]},"
                               "\"b\":{\"dtype\":\"%s\",\"shape\":%s,\"data_offsets\":%s}}",
                               cases[i].dtype, cases[i].shape, cases[i].offsets);
        struct file *file = scratch_file(&(uint64_t){strlen(header)}, 8);
        struct safetensors image;
        struct array array;
        check_case("%zu", i);
        scratch_write(file, 8, header, strlen(header));
        scratch_write(file, 8 + strlen(header), BYTES("0123456789"));
        CHECK_INT(safetensors_open(&image, window_whole(file), &last_error) == 0 &&
                      safetensors_array(&image, "b", &array, &last_error) == 0,
                  cases[i].sound);
        safetensors_close(&image);
        scratch_free(file);
        free(header);
    }
}

static void torch_save_comes_back_in_every_dtype(void)
{
    for (int number = 0; number < 10 * (DT_COUNT - 1); number++) {
        struct sample sample;
        struct buffer bytes = {0};
        struct torchsave save;
        struct array array;
        random_sample(&sample, (enum dtype)(1 + number % (DT_COUNT - 1)));
        write_torch_save(&bytes, sample.dtype, &sample.shape, sample.data);
        struct file *file = scratch_file(bytes.data, bytes.length);
        CHECK_OK(torchsave_open(&save, (struct packed){window_whole(file)}, false, &last_error));
        CHECK(torchsave_is_array(save.root));
        CHECK_OK(torchsave_array(&save, save.root, &array, &last_error));
        check_array(&array, &sample);
        torchsave_close(&save);
        scratch_free(file);
        buffer_free(&bytes);
    }
}

const struct test TESTS[] = {
    TEST(npy_comes_back_only_at_its_full_length),
    TEST(an_npy_header_is_that_of_numpy),
    TEST(npy_is_read_in_any_order_and_version),
    TEST(bad_npy_headers_are_refused),
    TEST(safetensors_come_back),
    TEST(safetensors_must_agree_with_their_offsets),
    TEST(torch_save_comes_back_in_every_dtype),
    {NULL},
};
