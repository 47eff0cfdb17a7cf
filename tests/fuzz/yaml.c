/* Any text gives a value or an error. */
#include "codec/yaml.h"

#include "input.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct error err = {0};
    struct pickle *heap = pickle_new();
    if (!yaml_read(heap, (const char *)data, size, "input", &err).ref == !err.code)
        abort();
    pickle_free(heap);
    return 0;
}
