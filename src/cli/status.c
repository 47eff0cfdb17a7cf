#include <time.h>

#include "base/checked.h"
#include "cli/cli.h"
#include "overlay/edits.h"

static const struct column COLUMNS[] = {{"time"}, {"change"}, {"what"}};

static const char *time_text(struct arena *arena, int64_t ns)
{
    char text[sizeof "-1000000-01-01T00:00:00Z"];
    time_t seconds = ns / 1000000000;
    struct tm parts;
    return ns > 0 && gmtime_r(&seconds, &parts) && strftime(text, sizeof text, "%Y-%m-%dT%H:%M:%SZ", &parts)
               ? arena_strdup(arena, text)
               : "";
}

static int run(struct invocation *call, struct error *err)
{
    struct table table = {.columns = COLUMNS, .width = COUNT_OF(COLUMNS)};
    overlay_records records = {0};
    struct place place;
    int rc = find_place(call, &place, err);
    if (rc == 0 && !call->settings.overlay.ignored)
        rc = overlay_list(&place, &table.arena, &records, err);
    vec_each (record, &records) {
        table_text(&table, time_text(&table.arena, record->changed_ns), "");
        table_text(&table, record->kind, "");
        table_text(&table, record->subject, "");
    }
    if (rc == 0 && !records.count)
        say("%s is as it was saved", call->operands.at[0]);
    rc = rc < 0 ? rc : print_table(call, &table, err);
    table_free(&table);
    vec_free(&records);
    place_free(&place);
    return rc;
}

const struct command COMMAND_STATUS = {
    "status",
    "CKPT",
    1,
    1,
    TAKES_JSON,
    run,
    "list what was edited, primed or written, and when",
    "Lists every change that the overlay holds, the oldest first. The times are in UTC.",
    "ckptfs status run/checkpoint-9000",
};
