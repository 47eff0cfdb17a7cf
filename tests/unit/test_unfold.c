/* What the items of a file keep of its containers, keys and metadata. */
#include "codec/pickle_json.h"
#include "codec/pickle_write.h"
#include "format/claims.h"
#include "format/safetensors_file.h"
#include "format/unfold.h"
#include "samples.h"

/* A float32 array of one element, under a dotted key so that it counts as a tensor. */
#define WEIGHT "U\3a.wcnumpy._core.numeric\n_frombuffer\n(C\4abcdcnumpy\ndtype\nU\2f4\x85RK\1\x85U\1CtR"
#define TENSOR                                                         \
    "ctorch._utils\n_rebuild_device_tensor_from_numpy\n(" WEIGHT "q\7" \
    "00h\7ctorch\nfloat32\ntR"

static struct {
    struct problems problems;
    struct saved saved;
    struct part *part;
    struct file *file;
} it;

static void begin(const void *bytes, size_t length)
{
    problems_init(&it.problems);
    saved_init(&it.saved, NULL, &it.problems);
    it.part = saved_add_part(&it.saved, "", PART_MAIN);
    it.file = scratch_file(bytes, length);
}

static void end(void)
{
    saved_free(&it.saved);
    problems_free(&it.problems);
    scratch_free(it.file);
}

static int use(void *context, size_t index, struct unfolder *unfolder, struct error *err)
{
    (void)context, (void)index;
    return unfold(unfolder, unfolder->save->root, it.part->root, err);
}

static void read_pickle(const void *bytes, size_t length)
{
    begin(bytes, length);
    struct torch_file file = torch_file_of(it.file, 0);
    CHECK_OK(unfold_each(&it.saved, &file, 1, use, NULL, &last_error));
    CHECK_TEXT(it.saved.first_loss.text, "");
    claims_settle(&it.saved, it.part, 1);
}

static void read_safetensors(const char *metadata)
{
    char *header = xformat("12345678{\"__metadata__\":{%s}}", metadata);
    size_t length = strlen(header);
    bool placed;
    memcpy(header, &(uint64_t){length - 8}, 8);
    begin(header, length);
    CHECK_OK(claim_safetensors(&it.saved, it.part, it.file, 0, &placed, &last_error));
    claims_settle(&it.saved, it.part, 1);
    free(header);
}

static struct item *child(const char *name)
{
    struct item *item = saved_find(&it.saved, it.part->root, name);
    CHECK(item);
    return item;
}

static void check_repr(struct value value, const char *wanted)
{
    struct buffer text = {0};
    value_repr(&text, value);
    CHECK_TEXT(buffer_text(&text), wanted);
    buffer_free(&text);
}

static void a_container_keeps_its_class_and_keys(void)
{
    read_pickle(BYTES("\x80\2ccollections\nOrderedDict\n)Rq\0(" WEIGHT "K\1U\3intU\0011U\4textU\1t}" WEIGHT
                      "s\x85U\4selfh\0u}U\x09_metadataK\3sb."));
    check_repr(it.part->root->container, "OrderedDict({}, state={'_metadata': 3})");
    CHECK(child("a.w")->tensor && !child("a.w")->saved_name.ref);
    check_repr(child("1")->saved_name, "1");
    check_repr(child("1")->value, "'int'");
    check_repr(child("1 (key 2)")->saved_name, "'1'");
    check_repr(child("1 (key 2)")->value, "'text'");
    check_repr(child("t")->container, "()");
    check_repr(child("t")->first->saved_name, "0");
    CHECK(value_obstacle(child("self")->value, UNPICKLER_FREE));
    end();
}

static void a_subclass_is_made_again_from_its_parts(void)
{
    read_pickle(BYTES("\x80\2ctorch._tensor\n_rebuild_from_type_v2\n(ctorch._utils\n_rebuild_wrapper_subclass\ncm\nQ\n"
                      "(NN))t}(U\5codes" TENSOR "U\4bitsK\x08utR."));
    struct item *item = it.part->root;
    struct pickle *heap = it.saved.values;
    CHECK(item->in_parts && child("codes")->tensor && item->first == item->last);
    CHECK_TEXT(item->not_dense, "m.Q");
    CHECK(value_is_dict(item->container));
    struct value part[] = {value_new_string(heap, "codes"), value_new_reference(heap, "path")};
    struct value made = value_new_like(heap, item->container, part, 2);
    check_repr(made, "_rebuild_from_type_v2(torch._utils._rebuild_wrapper_subclass, m.Q, (None, None, (), ()), "
                     "{'codes': <path>, 'bits': 8})");
    CHECK_TEXT(value_obstacle(made, UNPICKLER_FREE), NULL);
    end();
}

#define GROUPS                                                                                                         \
    "\"optimizer_states\":\"{}\",\"param_groups\":\"[{\\\"betas\\\":[1,\\\"Infinity\\\"],\\\"params\\\":[\\\"NaN\\\"]" \
    "}]\""

static void embedded_groups_get_their_types_back(void)
{
    read_safetensors("\"format\":\"pt\"," GROUPS ",\"note\":\"Infinity\"");
    check_repr(child("param_groups")->value, "[{'betas': (1, inf), 'params': ['NaN']}]");
    check_repr(it.part->metadata, "{'format': 'pt', 'note': 'Infinity'}");
    end();
    read_safetensors(GROUPS ",\"param_groups_pickle\":\"80025d7d4b015d73612e\"");
    check_repr(child("param_groups")->value, "[{1: []}]");
    CHECK(!it.part->metadata.ref);
    end();
}

const struct test TESTS[] = {
    TEST(a_container_keeps_its_class_and_keys),
    TEST(a_subclass_is_made_again_from_its_parts),
    TEST(embedded_groups_get_their_types_back),
    {NULL},
};
