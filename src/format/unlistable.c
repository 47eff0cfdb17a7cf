/* A folder that cannot be listed. Whatever it holds is lost, which is not the same as holding nothing. */
#include "format/table.h"

static void find_unlistable(struct scan *scan)
{
    if (!scan->listing->failure)
        return;
    scan_add_folder(scan);
    scan_each (name, scan)
        scan_take(scan, *name);
}

static int read_unlistable(struct saved *saved, const struct unit *unit, struct error *err)
{
    if (listing_check(fileset_list(saved->files, unit->folder), err) < 0)
        saved_note_loss(saved, err);
    saved_add_part(saved, unit->label, unit->role)->incomplete = true;
    return 0;
}

const struct format unlistable_format = {.find = find_unlistable, .read = read_unlistable};
