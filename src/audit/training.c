/* Checks that the parts of a checkpoint belong to one moment of one run, and that all are there. */
#include <inttypes.h>

#include "audit/check.h"
#include "audit/sweep.h"
#include "base/checked.h"
#include "model/groups.h"
#include "model/masters.h"
#include "model/steps.h"

static struct finding about(const char *path, enum severity severity)
{
    return (struct finding){.severity = severity, .path = path, .rank = -1};
}

struct master_check {
    param_list params;
    spans spans;
    struct master_gap *gaps; /* for each span */
    struct progress *progress;
};

/* What cannot be read has been reported with its file. */
static int compare_span(void *context, size_t index, size_t worker, struct error *unreadable)
{
    (void)worker;
    struct master_check *check = context;
    const struct span *span = &check->spans.at[index];
    const struct param *param = check->params.at[span->tensor];
    master_compare(param, span->first, span->count, &check->gaps[index], unreadable);
    check->progress->done += (uint64_t)span->count * dtype_size(param->weight->stored->dtype);
    return 0;
}

static void report_gap(const struct param *param, struct master_gap gap, struct findings *findings)
{
    struct box whole = box_whole(&param->weight->stored->shape);
    struct finding finding = about(param_state(param, MASTER)->path, PROBLEM_DAMAGE);
    int64_t at[MAX_AXES];
    box_locate(&whole, gap.first, at);
    struct shape_text element = ints_text(at, whole.ndim);
    finding.element = element.text;
    findings_add(findings, finding,
                 "%" PRId64 " of its %" PRId64
                 " elements do not round to those of %s, so the master or the weight is stale",
                 gap.count, volume(whole.size, whole.ndim), param->weight->path);
}

static size_t check_masters(const struct model *model, struct findings *findings, struct progress *progress)
{
    struct master_check check = {.progress = progress};
    struct error unused;
    model_each_param (param, model) {
        if (!master_is_comparable(param))
            continue;
        spans_add(&check.spans, check.params.count, shape_count(&param->weight->stored->shape));
        vec_push(&check.params, param);
        progress->total += tensor_bytes(param->weight->stored);
    }
    check.gaps = xcalloc(check.spans.count, sizeof *check.gaps);
    storage_for(check.spans.count, compare_span, &check, &unused);
    struct master_gap gap = {0};
    for (size_t i = 0; i < check.spans.count; i++) {
        gap.first = gap.count ? gap.first : check.gaps[i].first;
        gap.count += check.gaps[i].count;
        if (i + 1 < check.spans.count && check.spans.at[i + 1].tensor == check.spans.at[i].tensor)
            continue;
        if (gap.count)
            report_gap(check.params.at[check.spans.at[i].tensor], gap, findings);
        gap.count = 0;
    }
    size_t count = check.params.count;
    free(check.gaps);
    vec_free(&check.spans);
    vec_free(&check.params);
    return count;
}

static void check_steps(const struct model *model, struct findings *findings)
{
    struct trainer_step trainer = model_trainer_step(model);
    double steps = model_optimizer_step(model);
    if (trainer.path && steps >= 0 && model->from->optimizers.count == 1 && trainer.count != steps &&
        trainer.count - trainer.skipped != steps)
        findings_add(findings, about(trainer.path, PROBLEM_NOTE),
                     "the trainer is at step %.17g, but the optimizer at step %.17g; unless steps were skipped or "
                     "the optimizer was reset, they are from different saves",
                     trainer.count, steps);
}

void check_training(const struct model *model, struct findings *findings, struct coverage *coverage,
                    struct progress *progress)
{
    coverage->masters = check_masters(model, findings, progress);
    check_steps(model, findings);
}

/* What shows which trainer wrote a checkpoint, and a file or a topic that the same trainer then needs. */
static const struct {
    const char *const *signs; /* patterns of paths under extra/ */
    const char *path;         /* a pattern; NULL to ask for the topic */
    enum topic topic;
    const char *lack;
} NEEDS[] = {
#define TRAINER                                             \
    (const char *const[])                                   \
    {                                                       \
        "extra/trainer_state", "extra/training_args*", NULL \
    }
#define LIGHTNING                               \
    (const char *const[])                       \
    {                                           \
        "extra/pytorch-lightning_version", NULL \
    }
    {TRAINER, .path = "extra/trainer_state",
     .lack = "trainer_state.json is absent, so the Trainer would start again at step 0"},
    {TRAINER, .topic = TOPIC_SCHEDULER,
     .lack = "scheduler.pt is absent, and without it the Trainer silently skips the optimizer too"},
    {TRAINER, .topic = TOPIC_RNG,
     .lack = "rng_state.pth is absent, so dropout and shuffling would not go on as they were"},
    {LIGHTNING, .path = "extra/loops*", .lack = "the state of Lightning's loops is absent, as after save_weights_only"},
};

static bool has_extra(const struct model *model, const char *const *patterns, enum topic topic)
{
    for (size_t i = 0; i < model->extras.count; i++) {
        const struct entry *extra = model_extra_at(model, (int64_t)i);
        if (patterns ? text_matches_any(extra->path, patterns) : extra->topic == topic)
            return true;
    }
    return false;
}

/* A loader of flat keys asks for every state, where a torch optimizer makes those that it lacks. */
static void check_states(const struct model *model, struct findings *findings)
{
    size_t lacking = 0;
    const char *first = NULL;
    model_each_param (param, model)
        if ((param->missing_count || param->unplannable) && lacking++ == 0)
            first = param->fqn;
    if (lacking && model->from->keys.count)
        findings_add(
            findings, about(NULL, PROBLEM_DAMAGE),
            "%zu parameters have no state, such as %s, so loading stops at \"Missing key\"; `ckptfs prime` makes it "
            "in the overlay, which check ignores, so resume from an export or a mount",
            lacking, first);
}

void check_resumable(const struct model *model, struct findings *findings)
{
    struct finding error = about(NULL, PROBLEM_DAMAGE);
    bool lacks_scheduler = false;
    if (!model->weight_count)
        findings_add(findings, error, "there are no weights to resume from");
    if (!model_has_optimizer(model))
        findings_add(findings, error, "there is no optimizer, so a resumed run would start with fresh state");
    check_states(model, findings);
    for (size_t i = 0; i < COUNT_OF(NEEDS); i++) {
        const char *const path[] = {NEEDS[i].path, NULL};
        if (!has_extra(model, NEEDS[i].signs, TOPIC_OTHER) ||
            has_extra(model, NEEDS[i].path ? path : NULL, NEEDS[i].topic))
            continue;
        findings_add(findings, error, "%s", NEEDS[i].lack);
        lacks_scheduler |= NEEDS[i].topic == TOPIC_SCHEDULER;
    }
    /* A scheduler leaves `initial_lr` in the groups that it steps. */
    if (!lacks_scheduler && group_has_option(group_options(model, 0), "initial_lr") &&
        !has_extra(model, NULL, TOPIC_SCHEDULER))
        findings_add(
            findings, error,
            "the groups show that the run has a scheduler, but its state is absent, so the schedule would start again");
}
