/* The steps of a run folder, and how to tell that a save is still being written.
 *
 * Whether a name is a step depends on the names around it, so a look-up needs the units of the whole folder. `ls -l`
 * makes a look-up for each of thousands of steps. The last few runs are therefore cached, for as long as their folders
 * do not change. Whether a step has finished is never cached. */
#include "format/run.h"

#include "base/checked.h"
#include "base/lock.h"
#include "base/threads.h"
#include "format/discover.h"
#include "format/format.h"

#define SECOND_NS 1000000000LL
/* A save that has not changed for this long is not in progress but damaged, and damage is shown. */
#define QUIET_NS (600 * SECOND_NS)
/* Two changes of a folder that are closer than this may leave it with the same ctime. */
#define CLOCK_TICK_NS (SECOND_NS / 50)

enum { CACHED_RUNS = 8 };

/* It does not change once it has been made. */
struct run {
    atomic_int references;
    struct stat folder;
    int64_t expires_ns; /* A change within a sub-folder or a file does not show in `folder`. */
    struct fileset files;
    units found;           /* They are sorted by step. */
    struct map first_unit; /* The keys are steps. */
    strings steps;         /* They include unfinished saves, and folders that hold no checkpoint. */
    struct map is_step;
};

static struct {
    struct lock lock;
    struct run *runs[CACHED_RUNS];
    size_t next;
} cache = {.lock = LOCK_INITIALIZER(LOCK_RUNS)};

static void run_drop(struct run *run)
{
    if (!run || --run->references > 0)
        return;
    map_free(&run->first_unit);
    map_free(&run->is_step);
    vec_free(&run->steps);
    units_free(&run->found);
    fileset_free(&run->files);
    free(run);
}

static int compare_steps(const void *a, const void *b)
{
    return strcmp(((const struct unit *)a)->step, ((const struct unit *)b)->step);
}

static void find_steps(struct run *run)
{
    discover_folder(&run->files, &run->found);
    discover_other_folders(&run->files, &run->found, &run->steps);
    vec_each (step, &run->steps)
        map_put(&run->is_step, *step, run);
    vec_sort(&run->found, compare_steps);
    vec_each (unit, &run->found) {
        if (!map_get(&run->first_unit, unit->step))
            map_put(&run->first_unit, unit->step, unit);
        if (unit->role == PART_MAIN && *unit->step && !map_get(&run->is_step, unit->step)) {
            map_put(&run->is_step, unit->step, run);
            vec_push(&run->steps, unit->step);
        }
    }
    strings_sort(&run->steps);
}

/* Returns the place of the root's run, or CACHED_RUNS. The caller holds the lock. */
static size_t find_cached(const char *root)
{
    size_t at = 0;
    while (at < CACHED_RUNS && !(cache.runs[at] && text_is(cache.runs[at]->files.root, root)))
        at++;
    return at;
}

static void keep_cached(struct run *run)
{
    run->references++;
    lock_take(&cache.lock);
    size_t at = find_cached(run->files.root);
    if (at == CACHED_RUNS)
        at = cache.next++ % CACHED_RUNS;
    struct run *old = cache.runs[at];
    cache.runs[at] = run;
    lock_release(&cache.lock);
    run_drop(old);
}

static struct run *run_read(const char *root)
{
    struct run *run = xcalloc(1, sizeof *run);
    int64_t began_ns = monotonic_ns();
    bool is_settled =
        stat(root, &run->folder) == 0 && llabs(wall_clock_ns() - timespec_ns(run->folder.st_ctim)) > CLOCK_TICK_NS;
    run->references = 1;
    fileset_init(&run->files, root);
    find_steps(run);
    /* However large the folder is, reading it again takes at most a tenth of the time. */
    int64_t now_ns = monotonic_ns();
    run->expires_ns = is_settled ? now_ns + max_i64(SECOND_NS, 10 * (now_ns - began_ns)) : 0;
    keep_cached(run);
    return run;
}

static bool is_current(const struct run *run)
{
    struct stat now;
    return monotonic_ns() < run->expires_ns && stat(run->files.root, &now) == 0 && now.st_ino == run->folder.st_ino &&
           timespec_ns(now.st_ctim) == timespec_ns(run->folder.st_ctim);
}

static struct run *run_get(const char *root)
{
    lock_take(&cache.lock);
    size_t at = find_cached(root);
    struct run *run = at < CACHED_RUNS ? cache.runs[at] : NULL;
    if (run)
        run->references++;
    lock_release(&cache.lock);
    if (run && is_current(run))
        return run;
    run_drop(run);
    return run_read(root);
}

/* What the units of one step show of its save. */
struct save_state {
    bool is_partial, is_unreadable;
    int64_t changed_ns; /* The last change to a file of an incomplete unit. */
};

static void add_unit_state(struct save_state *state, struct fileset *files, const struct unit *unit)
{
    if (!unit->format->is_complete || unit->format->is_complete(files, unit))
        return;
    state->is_partial = true;
    state->is_unreadable |= unit->format->needs_completion;
    vec_each (file, &unit->files)
        state->changed_ns = max_i64(state->changed_ns, fileset_add(files, unit->folder, file->name)->stamp.ctime_ns);
}

static bool has_ended(const struct save_state *state, struct fileset *files)
{
    if (!state->is_partial || state->is_unreadable)
        return !state->is_partial;
    int64_t changed_ns = state->changed_ns;
    vec_each (file, &files->files)
        changed_ns = max_i64(changed_ns, (*file)->stamp.ctime_ns);
    vec_each (listing, &files->listings) {
        struct stat status;
        if (stat(fileset_join(files, files->root, (*listing)->folder), &status) == 0)
            changed_ns = max_i64(changed_ns, timespec_ns(status.st_ctim));
    }
    return wall_clock_ns() - changed_ns >= QUIET_NS;
}

static bool folder_has_ended(const struct location *location)
{
    struct fileset files;
    units found = {0};
    struct save_state state = {0};
    location_init_files(location, &files);
    discover_folder(&files, &found);
    vec_each (unit, &found)
        add_unit_state(&state, &files, unit);
    bool ended = has_ended(&state, &files);
    units_free(&found);
    fileset_free(&files);
    return ended;
}

static bool files_have_ended(const struct run *run, const char *step)
{
    struct fileset files;
    strings names = {0};
    struct save_state state = {0};
    fileset_init(&files, run->files.root);
    vec_push(&names, step);
    discover_optimizer_names(&files.arena, step, &names);
    vec_each (name, &names)
        for (const struct unit *unit = map_get(&run->first_unit, *name);
             unit && unit < run->found.at + run->found.count && text_is(unit->step, *name); unit++)
            add_unit_state(&state, &files, unit);
    bool ended = has_ended(&state, &files);
    vec_free(&names);
    fileset_free(&files);
    return ended;
}

bool run_may_have_step(const char *name, const struct error *why)
{
    return why->code == EACCES && strpbrk(name, "0123456789");
}

static bool is_finished_step(const struct run *run, const char *step)
{
    struct location location;
    struct error err;
    const struct unit *unit = map_get(&run->first_unit, step);
    if (unit && !*unit->folder)
        return files_have_ended(run, step);
    char *path = xformat("%s/%s", run->files.root, step);
    bool finished = location_find(&location, path, &err) == 0 ? location.is_run || folder_has_ended(&location)
                                                              : run_may_have_step(step, &err);
    location_free(&location);
    free(path);
    return finished;
}

void run_list(const char *root, struct arena *arena, strings *names)
{
    struct run *run = run_read(root);
    vec_each (step, &run->steps)
        if (is_finished_step(run, *step))
            vec_push(names, arena_strdup(arena, *step));
    run_drop(run);
}

bool run_names_alike(const char *a, const char *b)
{
    static const char digits[] = "0123456789";
    for (;; a++, b++) {
        size_t ours = strspn(a, digits), theirs = strspn(b, digits);
        a += ours;
        b += theirs;
        if (*a != *b || !ours != !theirs)
            return false;
        if (!*a)
            return true;
    }
}

static bool holds_part_of_checkpoint(const struct run *run, const char *step)
{
    struct location location;
    struct error ignored;
    char *path = xformat("%s/%s", run->files.root, step);
    bool holds = location_find(&location, path, &ignored) == 0;
    location_free(&location);
    free(path);
    return holds;
}

void run_list_unfinished(const char *root, struct arena *arena, strings *names)
{
    struct run *run = run_get(root);
    strings finished = {0}, others = {0};
    vec_each (step, &run->steps) {
        strings *list = is_finished_step(run, *step) ? &finished : &others;
        vec_push(list, *step);
    }
    vec_each (other, &others) {
        bool is_step = holds_part_of_checkpoint(run, *other);
        for (size_t i = 0; !is_step && i < finished.count; i++)
            is_step = run_names_alike(*other, finished.at[i]);
        if (is_step)
            vec_push(names, arena_strdup(arena, *other));
    }
    vec_free(&finished);
    vec_free(&others);
    run_drop(run);
}

bool run_has(const char *root, const char *name)
{
    struct run *run = run_get(root);
    bool has = map_get(&run->is_step, name) && is_finished_step(run, name);
    run_drop(run);
    return has;
}

bool run_has_folder(const char *root, const char *name)
{
    struct stat status;
    char *path = xformat("%s/%s", root, name);
    bool has = stat(path, &status) == 0 && S_ISDIR(status.st_mode);
    free(path);
    return has;
}

bool run_has_units(const char *root, const char *step)
{
    struct run *run = run_get(root);
    bool has = map_get(&run->first_unit, step);
    run_drop(run);
    return has;
}
