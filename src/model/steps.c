#include "model/steps.h"

#include "base/checked.h"
#include "tensor/region.h"

static const struct {
    const char *path, *key, *skipped;
} COUNTERS[] = {
    {.path = "extra/trainer_state", .key = "global_step"},            /* Hugging Face's Trainer */
    {.path = "extra/global_steps", .skipped = "extra/skipped_steps"}, /* DeepSpeed */
    {.path = "extra/global_step"},                                    /* Lightning */
    {.path = "extra/train_state/step"},                               /* torchtitan */
};

bool entry_number(const struct entry *entry, double *number)
{
    struct error ignored;
    if (!entry || !entry->tensor)
        return entry && value_number(entry->value, number);
    struct region region = region_whole(entry->tensor);
    return region_count(&region) == 1 && region_read_number(&region, number, &ignored) == 0;
}

double model_optimizer_step(const struct model *model)
{
    double most = -1, steps;
    model_each_param (param, model)
        if (entry_number(param_state(param, "step"), &steps) && steps > most)
            most = steps;
    for (size_t g = 0; most < 0 && g < model->groups.count; g++) /* Apex's optimizers count for each group. */
        if (value_number(value_get(model->groups.at[g].options, "step"), &steps))
            most = steps;
    return most;
}

struct trainer_step model_trainer_step(const struct model *model)
{
    for (size_t i = 0; i < COUNT_OF(COUNTERS); i++) {
        struct trainer_step step = {.path = COUNTERS[i].path};
        const struct entry *entry = model_find(model, step.path);
        if (COUNTERS[i].skipped)
            entry_number(model_find(model, COUNTERS[i].skipped), &step.skipped);
        if (entry && (COUNTERS[i].key ? value_number(value_get(entry->value, COUNTERS[i].key), &step.count)
                                      : entry_number(entry, &step.count)))
            return step;
    }
    return (struct trainer_step){0};
}
