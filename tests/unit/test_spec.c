/* The specs of views. */
#include "check.h"
#include "view/spec.h"

static struct spec parse(const char *text, const char *separators)
{
    struct spec spec;
    check_case("%s", text);
    CHECK_OK(spec_parse(&spec, text, separators, &last_error));
    return spec;
}

static void check_cut(const struct mesh_cut *cut, enum cut_kind kind, int axis, int64_t parts)
{
    CHECK_INT(cut->kind, kind);
    CHECK_INT(cut->axis, axis);
    CHECK_INT(cut->parts, parts);
}

static void sharding_terms_make_a_mesh(void)
{
    struct spec spec = parse("flat=3,dim1=4,tp=2,split=*.w1:0,split=a:b*:1", ",");
    CHECK(spec.ranks == 24 && spec.mesh.count == 3 && spec.splits.count == 2);
    check_cut(&spec.mesh.at[0], CUT_FLAT, 0, 3);
    check_cut(&spec.mesh.at[1], CUT_AXIS, 1, 4);
    check_cut(&spec.mesh.at[2], CUT_TENSOR_PARALLEL, 0, 2);
    CHECK(text_is(spec.splits.at[0].glob, "*.w1") && spec.splits.at[0].axis == 0);
    CHECK(text_is(spec.splits.at[1].glob, "a:b*") && spec.splits.at[1].axis == 1);
    CHECK(spec_keeps_values(&spec) && !spec_is_empty(&spec));
    spec_free(&spec);
}

static void a_file_has_a_term_on_each_line(void)
{
    struct spec spec = parse("# note\r\n\r\n only = model/a,b \r\nskip=*=*\nrename=module.:\nweights=master\n", "\r\n");
    CHECK(spec.ranks == 0 && spec.masters && spec.only.count == 1 && spec.skip.count == 1 && spec.renamings.count == 1);
    CHECK_TEXT(spec.only.at[0], "model/a,b");
    CHECK_TEXT(spec.skip.at[0], "*=*");
    CHECK_TEXT(spec.renamings.at[0].from, "module.");
    CHECK_TEXT(spec.renamings.at[0].to, "");
    spec_free(&spec);
}

static void terms_say_whether_values_are_kept(void)
{
    static const struct {
        const char *text;
        bool keeps_values;
        enum dtype dtype;
    } cases[] = {
        {"dim0=1", true},
        {"dim15=1048576", true},
        {"only=*", true},
        {"skip=*", true},
        {"weights=master", false},
        {"rename=:model.", false},
        {"dtype=bfloat16", false, DT_BFLOAT16},
        {"dtype=fp16", false, DT_FLOAT16},
        {"dtype=torch.float8_e5m2", false, DT_E5M2},
    };
    CHECK(spec_is_empty(&(struct spec){0}));
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct spec spec = parse(cases[i].text, ",");
        CHECK_INT(spec_keeps_values(&spec), cases[i].keeps_values);
        CHECK_INT(spec.dtype, cases[i].dtype);
        CHECK(!spec_is_empty(&spec));
        spec_free(&spec);
    }
}

static void check_refused(const char *text)
{
    struct spec spec;
    check_case("%s", text);
    CHECK(spec_parse(&spec, text, ",", &last_error) < 0);
    CHECK_INT(last_error.code, ENOENT);
    spec_free(&spec);
}

static void bad_specs_do_not_exist(void)
{
    static const char *const texts[] = {
        "",
        ",",
        "dim0=2,",
        "dim0",
        "dim=2",
        "dim0=0",
        "dim0=-1",
        "dim0=2x",
        "dim16=2",
        "dim0=1048577",
        "dim0=1024,dim1=1025",
        "dim0=1024,dim1=999999999999999999",
        "dim0=2,flat=2",
        "flat=2,flat=2",
        "tp=2",
        "split=*:0",
        "tp=2,split=*",
        "tp=2,split=*:16",
        "tp=2,tp=2,split=*:0",
        "dtype=int8",
        "dtype=float8_e8m0fnu",
        "dtype=bf16,dtype=fp16",
        "weights=ema",
        "only=",
        "skip",
        "rename=a",
        "saved,dim0=2",
        ".git",
    };
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        check_refused(texts[i]);
}

static void a_mistyped_term_is_named_with_the_nearest(void)
{
    check_refused("dim0=2,dtpye=bf16");
    CHECK(strstr(last_error.text, "dtpye=bf16") && strstr(last_error.text, "dtype"));
}

const struct test TESTS[] = {
    TEST(sharding_terms_make_a_mesh),
    TEST(a_file_has_a_term_on_each_line),
    TEST(terms_say_whether_values_are_kept),
    TEST(bad_specs_do_not_exist),
    TEST(a_mistyped_term_is_named_with_the_nearest),
    {NULL},
};
