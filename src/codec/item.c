#include "codec/item.h"

#include "codec/torchsave.h"

int item_locate(struct packed item, struct array *array, struct error *err)
{
    struct torchsave save;
    int rc = torchsave_open(&save, item, false, err);
    if (rc == 0)
        rc = torchsave_array(&save, save.root, array, err);
    torchsave_close(&save);
    return rc;
}
