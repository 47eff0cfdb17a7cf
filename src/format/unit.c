#include "format/unit.h"

#include <ctype.h>

#include "base/checked.h"
#include "format/table.h"

#define FORMAT_ADDRESS(name) &name##_format,
const struct format *const FORMATS[] = {EACH_FORMAT(FORMAT_ADDRESS) NULL};

static const char *lower_case(struct arena *arena, const char *text)
{
    char *copy = arena_strdup(arena, text);
    for (char *at = copy; *at; at++)
        *at = (char)tolower((unsigned char)*at);
    return copy;
}

void scan_take(struct scan *scan, const char *name)
{
    map_put(&scan->taken, name, name);
}

const char *scan_find(struct scan *scan, const char *name)
{
    struct arena *arena = &scan->files->arena;
    const strings *names = &scan->listing->files;
    if (scan->by_lower_case.count == 0)
        for (size_t i = names->count; i-- > 0;)
            map_put(&scan->by_lower_case, lower_case(arena, names->at[i]), names->at[i]);
    return map_get(&scan->by_lower_case, lower_case(arena, name));
}

/* A second copy that a file manager or a careful user has left beside its original is no part of the checkpoint. */
static bool is_spare_copy(struct scan *scan, const char *name)
{
    static const char *const marks[] = {" ([0-9])",    " ([0-9][0-9])", "([0-9])",   " - copy",  " copy",
                                        " copy [0-9]", " (copy)",       "[._-]copy", "[._-]old", "[._-]orig",
                                        "[._-]bak",    "[._-]backup",   NULL};
    enum { LONGEST_MARK = 8 };
    struct arena *arena = &scan->files->arena;
    size_t stem = filename_stem_length(name);
    if (text_after(name, "Copy of "))
        return scan_find(scan, name + strlen("Copy of "));
    for (size_t at = stem > LONGEST_MARK ? stem - LONGEST_MARK : 1; at < stem; at++)
        if (strchr(" (._-", name[at]) && text_matches_any(arena_strndup(arena, name + at, stem - at), marks) &&
            scan_find(scan, arena_format(arena, "%.*s%s", (int)at, name, name + stem)))
            return true;
    return false;
}

static struct unit *add_unit(struct scan *scan, const char *name, const char *label, const char *step)
{
    const char *folder = scan->listing->folder;
    vec_push(scan->found, (struct unit){.format = scan->format,
                                        .folder = folder,
                                        .label = label,
                                        .step = *folder ? folder : step,
                                        .role = filename_role(name),
                                        .priority = filename_priority(name)});
    return &scan->found->at[scan->found->count - 1];
}

struct unit *scan_add_folder(struct scan *scan)
{
    const char *folder = scan->listing->folder;
    struct unit *unit = add_unit(scan, text_last(folder, '/'), folder, folder);
    unit->is_folder = true;
    if (!*folder)
        unit->priority = 0;
    return unit;
}

struct unit *scan_add_file(struct scan *scan, const char *name, const char *stem)
{
    scan_take(scan, name);
    if (filename_role(name) == PART_OPTIMIZER && is_spare_copy(scan, name))
        return NULL;
    struct unit *unit = add_unit(scan, name, fileset_join(scan->files, scan->listing->folder, stem), name);
    vec_push(&unit->files, (struct unit_file){.name = name});
    return unit;
}

struct unit *scan_add_numbered(struct scan *scan, struct unit_file file, const char *stem, struct numbering numbering)
{
    struct arena *arena = &scan->files->arena;
    scan_take(scan, file.name);
    if (is_spare_copy(scan, file.name))
        return NULL;
    const char *key = lower_case(arena, arena_format(arena, "%s//%s", numbering.before, numbering.after));
    const size_t *place = map_get_in(&scan->by_numbering, scan->format, key);
    if (!place) {
        const char *label = fileset_join(scan->files, scan->listing->folder, stem);
        place = arena_copy(arena, &scan->found->count, sizeof *place);
        map_put_in(&scan->by_numbering, scan->format, key, place);
        add_unit(scan, text_last(file.name, '/'), label, label)->numbering = numbering;
    }
    struct unit *unit = &scan->found->at[*place];
    vec_push(&unit->files, file);
    return unit;
}

struct file *scan_open(struct scan *scan, const char *name)
{
    return file_new(fileset_join(scan->files, scan->files->root, scan->listing->folder), name);
}

static void scan_free(struct scan *scan)
{
    map_free(&scan->taken);
    map_free(&scan->by_numbering);
    map_free(&scan->by_lower_case);
}

void units_find(struct fileset *files, const char *folder, units *found)
{
    struct scan scan = {.files = files, .listing = fileset_list(files, folder), .found = found, .first = found->count};
    format_each (format) {
        scan.format = *format;
        scan.format->find(&scan);
    }
    scan_free(&scan);
}

int units_find_named(struct fileset *files, const char *name, units *found, struct error *err)
{
    const struct listing alone = {.folder = "", .files = {.at = &name, .count = 1}};
    struct scan scan = {.files = files, .listing = &alone, .found = found, .first = found->count};
    int rc = 0;
    format_each (format) {
        scan.format = *format;
        if (rc == 0 && found->count == scan.first && scan.format->find_named)
            rc = scan.format->find_named(&scan, name, err);
    }
    scan_free(&scan);
    return rc;
}

void units_find_part(struct fileset *files, const char *folder, units *found)
{
    size_t first = found->count;
    units_find(files, folder, found);
    for (size_t i = first; i < found->count; i++) {
        struct unit *unit = &found->at[i];
        if (unit->role == PART_MAIN && filename_role(folder) == PART_OPTIMIZER)
            unit->role = PART_OPTIMIZER;
        unit->priority = (int)min_i64(unit->priority, filename_priority(folder));
    }
}

size_t units_count_role(const units *list, enum part_role role)
{
    size_t count = 0;
    vec_each (unit, list)
        count += unit->role == role;
    return count;
}

bool units_have_usual_model(const units *list)
{
    vec_each (unit, list)
        if (unit->role == PART_MAIN && unit->priority != PRIORITY_UNUSUAL)
            return true;
    return false;
}

void units_free(units *list)
{
    vec_each (unit, list)
        vec_free(&unit->files);
    vec_free(list);
}
