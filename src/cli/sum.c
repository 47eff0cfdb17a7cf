#include "cli/cli.h"

struct summing {
    struct index *index;
    entry_list tensors;
    struct {
        char digest[DIGEST_SIZE];
        char *failure;
    } * results;
    struct meter meter;
};

static int sum_one(void *context, size_t index, size_t worker, struct error *err)
{
    (void)worker;
    struct summing *summing = context;
    if (index_digest(summing->index, summing->tensors.at[index], summing->results[index].digest,
                     &summing->meter.progress.done, err) < 0)
        summing->results[index].failure = xstrdup(err->text);
    return 0;
}

static int report(const struct invocation *call, struct summing *summing, struct error *err)
{
    static const struct column columns[] = {{"path"}, {"xxh128"}};
    struct table table = {columns, 2};
    struct buffer text = {0};
    bool failed = false;
    summing->results = xcalloc(summing->tensors.count, sizeof *summing->results);
    meter_start(&summing->meter, "reading");
    vec_each (entry, &summing->tensors)
        summing->meter.progress.total += tensor_bytes((*entry)->tensor);
    storage_for(summing->tensors.count, sum_one, summing, err);
    meter_stop(&summing->meter);
    for (size_t i = 0; i < summing->tensors.count; i++) {
        char *failure = summing->results[i].failure;
        if (failure) {
            say("%s", failure);
        } else if (call->json) {
            table_text(&table, summing->tensors.at[i]->path, "");
            table_text(&table, summing->results[i].digest, "");
        } else {
            buffer_printf(&text, "%s  %s.bin\n", summing->results[i].digest, summing->tensors.at[i]->path);
        }
        failed |= failure != NULL;
        free(failure);
    }
    free(summing->results);
    return (call->json ? print_table(call, &table, err) : print(&text, err)) < 0 ? -1 : failed ? EXIT_TROUBLE : 0;
}

static int run(struct invocation *call, struct error *err)
{
    struct opened opened;
    if (open_selected(call, &opened, err) < 0)
        return -1;
    struct summing summing = {.index = opened.root.subtree->checkpoint->index};
    select_tensors(&call->globs, opened.model, &summing.tensors);
    int rc = report(call, &summing, err);
    rc = rc ? rc : selection_status(call, opened.model);
    vec_free(&summing.tensors);
    close_checkpoint(&opened);
    return rc;
}

const struct command COMMAND_SUM = {
    "sum",
    "CKPT [GLOB...]",
    1,
    SIZE_MAX,
    TAKES_JSON | TAKES_VIEW,
    run,
    "a digest of each tensor, the same for any sharding",
    "Prints the XXH3-128 of each tensor's .bin file, in lines that `xxh128sum -c` verifies inside a mount.\nThe index "
    "remembers them.",
    "ckptfs sum run/step-1000 > sums && (cd mnt && xxh128sum -c --quiet ../sums)",
};
