/* How an Orbax checkpoint is found, and how to tell that its save has finished. */
#include <ctype.h>

#include "format/orbax/orbax.h"
#include "format/table.h"

static const char *const OWN_FILES[] = {ORBAX_TREE, ORBAX_SAVE, OCDBT_MANIFEST, NULL};

static bool has_file(struct fileset *files, const char *folder, const char *name)
{
    struct stat status;
    return lstat(fileset_join(files, files->root, fileset_join(files, folder, name)), &status) == 0;
}

/* TensorFlow has a text file of the same name. Orbax's starts with a msgpack map that is not empty. */
static bool has_aggregate(struct fileset *files, const char *folder)
{
    struct file *file = file_new(files->root, fileset_join(files, folder, ORBAX_AGGREGATE));
    uint8_t first = 0;
    window_read(window_whole(file), 0, &first, 1, &(struct error){0});
    file_free(file);
    return (first > 0x80 && first <= 0x8f) || first == 0xde || first == 0xdf;
}

bool orbax_has_pytree(const struct listing *listing, struct fileset *files)
{
    bool has_aggregate_name = false;
    vec_each (name, &listing->files) {
        if (text_is(*name, ORBAX_TREE) || text_is(*name, OCDBT_MANIFEST) || text_is(*name, "_sharding"))
            return true;
        has_aggregate_name |= text_is(*name, ORBAX_AGGREGATE);
    }
    return has_aggregate_name && has_aggregate(files, listing->folder);
}

/* The managers of release 0.4 wrote nothing beside the sub-folders of a step. Those are told from the steps of a run by
 * their names, which end in no number. */
static bool is_bare_step(struct scan *scan)
{
    struct fileset *files = scan->files;
    vec_each (name, &scan->listing->files)
        if (filename_has_data_suffix(*name))
            return false;
    vec_each (name, &scan->listing->folders)
        if (isdigit((unsigned char)(*name)[strlen(*name) - 1]))
            return false;
    vec_each (name, &scan->listing->folders) {
        const char *folder = fileset_join(files, scan->listing->folder, *name);
        if (has_file(files, folder, ORBAX_TREE) || has_aggregate(files, folder))
            return !has_file(files, folder, ORBAX_SAVE);
    }
    return false;
}

static void find_orbax(struct scan *scan)
{
    bool has_save = false;
    scan_each (name, scan)
        has_save |= text_is(*name, ORBAX_SAVE);
    if (scan->listing->failure || !(has_save || orbax_has_pytree(scan->listing, scan->files) || is_bare_step(scan)))
        return;
    scan_each (name, scan)
        if (text_matches_any(*name, OWN_FILES))
            scan_take(scan, *name);
    scan_add_folder(scan)->owns_sub_folders = true;
}

/* A save on a local disk goes to a temporary name. One on a bucket's mount is written in place, and gets its time of
 * commit and then a marker. Some releases write no marker, and the oldest no time. */
bool orbax_is_committed(struct fileset *files, const struct unit *unit)
{
    const struct listing *listing = fileset_list(files, unit->folder);
    if (listing_find(listing, ORBAX_COMMIT))
        return true;
    if (!listing_find(listing, ORBAX_SAVE))
        return !strstr(text_last(files->root, '/'), ".orbax-checkpoint-tmp");
    struct pickle *json = orbax_parse_json(fileset_add(files, unit->folder, ORBAX_SAVE), &(struct error){0});
    bool is_committed = json && value_is_set(value_get(pickle_root(json), "commit_timestamp_nsecs"));
    pickle_free(json);
    return is_committed;
}

const struct format orbax_format = {
    .find = find_orbax,
    .is_complete = orbax_is_committed,
    .read = orbax_read,
    .looked_for = "Orbax's " ORBAX_TREE,
    .needs_completion = true,
    .folder_files = OWN_FILES,
};
