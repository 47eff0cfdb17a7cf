/* Values keep their saved form through a copy, a stored heap and a new pickle, and are compared exactly. */
#include "codec/pickle_build.h"
#include "codec/pickle_json.h"
#include "codec/pickle_walk.h"
#include "codec/pickle_write.h"
#include "samples.h"

#define ORDERED "ccollections\nOrderedDict\n)R"
#define NUMPY(code, order, bytes) \
    "cnumpy.core.multiarray\nscalar\ncnumpy\ndtype\nU\2" code "\x89\x88\x87R(K\3U\1" order "tb" bytes "\x86R."

/* No two are equal. */
static const struct sample {
    const char *bytes;
    size_t length;
    const char *repr;
    const char *obstacle; /* for weights_only */
} SAMPLES[] = {
    {BYTES("N."), "None"},
    {BYTES("\x88."), "True"},
    {BYTES("K\1."), "1"},
    {BYTES("U\1"
           "1."),
     "'1'"},
    {BYTES("C\1"
           "1."),
     "b'1'"},
    {BYTES("I9007199254740992\n."), "9007199254740992"},
    {BYTES("I9007199254740993\n."), "9007199254740993"},
    {BYTES("\x8a\x09\1\0\0\0\0\0\0\0\1."), "int(1.8446744073709552e+19)"},
    {BYTES("F18446744073709551616\n."), "1.8446744073709552e+19"},
    {BYTES("Finf\n."), "inf"},
    {BYTES("Fnan\n."), "nan"},
    {BYTES("VInfinity\n."), "'Infinity'"},
    {BYTES("K\1\x85."), "(1,)"},
    {BYTES("]K\1a."), "[1]"},
    {BYTES("ctorch\nSize\nK\1\x85\x85R."), "torch.Size([1])"},
    {BYTES("\x8f(K\1\x90."), "set([1])"},
    {BYTES("(K\1\x91."), "frozenset([1])", "__builtin__.frozenset"},
    {BYTES("\x96\1\0\0\0\0\0\0\0"
           "1."),
     "bytearray(b'1')"},
    {BYTES("}K\1K\2s."), "{1: 2}"},
    {BYTES("}V1\nK\2s."), "{'1': 2}"},
    {BYTES(ORDERED "K\1K\2s."), "OrderedDict({1: 2})"},
    {BYTES(ORDERED "K\1K\2s}V_metadata\nK\3sb."), "OrderedDict({1: 2}, state={'_metadata': 3})"},
    {BYTES("ccollections\nCounter\n}K\1K\2s\x85R."), "Counter({1: 2})"},
    {BYTES("ccollections\ndefaultdict\nc__builtin__\nlist\n\x85RK\1K\2s."), "defaultdict(__builtin__.list, {1: 2})",
     "collections.defaultdict"},
    {BYTES("ccollections\ndefaultdict\nN\x85RK\1K\2s."), "defaultdict(None, {1: 2})", "collections.defaultdict"},
    {BYTES("ctorch\nbfloat16\n."), "torch.bfloat16"},
    {BYTES("ctorch\ndevice\nVcpu\n\x85R."), "device('cpu')"},
    {BYTES("Vm\nVA.B\n\x93."), "m.A.B", "m.A.B"},
    {BYTES("cm\nC\nK\1\x85R."), "C(1)", "m.C"},
    {BYTES("cm\nC\nK\1\x85\x81."), "C(1)", "m.C"},
    {BYTES("cm\nC\nK\1\x85}Vk\nK\1s\x92."), "C(1)", "m.C"},
    {BYTES("cm\nC\nK\1\x85}Vk\nK\2s\x92."), "C(1)", "m.C"},
    {BYTES("ccopy_reg\n_reconstructor\n(cm\nC\nc__builtin__\nint\nK\5tR."), "C()", "m.C"},
    {BYTES("ccopy_reg\n_reconstructor\n(cm\nC\nc__builtin__\nint\nK\6tR."), "C()", "m.C"},
    {BYTES(NUMPY("f2", "<", "C\2\0\x3e")), "np.float16(1.5)"},
    {BYTES(NUMPY("i2", ">", "C\2\xff\xfe")), "np.int16(-2)"},
    {BYTES(NUMPY("u8", "<", "C\x08\xff\xff\xff\xff\xff\xff\xff\xff")), "np.uint64(int(1.8446744073709552e+19))"},
};

static struct pickle *parse(const char *bytes, size_t length)
{
    struct pickle *pickle = pickle_parse_bytes(bytes, length, "sample", &last_error);
    CHECK(pickle);
    return pickle;
}

static struct value parse_into(struct pickle *heap, const char *bytes, size_t length)
{
    struct pickle *pickle = parse(bytes, length);
    struct value copy = value_copy(heap, pickle_root(pickle));
    pickle_free(pickle);
    return copy;
}

static struct pickle *pickled_again(struct value value, enum unpickler unpickler)
{
    struct buffer bytes = {0};
    pickle_begin(&bytes);
    pickle_value(&bytes, value, unpickler, NULL, NULL);
    pickle_op(&bytes, OP_STOP);
    struct pickle *pickle = parse(bytes.data, bytes.length);
    buffer_free(&bytes);
    return pickle;
}

static void check_repr(struct value value, const char *wanted)
{
    struct buffer text = {0};
    value_repr(&text, value);
    CHECK_TEXT(buffer_text(&text), wanted);
    buffer_free(&text);
}

static void each_class_is_kept_and_told_apart(void)
{
    struct pickle *heap = pickle_new();
    struct value values[COUNT_OF(SAMPLES)];
    for (size_t i = 0; i < COUNT_OF(SAMPLES); i++)
        values[i] = parse_into(heap, SAMPLES[i].bytes, SAMPLES[i].length);
    for (size_t i = 0; i < COUNT_OF(SAMPLES); i++) {
        check_case("%zu: %s", i, SAMPLES[i].repr);
        CHECK_TEXT(value_obstacle(values[i], UNPICKLER_FREE), NULL);
        CHECK_TEXT(value_obstacle(values[i], UNPICKLER_WEIGHTS_ONLY), SAMPLES[i].obstacle);
        struct pickle *again = pickled_again(values[i], UNPICKLER_FREE);
        check_repr(pickle_root(again), SAMPLES[i].repr);
        for (size_t k = 0; k < COUNT_OF(SAMPLES); k++)
            CHECK_INT(value_equal(pickle_root(again), values[k]), i == k);
        pickle_free(again);
    }
    pickle_free(heap);
}

static void other_spellings_are_equal(void)
{
    static const struct {
        const char *a;
        size_t a_length;
        const char *b;
        size_t b_length;
    } pairs[] = {
        {BYTES("K\1."), BYTES("F1.0\n.")},
        {BYTES("\x8a\x09\0\0\0\0\0\0\0\0\1."), BYTES("F18446744073709551616\n.")},
        {BYTES("}K\1K\2sK\3K\4s."), BYTES("}F3\nK\4sK\1K\2s.")},
        {BYTES("\x8f(K\1K\2\x90."), BYTES("cbuiltins\nset\n(K\2K\1l\x85R.")},
        {BYTES("(K\1K\2\x91."), BYTES("c__builtin__\nfrozenset\n(K\2K\1l\x85R.")},
        {BYTES("Vm\nVA.B\n\x93."), BYTES("c__builtin__\ngetattr\ncm\nA\nVB\n\x86R.")},
        {BYTES(NUMPY("f2", "<", "C\2\0\x3e")), BYTES("F1.5\n.")},
        {BYTES("]q\0h\0a."), BYTES("]q\0]h\0aa.")},
    };
    struct pickle *heap = pickle_new();
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        check_case("%zu", i);
        struct value a = parse_into(heap, pairs[i].a, pairs[i].a_length);
        struct value b = parse_into(heap, pairs[i].b, pairs[i].b_length);
        CHECK(value_equal(a, b) && value_equal(b, a));
    }
    pickle_free(heap);
}

static void sharing_and_cycles_are_kept(void)
{
    struct pickle *heap = pickle_new();
    struct value value = parse_into(heap, BYTES("]q\0h\0\x85q\1a0h\1]2\x87."));
    CHECK(value_obstacle(value, UNPICKLER_WEIGHTS_ONLY));
    struct pickle *again = pickled_again(value, UNPICKLER_FREE);
    struct value root = pickle_root(again), tuple = value_at(root, 0);
    CHECK_INT(value_at(value_at(tuple, 0), 0).ref, tuple.ref);
    CHECK_INT(value_at(root, 1).ref, value_at(root, 2).ref);
    pickle_free(again);
    pickle_free(heap);
}

static void names_cannot_become_opcodes(void)
{
    struct pickle *heap = pickle_new();
    CHECK(value_obstacle(parse_into(heap, BYTES("U\1mU\4a\n)R\x93.")), UNPICKLER_FREE));
    CHECK(value_obstacle(parse_into(heap, BYTES("U\3m\naU\1b\x93.")), UNPICKLER_FREE));
    CHECK(value_obstacle(parse_into(heap, BYTES("U\1\xff.")), UNPICKLER_FREE));
    CHECK(value_obstacle(parse_into(heap, BYTES("NQ.")), UNPICKLER_FREE));
    struct value opaque = value_new_opaque(heap, "a lock");
    CHECK_TEXT(value_obstacle(value_new_list(heap, &opaque, 1), UNPICKLER_FREE), "a lock");
    pickle_free(heap);
}

static void containers_are_made_like_others(void)
{
    struct pickle *heap = pickle_new(), *other = pickle_new();
    for (size_t i = 0; i < COUNT_OF(SAMPLES); i++) {
        check_case("%zu: %s", i, SAMPLES[i].repr);
        struct value value = parse_into(other, SAMPLES[i].bytes, SAMPLES[i].length);
        struct value empty = value_new_like(heap, value, NULL, 0), pair[] = {value_key(value, 0), value_at(value, 0)};
        CHECK_INT(value_length(empty), 0);
        bool is_dict = value_is_dict(value);
        CHECK(value_equal(value_new_like(heap, empty, is_dict ? pair : pair + 1, is_dict ? 2 : 1), value));
    }
    pickle_free(heap);
    pickle_free(other);
}

struct writing {
    struct buffer out, paths;
    struct pickle *heap;
};

static void note_reference(void *context, const char *path)
{
    buffer_puts(&((struct writing *)context)->paths, path);
}

static void write_reference(void *context, const char *path)
{
    struct writing *writing = context;
    struct value text = value_new_string(writing->heap, path);
    pickle_value(&writing->out, value_new_list(writing->heap, (struct value[]){text, text}, 2), UNPICKLER_FREE, NULL,
                 NULL);
}

static void references_are_written_by_the_caller(void)
{
    struct writing writing = {.heap = pickle_new()};
    struct pickle *heap = writing.heap;
    struct value shared = value_new_string(heap, "s"), first = value_new_reference(heap, "a");
    struct value value =
        value_new_list(heap, (struct value[]){shared, first, shared, value_new_reference(heap, "b"), first}, 5);
    value_each_reference(value, note_reference, &writing);
    CHECK_TEXT(buffer_text(&writing.paths), "ab");
    pickle_value(&writing.out, value, UNPICKLER_WEIGHTS_ONLY, write_reference, &writing);
    pickle_op(&writing.out, OP_STOP);
    check_repr(parse_into(heap, writing.out.data, writing.out.length),
               "['s', ['a', 'a'], 's', ['b', 'b'], ['a', 'a']]");
    json_t *shown = value_to_json(first);
    CHECK_TEXT(json_get_text(shown, "$tensor"), "a");
    json_decref(shown);
    buffer_free(&writing.out);
    buffer_free(&writing.paths);
    pickle_free(heap);
}

static struct value random_value(struct pickle *heap, struct value *earlier, int depth)
{
    const struct sample *sample = &RANDOM_OF(SAMPLES);
    if (earlier->ref && one_in(8))
        return *earlier;
    if (one_in(4))
        return value_new_int(heap, (int64_t)random_bits() >> random_below(64));
    struct value like = parse_into(heap, sample->bytes, sample->length), items[8];
    size_t count = depth ? 2 * random_below(COUNT_OF(items) / 2 + 1) : 0;
    for (size_t i = 0; i < count; i++)
        items[i] = value_is_dict(like) && i % 2 == 0 ? value_new_int(heap, (int64_t)i)
                                                     : random_value(heap, earlier, depth - 1);
    return *earlier = value_new_like(heap, like, items, count);
}

static void random_values_come_back(void)
{
    for (int number = 0; number < 1000; number++) {
        check_case("%d", number);
        struct pickle *heap = pickle_new(), *other = pickle_new();
        struct value earlier = {0}, items[] = {random_value(heap, &earlier, 3), random_value(heap, &earlier, 3)};
        struct value value = value_new_tuple(heap, items, 2), copy = value_copy(other, value);
        size_t length;
        const void *bytes = pickle_heap_bytes(other, &length);
        struct pickle *stored = pickle_from_heap_bytes(bytes, length);
        pickle_free(other);
        copy.pickle = stored;
        struct pickle *again = pickled_again(copy, UNPICKLER_FREE);
        CHECK(value_equal(value, copy) && value_equal(pickle_root(again), value));
        pickle_free(again);
        again = value_obstacle(copy, UNPICKLER_WEIGHTS_ONLY) ? NULL : pickled_again(copy, UNPICKLER_WEIGHTS_ONLY);
        CHECK(!again || value_equal(pickle_root(again), value));
        items[1] = value_new_string(heap, "another");
        CHECK(!value_equal(value_new_tuple(heap, items, 2), copy));
        pickle_free(again);
        pickle_free(stored);
        pickle_free(heap);
    }
}

static void a_walk_stores_each_value_once(void)
{
    struct pickle *heap = pickle_new();
    struct value first = {0};
    size_t stored = 0, length;
    for (int rank = 0; rank < 2; rank++) {
        struct pickle *pickle = parse(BYTES("]Vtext\naq\0\x85h\0\x85\x86."));
        struct pickle_walk walk;
        struct value second = {0};
        pickle_walk_begin(&walk, pickle, "sample", heap);
        CHECK_OK(pickle_walk_copy(&walk, value_at(pickle_root(pickle), 0), 0, &first, &last_error));
        if (rank == 0) {
            CHECK_OK(pickle_walk_copy(&walk, value_at(pickle_root(pickle), 1), 0, &second, &last_error));
            CHECK_INT(value_at(first, 0).ref, value_at(second, 0).ref);
            pickle_heap_bytes(heap, &stored);
        }
        pickle_walk_end(&walk);
        pickle_free(pickle);
    }
    pickle_heap_bytes(heap, &length);
    CHECK_INT(length, stored);
    pickle_free(heap);
}

static void bombs_cost_only_their_size(void)
{
    struct pickle *heap = pickle_new(), *other = pickle_new();
    struct value wide = value_new_none(heap), deep = wide;
    for (int level = 0; level < 60; level++)
        wide = value_new_tuple(heap, (struct value[]){wide, wide}, 2);
    for (int level = 0; level < 100000; level++)
        deep = value_new_list(heap, &deep, 1);
    struct pickle *again = pickled_again(value_copy(other, wide), UNPICKLER_WEIGHTS_ONLY);
    CHECK(value_equal(pickle_root(again), wide));
    CHECK(value_obstacle(value_copy(other, deep), UNPICKLER_FREE));
    json_t *shown = value_to_json(value_new_tuple(heap, (struct value[]){deep, wide, wide}, 3));
    CHECK(json_object_get(json_array_get(shown, 2), "$left_out"));
    json_decref(shown);
    pickle_free(again);
    pickle_free(other);
    pickle_free(heap);
}

static void json_is_read_as_python_reads_it(void)
{
    static const char *const sound[][2] = {
        {" [NaN, -Infinity, \"Infinity\", -0, 1e2, -1.5] ", "[nan, -inf, 'Infinity', 0, 100.0, -1.5]"},
        {"[9223372036854775807,-9223372036854775808,-18446744073709551616]",
         "[9223372036854775807, -9223372036854775808, int(-1.8446744073709552e+19)]"},
        {"{\"\\u00e9\\ud83d\\ude00\\u0000\\n\":{},\"b\":[null,true,false]}",
         "{'\xc3\xa9\xf0\x9f\x98\x80\\x00\\x0a': {}, 'b': [None, True, False]}"},
    };
    static const char *const unsound[] = {"",         "[1,]",   "[,1]", "{1:2}", "{\"a\" 1}", "{\"a\":1,}",
                                          "01",       "1.",     "-",    "[1 2]", "\"\\x\"",   "\"\\u12\"",
                                          "\"\xff\"", "\"\n\"", "\"a",  "nul",   "1 1"};
    struct pickle *heap = pickle_new();
    for (size_t i = 0; i < COUNT_OF(sound); i++)
        check_repr(value_parse_json(heap, sound[i][0], strlen(sound[i][0]), "sample", &last_error), sound[i][1]);
    for (size_t i = 0; i < COUNT_OF(unsound); i++) {
        check_case("%s", unsound[i]);
        CHECK(!value_parse_json(heap, unsound[i], strlen(unsound[i]), "sample", &last_error).ref);
    }
    for (int number = 0; number < 1000; number++) {
        check_case("%d", number);
        struct buffer text = {0};
        json_t *json = random_json(4);
        json_write_pretty(&text, json);
        struct value value = value_parse_json(heap, text.data, text.length, "sample", &last_error);
        json_t *shown = value_to_json(value);
        CHECK(json_equal(shown, json) && value_equal(value, value_from_json(heap, json, false)));
        json_decref(shown);
        json_decref(json);
        buffer_free(&text);
    }
    pickle_free(heap);
}

const struct test TESTS[] = {
    TEST(each_class_is_kept_and_told_apart),
    TEST(other_spellings_are_equal),
    TEST(sharing_and_cycles_are_kept),
    TEST(names_cannot_become_opcodes),
    TEST(containers_are_made_like_others),
    TEST(references_are_written_by_the_caller),
    TEST(random_values_come_back),
    TEST(a_walk_stores_each_value_once),
    TEST(bombs_cost_only_their_size),
    TEST(json_is_read_as_python_reads_it),
    {NULL},
};
