/* How a DCP folder is found, and how to tell that its save has finished. */
#include "format/dcp/dcp.h"
#include "format/table.h"

static void find_dcp(struct scan *scan)
{
    bool found = false;
    scan_each (name, scan) {
        int64_t rank;
        if (strcasecmp(*name, ".metadata") == 0 || text_scan(*name, "__#.metadata", &rank) ||
            text_has_suffix(*name, ".distcp")) {
            scan_take(scan, *name);
            found = true;
        }
    }
    if (found)
        scan_add_folder(scan);
}

static int refuse_rank_file(struct scan *scan, const char *name, struct error *err)
{
    if (!text_has_suffix(name, ".distcp"))
        return 0;
    return fail(err, EINVAL, "%s/%s: is one rank's file of a DCP checkpoint; give its folder", scan->files->root, name);
}

/* DCP renames its metadata into place last. */
static bool dcp_is_complete(struct fileset *files, const struct unit *unit)
{
    const struct listing *listing = fileset_list(files, unit->folder);
    int64_t numbers[2], ranks = 0, described = 0;
    vec_each (name, &listing->files) {
        described += text_scan(*name, "__#.metadata", numbers);
        ranks += text_scan(*name, "__#_#.distcp", numbers) && numbers[1] == 0;
    }
    return listing_find(listing, ".metadata") || (described && described >= ranks);
}

const struct format dcp_format = {
    .find = find_dcp,
    .is_complete = dcp_is_complete,
    .read = dcp_read,
    .looked_for = "DCP's .metadata",
    .needs_completion = true,
    .find_named = refuse_rank_file,
    .folder_files = (const char *const[]){".metadata", NULL},
};
