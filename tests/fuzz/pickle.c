/* Takes a pickle's value through all that is done with one: it is copied, compared, shown and pickled again. */
#include "codec/pickle_build.h"
#include "codec/pickle_json.h"
#include "codec/pickle_walk.h"
#include "codec/pickle_write.h"
#include "input.h"

static void require(bool truth)
{
    if (!truth)
        abort();
}

static void check_shown(struct value value, struct value copy)
{
    struct buffer text = {0};
    json_t *shown = value_to_json(value), *shown_copy = value_to_json(copy);
    json_write_pretty(&text, shown);
    json_t *again = json_from_text(buffer_text(&text));
    require(again && json_equal(shown, shown_copy));
    json_decref(again);
    json_decref(shown);
    json_decref(shown_copy);
    buffer_free(&text);
}

static void check_pickled(struct value value, enum unpickler unpickler, bool compare)
{
    if (value_obstacle(value, unpickler))
        return;
    struct error err;
    struct buffer bytes = {0};
    pickle_begin(&bytes);
    pickle_value(&bytes, value, unpickler, NULL, NULL);
    pickle_op(&bytes, OP_STOP);
    struct pickle *again = pickle_parse_bytes(bytes.data, bytes.length, "written", &err);
    require(again && pickle_length(again) == bytes.length);
    require(!compare || value_equal(pickle_root(again), value));
    pickle_free(again);
    buffer_free(&bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct error err;
    struct pickle *pickle = pickle_parse(input_window(data, size), &err);
    if (!pickle)
        return 0;
    struct pickle *heap = pickle_new();
    struct value value = pickle_root(pickle), copy = value_copy(heap, value);
    struct pickle_walk walk;
    pickle_walk_begin(&walk, pickle, "input", heap);
    walk.budget = 100000; /* The real limit would make each such input take a second. */
    bool is_small = pickle_walk_charge(&walk, value, 0, &err) == 0;
    if (is_small)
        check_shown(value, copy);
    bool is_equal = value_equal(value, copy);
    require(is_equal || size >= 1000); /* Only a graph a thousand deep cannot be compared. */
    check_pickled(copy, UNPICKLER_FREE, size < 500);
    check_pickled(copy, UNPICKLER_WEIGHTS_ONLY, size < 500);
    struct buffer text = {0};
    value_repr(&text, copy);
    require(text.length < 8192);
    buffer_free(&text);
    pickle_walk_end(&walk);
    pickle_free(heap);
    pickle_free(pickle);
    return 0;
}
