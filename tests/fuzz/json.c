/* Our JSON parser must take whatever Jansson takes, and give the same value. */
#include <string.h>

#include "codec/pickle_build.h"
#include "codec/pickle_json.h"
#include "input.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct error err;
    struct pickle *heap = pickle_new();
    struct value value = value_parse_json(heap, (const char *)data, size, "input", &err);
    json_decref(value_to_json(value));
    /* Jansson passes over a NUL after a number, and has no limit of 128 levels. */
    bool is_comparable = size <= 256 && !memchr(data, 0, size);
    json_t *theirs =
        is_comparable ? json_loadb((const char *)data, size, JSON_DECODE_ANY | JSON_REJECT_DUPLICATES, NULL) : NULL;
    if (theirs && !value_equal(value, value_from_json(heap, theirs, false)))
        abort();
    json_decref(theirs);
    pickle_free(heap);
    return 0;
}
