/* The pickle parser on pickles spelt out by hand, and on what our writer makes. */
#include "codec/pickle_build.h"
#include "codec/pickle_json.h"
#include "codec/pickle_walk.h"
#include "codec/pickle_write.h"
#include "samples.h"

/* Each protocol's way to write one dict, whose list occurs twice. */
#define SAME_DICT "{'a':[1,-2,300,1.5],'b':[null,true,false],'c':[1,-2,300,1.5]}"
#define BINARY_LIST "]q\1(K\1J\xfe\xff\xff\xffM\x2c\1G\x3f\xf8\0\0\0\0\0\0e"
#define FRAMED_DICT                                                                                     \
    "\x95\x2f\0\0\0\0\0\0\0}\x94(\x8c\1a]\x94(K\1J\xfe\xff\xff\xffM\x2c\1G\x3f\xf8\0\0\0\0\0\0e\x8c\1b" \
    "N\x88\x89\x87\x8c\1ch\1u."

static const struct sample {
    const char *bytes;
    size_t length;
    const char *json; /* with single quotes */
} SAMPLES[] = {
    {BYTES("(dp0\nVa\n(lp1\nI1\naL-2L\naI300\naF1.5\nasS'b'\n(NI01\nI00\ntsVc\ng1\ns."), SAME_DICT},
    {BYTES("}q\0(X\1\0\0\0a" BINARY_LIST "U\1b(NI01\nI00\ntT\1\0\0\0ch\1u."), SAME_DICT},
    {BYTES("\x80\2}q\0(X\1\0\0\0a" BINARY_LIST "X\1\0\0\0bN\x88\x89\x87X\1\0\0\0ch\1u."), SAME_DICT},
    {BYTES("\x80\3}r\0\0\0\0(X\1\0\0\0a" BINARY_LIST "X\1\0\0\0bN\x88\x89\x87X\1\0\0\0cj\1\0\0\0u."), SAME_DICT},
    {BYTES("\x80\4" FRAMED_DICT), SAME_DICT},
    {BYTES("\x80\5" FRAMED_DICT), SAME_DICT},

    /* Integers of any length. */
    {BYTES("\x80\2(\x8a\0\x8a\1\xff\x8a\5\0\0\0\0\1\x8b\2\0\0\0\0\x80l."), "[0,-1,4294967296,-32768]"},
    {BYTES("\x80\2\x8a\x09\0\0\0\0\0\0\0\0\1."), "{'$int_little_endian':'000000000000000001'}"},
    /* Bytes, as protocols 2 to 5 write them. */
    {BYTES("\x80\2c_codecs\nencode\nX\3\0\0\0\0\xc3\xbfX\6\0\0\0latin1\x86R."), "{'$bytes':'00ff'}"},
    {BYTES("\x80\3C\1\xff"
           "B\1\0\0\0\xfe\x86."),
     "[{'$bytes':'ff'},{'$bytes':'fe'}]"},
    {BYTES("\x80\4\x8e\1\0\0\0\0\0\0\0\xff\x8d\1\0\0\0\0\0\0\0z\x86."), "[{'$bytes':'ff'},'z']"},
    {BYTES("\x80\5\x96\1\0\0\0\0\0\0\0\xff."), "{'$bytes':'ff'}"},
    /* Calls that only spell a plain value. */
    {BYTES("\x80\2ccollections\nOrderedDict\n)RK\7K\1s}U\1mK\2sb."), "{'7':1}"},
    {BYTES("\x80\2ccollections\nOrderedDict\n]](U\1kK\1ea\x85R."), "{'k':1}"},
    {BYTES("\x80\2ctorch\nSize\nK\2K\3\x86\x85R."), "[2,3]"},
    {BYTES("\x80\2c__builtin__\nset\n]K\1a\x85R."), "[1]"},
    {BYTES("\x80\4\x8f(K\1\x90(K\2\x91\x86."), "[[1],[2]]"},
    {BYTES("\x80\2c__builtin__\ngetattr\ncm\nOuter\nU\5Inner\x86R."), "{'$global':'m.Outer.Inner'}"},
    /* Any other call is recorded, in each of the ways to make one. */
    {BYTES("cm\nf\n(Vx\ntR."), "{'$class':'m.f','args':['x']}"},
    {BYTES("(I1\nim\nC\n."), "{'$class':'m.C','args':[1]}"},
    {BYTES("(cm\nC\nK\1o."), "{'$class':'m.C','args':[1]}"},
    {BYTES("ccopy_reg\n_reconstructor\n(cm\nC\nc__builtin__\nobject\nNtR."), "{'$class':'m.C'}"},
    {BYTES("\x80\2cm\nC\n)\x81K\5a}U\1xK\1sb."), "{'$class':'m.C','state':{'x':1},'items':[5]}"},
    {BYTES("\x80\4\x8c\1m\x8c\1C\x93K\1\x85}\x92."), "{'$class':'m.C','args':[1]}"},
    /* The stack's own opcodes, and a list that holds itself. */
    {BYTES("\x80\2K\1K\2"
           "0(K\3"
           "12\x86."),
     "[1,1]"},
    {BYTES("\x80\2]q\0h\0a."), "[{'$cycle':true}]"},
};

static struct pickle *parse(const void *bytes, size_t length)
{
    struct file *file = scratch_file(bytes, length);
    struct pickle *pickle = pickle_parse(window_whole(file), &last_error);
    scratch_free(file);
    return pickle;
}

static json_t *to_json(const struct pickle *pickle)
{
    return value_to_json(pickle_root(pickle));
}

static void check_prefixes_fail(const void *bytes, size_t length)
{
    struct file *file = scratch_file(bytes, length);
    for (size_t kept = 0; kept < length; kept++)
        if (pickle_parse((struct window){file, 0, kept}, &last_error))
            FAIL("the first %zu of %zu bytes were taken for a pickle", kept, length);
    CHECK(strstr(last_error.text, file->name));
    scratch_free(file);
}

static void every_protocol_is_read(void)
{
    for (const struct sample *sample = SAMPLES; sample < SAMPLES + COUNT_OF(SAMPLES); sample++) {
        check_case("%td: %s", sample - SAMPLES, sample->json);
        struct buffer text = {0};
        struct pickle *pickle = parse(sample->bytes, sample->length + 1); /* what follows is not part of it */
        CHECK(pickle);
        CHECK_INT(pickle_length(pickle), sample->length);
        json_t *shown = to_json(pickle);
        CHECK(shown);
        json_write(&text, shown);
        for (char *quote = buffer_text(&text); (quote = strchr(quote, '"'));)
            *quote = '\'';
        CHECK_TEXT(text.data, sample->json);
        json_decref(shown);
        pickle_free(pickle);
        buffer_free(&text);
    }
}

static void every_proper_prefix_fails(void)
{
    for (size_t i = 0; i < COUNT_OF(SAMPLES); i++) {
        check_case("%zu: %s", i, SAMPLES[i].json);
        check_prefixes_fail(SAMPLES[i].bytes, SAMPLES[i].length);
    }
}

static void damaged_pickles_are_refused(void)
{
    static const struct sample damaged[] = {
        {BYTES("."), "nothing on the stack"},
        {BYTES("N\x86."), "too little on the stack"},
        {BYTES("Nt."), "no mark"},
        {BYTES("h\1."), "no such memo"},
        {BYTES("Nr\xff\xff\xff\x7f."), "a huge memo number"},
        {BYTES("NNa."), "appending to None"},
        {BYTES("}(Nu."), "a key without a value"},
        {BYTES("NN\x93."), "a class named by None"},
        {BYTES("\x80\6N."), "a future protocol"},
        {BYTES("\xffN."), "no such opcode"},
        {BYTES("\x8d\xff\xff\xff\xff\xff\xff\xff\xff."), "a string longer than the file"},
    };
    for (size_t i = 0; i < COUNT_OF(damaged); i++) {
        check_case("%s", damaged[i].json);
        CHECK(!parse(damaged[i].bytes, damaged[i].length));
    }
}

static void accessors_take_any_value(void)
{
    struct pickle *pickle = parse(BYTES("\x80\2}(U\1ocm\nC\nK\4\x85RN}U\1xK\1s\x86"
                                        "bK\3U\2idQU\1zU\3a\0bU\1tK\2K\3\x86u."));
    CHECK(pickle);
    struct value root = pickle_root(pickle), object = value_get(root, "o"), absent = value_get(root, "none");
    int64_t numbers[2];
    CHECK(value_is_a(object, "C") && !value_is_a(root, "C"));
    CHECK_INT(value_int_or(object, -1), 4);
    CHECK_INT(value_int_or(value_field(object, "x"), -1), 1);
    CHECK_INT(value_kind(value_get_int(root, 3)), VALUE_PERSISTENT);
    CHECK_INT(pickle_persistent_count(pickle), 1);
    CHECK_TEXT(value_string(pickle_persistent_id(pickle, 0)), "id");
    CHECK_TEXT(value_string(value_get(root, "z")), NULL);
    CHECK(value_ints(value_get(root, "t"), numbers, 2) == 2 && numbers[0] == 2 && numbers[1] == 3);
    CHECK_INT(value_ints(value_get(root, "t"), numbers, 1), -1);
    CHECK(!value_is_set(value_at(root, 4)) && !value_is_set(value_field(value_at(absent, 0), "x")));
    CHECK(!value_length(absent) && !value_class(absent) && !value_string(absent));
    pickle_free(pickle);
}

static void bombs_parse_but_do_not_expand(void)
{
    for (int doubling = 0; doubling < 2; doubling++) {
        struct buffer bytes = {0};
        buffer_puts(&bytes, "N");
        for (int level = 0; level < (doubling ? 60 : 100000); level++)
            buffer_puts(&bytes, doubling ? "2\x86" : "\x85");
        buffer_puts(&bytes, ".");
        struct pickle *pickle = parse(bytes.data, bytes.length);
        struct pickle_walk walk;
        CHECK(pickle);
        pickle_walk_begin(&walk, pickle, "sample", NULL);
        walk.budget = min_u64(walk.budget, 10000); /* the same end, sooner */
        CHECK(pickle_walk_charge(&walk, pickle_root(pickle), 0, &last_error) < 0 && last_error.code == PAST_LIMIT);
        pickle_walk_end(&walk);
        pickle_free(pickle);
        buffer_free(&bytes);
    }
}

static void check_round_trip(json_t *value, bool tuples, bool prefixes)
{
    struct buffer bytes = {0};
    pickle_begin(&bytes);
    struct pickle *heap = pickle_new();
    pickle_value(&bytes, value_from_json(heap, value, tuples), UNPICKLER_WEIGHTS_ONLY, NULL, NULL);
    pickle_free(heap);
    pickle_op(&bytes, OP_STOP);
    struct pickle *pickle = parse(bytes.data, bytes.length);
    CHECK(pickle);
    CHECK_INT(pickle_length(pickle), bytes.length);
    CHECK(!json_is_array(value) || value_kind(pickle_root(pickle)) == (tuples ? VALUE_TUPLE : VALUE_LIST));
    json_t *back = to_json(pickle);
    CHECK(json_equal(back, value));
    if (prefixes)
        check_prefixes_fail(bytes.data, bytes.length);
    json_decref(back);
    json_decref(value);
    pickle_free(pickle);
    buffer_free(&bytes);
}

static void written_values_come_back(void)
{
    for (int number = 0; number < 1000; number++) {
        check_case("%d", number);
        check_round_trip(random_json(4), number % 2, number < 100);
    }
}

/* The parser reads in blocks; operands must straddle their ends, and a string must span several. */
static void a_long_pickle_comes_back(void)
{
    struct buffer text = {0};
    json_t *list = json_array();
    for (int i = 0; i < 60000; i++)
        json_array_append_new(list, random_json(1));
    while (text.length < 300000)
        buffer_int(&text, (int64_t)text.length);
    json_array_append_new(list, json_string(buffer_text(&text)));
    check_round_trip(list, false, false);
    buffer_free(&text);
}

/* The last key spells the first again. Now and then there are more pairs than a finder remembers. */
static struct value random_dict(struct pickle *heap, const struct value keys[4])
{
    struct value items[2 * (MOST_FOUND_FIELDS + 2)];
    size_t pairs = one_in(8) ? random_below(COUNT_OF(items) / 2 + 1) : 2;
    for (size_t i = 0; i < pairs; i++) {
        items[2 * i] = keys[random_below(4)];
        items[2 * i + 1] = value_new_int(heap, random_between(0, 1000000));
    }
    return one_in(20) ? value_new_none(heap) : value_new_dict(heap, items, 2 * pairs);
}

static void a_finder_gives_what_single_lookups_give(void)
{
    struct pickle *heap = pickle_new();
    struct field_finder finder = {.names = {"offset", "length", "absent"}};
    struct value keys[] = {value_new_string(heap, "offset"), value_new_string(heap, "length"), value_new_int(heap, 7),
                           value_new_string(heap, "offset")};
    for (int number = 0; number < 5000; number++) {
        check_case("%d", number);
        struct value dicts[] = {random_dict(heap, keys), random_dict(heap, keys)}, fields[3];
        struct value state = one_in(3) ? value_new_tuple(heap, dicts, 2) : dicts[0];
        state_fields(state, &finder, fields);
        for (size_t i = 0; i < COUNT_OF(fields); i++)
            CHECK_INT(fields[i].ref, state_field(state, finder.names[i]).ref);
    }
    pickle_free(heap);
}

const struct test TESTS[] = {
    TEST(every_protocol_is_read),
    TEST(every_proper_prefix_fails),
    TEST(damaged_pickles_are_refused),
    TEST(accessors_take_any_value),
    TEST(bombs_parse_but_do_not_expand),
    TEST(written_values_come_back),
    TEST(a_long_pickle_comes_back),
    TEST(a_finder_gives_what_single_lookups_give),
    {NULL},
};
