#include "codec/pickle_json.h"
#include "input.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct error err;
    struct pickle *pickle = pickle_parse(input_window(data, size), &err);
    if (!pickle)
        return 0;
    struct pickle_walk walk;
    struct buffer text = {0};
    pickle_walk_begin(&walk, pickle, "input");
    walk.budget = 100000; /* the real limit would make each such input take a second */
    json_t *shown = pickle_to_json(&walk, pickle_root(pickle), 0, &err);
    json_write_pretty(&text, shown);
    json_t *again = json_from_text(buffer_text(&text));
    if (!again) /* whatever is in a pickle, what shows it must be JSON */
        abort();
    json_decref(again);
    json_decref(shown);
    buffer_free(&text);
    pickle_walk_end(&walk);
    pickle_free(pickle);
    return 0;
}
