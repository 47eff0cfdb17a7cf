/* Tells from its path what an extra is about. */
#include "base/checked.h"
#include "naming/namer.h"

/* The first row that matches counts. A trainer's settings name a scheduler or a sampler without holding its state. */
static const struct {
    enum topic topic;
    const char *const *patterns;
} TOPICS[] = {
    {TOPIC_OTHER, (const char *const[]){"*args*", "*config*", "*hyper_param*", "*hparams*", NULL}},
    {TOPIC_DATA_POSITION, (const char *const[]){"*loader*", "*sampler*", "*dl_state*", "*data_state*", "*datamodule*",
                                                "*/trainer_state", "*/loops*", "*consumed*", NULL}},
    {TOPIC_SCHEDULER, (const char *const[]){"*schedul*", "*/sched", "*/sched/*", NULL}},
    {TOPIC_RNG, (const char *const[]){"*[/_.]rng*", "*random_state*", NULL}},
    {TOPIC_LOSS_SCALE, (const char *const[]){"*scaler*", NULL}},
};

enum topic topic_of(const struct entry *extra)
{
    for (size_t i = 0; (extra->tensor || value_is_set(extra->value)) && i < COUNT_OF(TOPICS); i++)
        if (text_matches_any(extra->path, TOPICS[i].patterns))
            return TOPICS[i].topic;
    return TOPIC_OTHER;
}
