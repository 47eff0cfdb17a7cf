/* Writes the weights of a checkpoint as transformers trains or saves them, each as raw bytes in a file of the current
 * folder, and prints their names and shapes.   usage: reform trained|saved CKPT CONFIG */
#include <stdio.h>

#include "index/index.h"
#include "model/architecture.h"
#include "tensor/region.h"

static struct error err;

static void require(bool is_done)
{
    if (is_done)
        return;
    fprintf(stderr, "reform: %s\n", *err.text ? err.text : strerror(errno));
    exit(1);
}

static void write_weight(const struct named_tensor *weight)
{
    struct region region = region_whole(weight->tensor);
    size_t length = region_bytes(&region);
    void *bytes = xmalloc(length);
    FILE *file = fopen(weight->name, "wb");
    require(file && region_read(&region, region.dtype, 0, length, bytes, &err) == 0);
    require(fwrite(bytes, 1, length, file) == length && fclose(file) == 0);
    printf("%s %s\n", weight->name, shape_text(&weight->tensor->shape).text);
    free(bytes);
}

int main(int count, char **words)
{
    static const struct naming_options options;
    static struct arena arena;
    static named_tensors given, made;
    struct location location;
    require(count == 4 && location_find(&location, words[2], &err) == 0);
    struct index *index = index_open(&location, "../state", &options, &err);
    json_t *config = json_load_file(words[3], 0, NULL);
    require(index && config);
    model_each_param (param, index_model(index)) {
        if (param->weight)
            vec_push(&given, (struct named_tensor){param->fqn, param->weight->tensor});
    }
    require((text_is(words[1], "trained") ? architecture_to_trained : architecture_to_saved)(config, &given, &arena,
                                                                                             &made, &err) == 0);
    vec_each (weight, &made)
        write_weight(weight);
    return 0;
}
