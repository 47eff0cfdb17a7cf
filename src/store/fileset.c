#include "store/fileset.h"

#include <ctype.h>
#include <dirent.h>
#include <fcntl.h>
#include <xxhash.h>

#include "store/disk.h"

static const char *const LITTER[] = {
    ".", "..", "._*", ".DS_Store", "Thumbs.db", "__MACOSX", "__pycache__", ".git*", ".cache", ".nfs*", NULL,
};

static const char *const TEMPORARY[] = {
    "*.tmp",  "*.tmp.*", ".tmp*", "tmp-*", "*.temp", "*.part",    "*.partial",         "*.incomplete", "*.crdownload",
    "*.lock", "*.bak",   "*~",    "*.log", "*.swp",  ".*.??????", "*-checkpoint-tmp*", NULL,
};

bool name_is_temporary(const char *name)
{
    return text_matches_any(name, TEMPORARY);
}

void fileset_init(struct fileset *set, const char *root)
{
    *set = (struct fileset){0};
    set->root = arena_strdup(&set->arena, root);
}

void fileset_free(struct fileset *set)
{
    vec_each (file, &set->files)
        file_free(*file);
    vec_each (listing, &set->listings) {
        vec_free(&(*listing)->files);
        vec_free(&(*listing)->folders);
    }
    vec_free(&set->files);
    vec_free(&set->listings);
    map_free(&set->files_by_name);
    map_free(&set->listings_by_name);
    map_free(&set->confined_folders);
    arena_free(&set->arena);
}

bool path_is_confined(const char *path)
{
    if (*path == '/' || *path == '\0')
        return false;
    for (const char *part = path; *part; part += strcspn(part, "/"), part += *part == '/')
        if (strcspn(part, "/") == 2 && text_after(part, ".."))
            return false;
    return true;
}

const char *fileset_join(struct fileset *set, const char *folder, const char *name)
{
    return arena_format(&set->arena, "%s%s%s", folder, *folder ? "/" : "", name);
}

/* Metadata and indexes go on naming a file whose suffix was put in capitals on the way. NULL unless that is so. */
static const char *respelt(struct fileset *set, const char *name)
{
    const char *dot = strrchr(text_last(name, '/'), '.');
    char *other = arena_strdup(&set->arena, name);
    for (char *at = dot ? other + (dot - name) + 1 : NULL; at && islower((unsigned char)*at); at++) {
        struct stat status;
        *at = (char)toupper((unsigned char)*at);
        bool is_likely = at[-1] == '.' || !at[1];
        if (is_likely && lstat(fileset_join(set, set->root, other), &status) == 0)
            return other;
    }
    return NULL;
}

/* Whether the folder that holds a file is within `top`, which is relative to the root, once links are followed. */
static bool folder_is_confined(struct fileset *set, const char *name, const char *top)
{
    const char *slash = strrchr(name, '/');
    if (!slash)
        return true;
    const char *folder = arena_strndup(&set->arena, name, (size_t)(slash - name));
    if (map_get(&set->confined_folders, folder))
        return true;
    char *root = path_resolve(fileset_join(set, set->root, top)),
         *resolved = path_resolve(fileset_join(set, set->root, folder));
    bool confined = path_is_within(resolved, root);
    free(resolved);
    free(root);
    if (confined)
        map_put(&set->confined_folders, folder, folder);
    return confined;
}

static struct file *new_file(struct fileset *set, const char *name)
{
    const char *in_parent = set->includes_parent ? text_after(name, "../") : NULL;
    bool is_below = path_is_confined(in_parent ? in_parent : name);
    if (is_below && folder_is_confined(set, name, in_parent ? ".." : "."))
        return file_new(set->root, name);
    struct file *file = file_adopt(-1, name);
    file->stamp.size = -1;
    file_condemn(file, "lies outside the checkpoint%s, so it is not read%s", is_below ? " in a linked folder" : "",
                 is_below ? "; copy the folder in, or link each of its files (cp -rs)" : "");
    return file;
}

struct file *fileset_add(struct fileset *set, const char *folder, const char *name)
{
    char *joined = *folder && *name != '/' ? xformat("%s/%s", folder, name) : xstrdup(name);
    struct file *file = map_get(&set->files_by_name, joined);
    if (!file) {
        file = new_file(set, joined);
        const char *other = file->fault && !file->adopted ? respelt(set, joined) : NULL;
        if (other) {
            file_free(file);
            file = fileset_add(set, "", other);
        } else {
            file->number = set->files.count;
            vec_push(&set->files, file);
        }
        map_put(&set->files_by_name, other ? arena_strdup(&set->arena, joined) : file->name, file);
    }
    free(joined);
    return file;
}

static bool is_folder(DIR *folder, const struct dirent *entry)
{
    struct stat status;
    if (entry->d_type != DT_LNK && entry->d_type != DT_UNKNOWN)
        return entry->d_type == DT_DIR;
    return fstatat(dirfd(folder), entry->d_name, &status, 0) == 0 && S_ISDIR(status.st_mode);
}

static uint64_t digest_names(strings *names, uint64_t seed)
{
    strings_sort(names);
    vec_each (name, names)
        seed = XXH3_64bits_withSeed(*name, strlen(*name), seed);
    return seed;
}

/* Returns an errno value, or 0. */
static int read_names(struct fileset *set, DIR *stream, struct listing *listing)
{
    for (;;) {
        errno = 0;
        const struct dirent *entry = readdir(stream);
        if (!entry)
            return errno;
        strings *names = is_folder(stream, entry) ? &listing->folders : &listing->files;
        if (text_matches_any(entry->d_name, LITTER) || (names == &listing->files && name_is_temporary(entry->d_name)))
            continue;
        vec_push(names, arena_strdup(&set->arena, entry->d_name));
    }
}

static void close_stream(void *stream)
{
    closedir(stream);
}

/* Returns an errno value, or 0 if the folder was listed or there is no such folder. */
static int list_folder(struct fileset *set, struct listing *listing)
{
    struct stat status;
    const char *path = fileset_join(set, set->root, listing->folder);
    DIR *stream = opendir(path);
    if (!stream) {
        int cause = errno;
        if (cause == ENOMEM)
            out_of_memory();
        bool is_absent = cause == ENOTDIR || cause == ENAMETOOLONG || (cause == ENOENT && lstat(path, &status) < 0);
        return is_absent ? 0 : cause;
    }
    unwind_push(close_stream, stream);
    int cause = read_names(set, stream, listing);
    unwind_pop(close_stream, stream);
    closedir(stream);
    return cause;
}

const struct listing *fileset_list(struct fileset *set, const char *folder)
{
    struct listing *listing = map_get(&set->listings_by_name, folder);
    if (listing)
        return listing;
    listing = arena_new(&set->arena, struct listing);
    listing->folder = arena_strdup(&set->arena, folder);
    listing->failure = list_folder(set, listing);
    listing->digest = digest_names(&listing->folders, digest_names(&listing->files, (uint64_t)listing->failure) + 1);
    /* What was learnt without the folder above is out of date once that folder belongs to the checkpoint. */
    listing->digest += set->includes_parent;
    vec_push(&set->listings, listing);
    map_put(&set->listings_by_name, listing->folder, listing);
    return listing;
}

int listing_check(const struct listing *listing, struct error *err)
{
    if (!listing->failure)
        return 0;
    const char *name = *listing->folder ? listing->folder : ".";
    if (listing->failure == ENOENT)
        return fail_file(err, EIO, name, "is a dangling link; fetch what it points to");
    return fail_file(err, listing->failure, name, "the folder cannot be listed: %s; %s", strerror(listing->failure),
                     listing->failure == EACCES ? "get permission to read it (chmod +rx)"
                                                : "try again, or restore it from a copy");
}

bool fileset_had_io_error(const struct fileset *set)
{
    vec_each (file, &set->files)
        if ((*file)->faltered)
            return true;
    vec_each (listing, &set->listings)
        if ((*listing)->failure)
            return true;
    return false;
}

const char *listing_find(const struct listing *listing, const char *name)
{
    vec_each (file, &listing->files)
        if (strcasecmp(*file, name) == 0)
            return *file;
    return NULL;
}
