/* A torch.save or a pickle, unfolded as two ranks' files: subclasses, NumPy arrays, modules and TorchScript's sources,
 * through to the first bytes of each tensor. */
#include "format/unfold.h"
#include "base/checked.h"
#include "format/claims.h"
#include "input.h"
#include "tensor/region.h"

static int use(void *context, size_t index, struct unfolder *unfolder, struct error *err)
{
    (void)index;
    unfolder->walk.budget = 100000; /* The real limit would make each such input take a second. */
    return unfold(unfolder, unfolder->save->root, context, err);
}

static void read_start(struct tensor *tensor, struct problems *problems)
{
    char bytes[256];
    struct error err;
    tensor_survey(tensor, "tensor", problems);
    struct region region = region_whole(tensor);
    region_read(&region, tensor->dtype, 0, min_u64(sizeof bytes, tensor_bytes(tensor)), bytes, &err);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct problems problems;
    struct saved saved;
    struct error err;
    struct packed bytes = {.window = input_window(data, size)};
    struct torch_file files[] = {{.bytes = bytes, .rank = 0}, {.bytes = bytes, .rank = 1}};
    problems_init(&problems);
    saved_init(&saved, NULL, &problems);
    struct part *part = saved_add_part(&saved, "input", PART_MAIN);
    if (unfold_each(&saved, files, COUNT_OF(files), use, part->root, &err) == 0)
        claims_settle(&saved, part, COUNT_OF(files));
    vec_each (tensor, &saved.tensors)
        read_start(*tensor, &problems);
    saved_free(&saved);
    problems_free(&problems);
    return 0;
}
