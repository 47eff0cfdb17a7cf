/* The names in the tree: what each folder lists, and what a name in it stands for. */
#include "tree/tree.h"

#include <assert.h>
#include <limits.h>
#include <stdio.h>

#include "base/checked.h"
#include "base/nearest.h"
#include "tree/merged.h"

static const char PROBLEMS[] = "problems.txt";

/* Which roots have a fixed name. */
enum {
    IN_CHECKPOINT = 1,
    IN_VIEW = 2,
    IN_RANK = 4,
    IN_SAVED_RANK = 8,
    IN_WHOLE = IN_CHECKPOINT | IN_VIEW,
    IN_ALL = 15,
    IN_SAVES = 16, /* the top of a checkpoint that has others in its sub-folders */
};

/* The fixed names of a root. A link's target is not listed, so that a recursive copy meets each tensor once. */
static const struct fixed_name {
    const char *name;
    enum node_type type;
    enum node_kind kind;
    unsigned roots;
    const char *target;
} FIXED_NAMES[] = {
    {"model", NODE_FOLDER, KIND_WEIGHTS, IN_ALL},
    {"optim", NODE_FOLDER, KIND_OPTIM, IN_ALL},
    {"extra", NODE_FOLDER, KIND_EXTRAS, IN_WHOLE | IN_SAVED_RANK},
    {"index.tsv", NODE_FILE, KIND_INDEX, IN_ALL},
    {"info.json", NODE_FILE, KIND_INFO, IN_WHOLE},
    {PROBLEMS, NODE_FILE, KIND_PROBLEMS, IN_WHOLE},
    {"param_groups.json", NODE_FILE, KIND_GROUPS, IN_WHOLE},
    {"views", NODE_LINK, KIND_LINK, IN_CHECKPOINT, ".views"},
    {".views", NODE_FOLDER, KIND_VIEWS, IN_CHECKPOINT},
    {"export", NODE_LINK, KIND_LINK, IN_WHOLE, ".export"},
    {".export", NODE_FOLDER, KIND_EXPORTS, IN_WHOLE},
    {"steps", NODE_LINK, KIND_LINK, IN_SAVES, ".steps"},
    {".steps", NODE_FOLDER, KIND_STEP, IN_SAVES},
};

struct node node_copy(const struct node *node)
{
    struct node copy = *node;
    copy.subtree = node->subtree ? subtree_hold(node->subtree) : NULL;
    pool_hold(copy.pool);
    return copy;
}

void node_release(struct node *node)
{
    pool_drop(node->pool);
    subtree_drop(node->subtree);
    memset(node, 0, sizeof *node);
}

const struct model *node_model(const struct node *node)
{
    return node->subtree->view->model;
}

static struct node step_node(struct tree *tree, struct step *step)
{
    return (struct node){.type = NODE_FOLDER, .kind = KIND_STEP, .tree = tree, .step = step, .rank = WHOLE_VIEW};
}

/* A node in the same view and rank as the folder. It holds nothing until found() is called. */
static struct node node_in(const struct node *folder, enum node_type type, enum node_kind kind)
{
    return (struct node){.type = type,
                         .kind = kind,
                         .tree = folder->tree,
                         .step = folder->step,
                         .subtree = folder->subtree,
                         .rank = folder->rank,
                         .form = FORM_COUNT};
}

static int found(struct node node, struct node *child)
{
    subtree_hold(node.subtree);
    *child = node;
    return 0;
}

/* What a folder returns for a name that it does not know and has nothing more to say about. */
enum { UNKNOWN_NAME = -2 };

static int not_found(const char *name, struct error *err)
{
    error_set(err, ENOENT, "%s: there is no such file or folder", name);
    return UNKNOWN_NAME;
}

int node_enter(struct node *node, struct error *err)
{
    if (node->kind != KIND_STEP || step_is_run(node->step))
        return 0;
    struct checkpoint *checkpoint = step_checkpoint(node->tree, node->step, err);
    if (!checkpoint)
        return -1;
    node->subtree = checkpoint_root(checkpoint);
    node->kind = KIND_ROOT;
    checkpoint_drop(checkpoint);
    return 0;
}

/* Tensors and values. */

static bool is_in_saved_rank(const struct node *node)
{
    return node->rank != WHOLE_VIEW && node->subtree->view->spec.saved;
}

struct shard_search {
    const char *mark; /* the "@<k>" that the name ends in, or "" */
    struct shard shard;
};

static void match_shard(void *context, const struct entry *entry, const struct shard *shard)
{
    struct shard_search *search = context;
    if (text_is(shard->path + strlen(entry->path), search->mark))
        search->shard = *shard;
}

/* Finds an entry of a folder by its name, which has no suffix and no "@<k>". */
static const struct entry *entry_in(const struct node *folder, const char *stem)
{
    const struct model *model = node_model(folder);
    if (folder->kind == KIND_WEIGHTS) {
        char path[sizeof "model/" + NAME_MAX];
        snprintf(path, sizeof path, "model/%s", stem);
        return model_find(model, path);
    }
    if (folder->kind == KIND_EXTRAS) {
        const struct path_node *file = path_tree_file(model_extras(model), folder->place, stem);
        return file ? model_extra_at(model, ((const struct entry *)file->thing)->number) : NULL;
    }
    return param_state_in_path(folder->param, stem);
}

static int child_entry(const struct node *folder, const char *name, unsigned flags, struct node *child,
                       struct error *err)
{
    struct node node = node_in(folder, NODE_FILE, KIND_TENSOR);
    const char *suffix = strrchr(name, '.');
    char stem[NAME_MAX + 1], mark[NAME_MAX + 1];
    if (!suffix || strlen(name) > NAME_MAX)
        return not_found(name, err);
    size_t length = (size_t)(suffix - name), marked = min_u64(strcspn(name, "@"), length);
    snprintf(stem, sizeof stem, "%.*s", (int)marked, name);
    snprintf(mark, sizeof mark, "%.*s", (int)(length - marked), name + marked);
    node.entry = entry_in(folder, stem);
    node.param = folder->param;
    node.form = form_of_name(name);
    if (node.entry && !node.entry->tensor && text_is(suffix, ".json") && !*mark && node.rank == WHOLE_VIEW) {
        node.kind = KIND_VALUE;
        return found(node, child);
    }
    if (!node.entry || node.form == FORM_COUNT)
        return not_found(name, err);
    struct shard_search search = {.mark = mark};
    node.pool = node.rank == WHOLE_VIEW ? NULL : pool_new();
    view_each_shard(folder->subtree->view, node.entry, node.rank, node.pool ? &node.pool->arena : NULL, match_shard,
                    &search);
    node.shard = search.shard;
    bool is_there = node.shard.path && form_holds(node.form, &node.shard.region);
    if (is_there && (node.entry->origin != ORIGIN_MISSING || flags & RESOLVE_MISSING))
        return found(node, child);
    pool_drop(node.pool);
    if (is_there)
        return fail(err, ENOENT, "%s: is a missing state; `ckptfs prime` makes it", node.entry->path);
    return not_found(name, err);
}

struct listing_of {
    const struct node *folder;
    struct arena *arena;
    children *list;
};

static void add_child(const struct listing_of *listing, const char *name, const char *suffix, enum node_type type)
{
    vec_push(listing->list, (struct child){.name = arena_format(listing->arena, "%s%s", name, suffix), .type = type});
}

static void list_shard(void *context, const struct entry *entry, const struct shard *shard)
{
    const struct listing_of *listing = context;
    enum form form = listing->folder->tree->settings->form;
    if (entry->origin != ORIGIN_MISSING)
        add_child(listing, text_last(shard->path, '/'), form_suffix(form_holds(form, &shard->region) ? form : FORM_BIN),
                  NODE_FILE);
}

static void list_entry(struct listing_of *listing, const struct entry *entry)
{
    struct arena scratch = {0};
    if (entry && entry->tensor)
        view_each_shard(listing->folder->subtree->view, entry, listing->folder->rank, &scratch, list_shard, listing);
    else if (entry && listing->folder->rank == WHOLE_VIEW)
        add_child(listing, text_last(entry->path, '/'), ".json", NODE_FILE);
    arena_free(&scratch);
}

/* model/, optim/ and extra/. */

static void list_weights(struct listing_of *listing)
{
    model_each_param (param, node_model(listing->folder))
        list_entry(listing, param->weight);
}

/* A saved rank has only the folders that hold some piece of it. */
static bool has_param_folder(const struct node *optim, const struct param *param)
{
    if (!is_in_saved_rank(optim))
        return param_is_optimized(param) && (param->missing_count || model_has_optimizer(node_model(optim)));
    for (size_t i = 0; i < param->state_count; i++)
        if (view_shard_count(optim->subtree->view, param->states[i], optim->rank))
            return true;
    return false;
}

static int child_param(const struct node *optim, const char *name, unsigned flags, struct node *child,
                       struct error *err)
{
    (void)flags;
    struct node node = node_in(optim, NODE_FOLDER, KIND_PARAM);
    node.param = model_param_in_path(node_model(optim), name);
    return node.param && has_param_folder(optim, node.param) ? found(node, child) : not_found(name, err);
}

static void list_params(struct listing_of *listing)
{
    model_each_param (param, node_model(listing->folder))
        if (has_param_folder(listing->folder, param))
            add_child(listing, text_last(path_of_state(listing->arena, param->fqn, NULL), '/'), "", NODE_FOLDER);
}

static void list_states(struct listing_of *listing)
{
    for (size_t i = 0; i < listing->folder->param->state_count; i++)
        list_entry(listing, listing->folder->param->states[i]);
}

static bool has_extras_folder(const struct node *near, const struct path_node *place)
{
    if (!is_in_saved_rank(near))
        return true;
    for (const struct path_node *child = place->first; child; child = child->next)
        if (child->thing ? view_shard_count(near->subtree->view, child->thing, near->rank) > 0
                         : has_extras_folder(near, child))
            return true;
    return false;
}

static int child_extra(const struct node *folder, const char *name, unsigned flags, struct node *child,
                       struct error *err)
{
    struct node node = node_in(folder, NODE_FOLDER, KIND_EXTRAS);
    node.place = path_tree_folder(model_extras(node_model(folder)), folder->place, name);
    if (node.place && has_extras_folder(folder, node.place))
        return found(node, child);
    return child_entry(folder, name, flags, child, err);
}

static void list_extras(struct listing_of *listing)
{
    const struct node *folder = listing->folder;
    for (const struct path_node *child = folder->place->first; child; child = child->next) {
        if (!child->is_listed)
            continue;
        if (child->thing)
            list_entry(listing, model_extra_at(node_model(folder), ((const struct entry *)child->thing)->number));
        else if (has_extras_folder(folder, child))
            add_child(listing, child->name, "", NODE_FOLDER);
    }
}

/* Roots, views and ranks. */

static bool has_fixed_name(const struct node *root, const struct fixed_name *fixed)
{
    unsigned kind = root->rank == WHOLE_VIEW ? (*root->subtree->name ? IN_VIEW : IN_CHECKPOINT)
                    : is_in_saved_rank(root) ? IN_SAVED_RANK
                                             : IN_RANK;
    if (kind == IN_CHECKPOINT && root->step == root->tree->top && root->tree->saves &&
        !root->subtree->checkpoint->merged)
        kind |= IN_SAVES;
    return fixed->roots & kind &&
           (fixed->kind != KIND_EXTRAS || has_extras_folder(root, &model_extras(node_model(root))->root));
}

static int64_t rank_count(const struct node *root)
{
    return root->rank == WHOLE_VIEW ? view_ranks(root->subtree->view) : 0;
}

static int child_of_root(const struct node *root, const char *name, unsigned flags, struct node *child,
                         struct error *err)
{
    for (const struct fixed_name *fixed = FIXED_NAMES; fixed < FIXED_NAMES + COUNT_OF(FIXED_NAMES); fixed++) {
        if (!text_is(name, fixed->name) || !has_fixed_name(root, fixed))
            continue;
        if (fixed->target && flags & RESOLVE_FOLLOW)
            return child_of_root(root, fixed->target, flags, child, err);
        if (fixed->kind == KIND_STEP) {
            *child = step_node(root->tree, root->tree->saves);
            return 0;
        }
        struct node node = node_in(root, fixed->type, fixed->kind);
        node.text = fixed->target;
        node.place = fixed->kind == KIND_EXTRAS ? &model_extras(node_model(root))->root : NULL;
        return found(node, child);
    }
    if (text_after(name, MEAN_PREFIX) && has_fixed_name(root, &(struct fixed_name){.roots = IN_SAVES}))
        return node_mean(root->tree, root->tree->saves, name, child, err);
    struct node rank = node_in(root, NODE_FOLDER, KIND_ROOT);
    const char *digits = text_after(name, "rank");
    bool is_rank =
        digits && text_to_count(digits, &rank.rank) && (*digits != '0' || !digits[1]) && rank.rank < rank_count(root);
    return is_rank ? found(rank, child) : not_found(name, err);
}

static void list_root(struct listing_of *listing)
{
    for (const struct fixed_name *fixed = FIXED_NAMES; fixed < FIXED_NAMES + COUNT_OF(FIXED_NAMES); fixed++)
        if (*fixed->name != '.' && has_fixed_name(listing->folder, fixed))
            add_child(listing, fixed->name, "", fixed->type);
    for (int64_t rank = 0; rank < rank_count(listing->folder); rank++)
        vec_push(listing->list, (struct child){.name = arena_format(listing->arena, "rank%lld", (long long)rank),
                                               .type = NODE_FOLDER});
}

int node_view(const struct node *root, const char *name, struct node *view, struct error *err)
{
    *view = node_in(root, NODE_FOLDER, KIND_ROOT);
    view->subtree = subtree_of_view(root->subtree, name, err);
    return view->subtree ? 0 : -1;
}

static int child_view(const struct node *views, const char *name, unsigned flags, struct node *child, struct error *err)
{
    /* Shells, git and desktops look for these in any folder, and that is no mistake to report. */
    static const char *const probes[] = {".*", "HEAD", "objects", "refs", "autorun.inf", "desktop.ini", NULL};
    (void)flags;
    if (node_view(views, name, child, err) == 0)
        return 0;
    error_prefix(err, "views/%s", name);
    if (strchr(name, '=') || !text_matches_any(name, probes))
        node_note(views, NULL, err->text);
    return -1;
}

static void add_folders(struct listing_of *listing, strings *names)
{
    vec_each (name, names)
        vec_push(listing->list, (struct child){.name = *name, .type = NODE_FOLDER});
    vec_free(names);
}

static void list_views(struct listing_of *listing)
{
    strings names = {0};
    checkpoint_listed_views(listing->folder->subtree->checkpoint, listing->arena, &names);
    add_folders(listing, &names);
}

/* export/. */

const struct export *node_export(const struct node *node)
{
    assert(node->kind == KIND_EXPORT);
    return subtree_export(node->subtree, node->export_kind);
}

struct export_file *node_export_file(const struct node *node)
{
    if (node->type != NODE_FILE)
        return NULL;
    return node->place ? (struct export_file *)node->place->thing : node_export(node)->files.at[0];
}

static int child_export(const struct node *exports, const char *name, unsigned flags, struct node *child,
                        struct error *err)
{
    (void)flags;
    for (const struct export_kind *kind = EXPORT_KINDS; kind < EXPORT_KINDS + EXPORT_KIND_COUNT; kind++) {
        if (!text_is(name, kind->name))
            continue;
        struct node node = node_in(exports, kind->is_folder ? NODE_FOLDER : NODE_FILE, KIND_EXPORT);
        const char *absence = subtree_export_absence(exports->subtree, kind), *view = exports->subtree->name;
        node.export_kind = kind;
        if (!absence)
            return found(node, child);
        error_set(err, ENOENT, "%s%s%sexport/%s: is absent: %s", *view ? "views/" : "", view, *view ? "/" : "", name,
                  absence);
        node_note(exports, NULL, err->text);
        return -1;
    }
    return not_found(name, err);
}

static void list_exports(struct listing_of *listing)
{
    for (const struct export_kind *kind = EXPORT_KINDS; kind < EXPORT_KINDS + EXPORT_KIND_COUNT; kind++)
        if (!subtree_export_absence(listing->folder->subtree, kind))
            add_child(listing, kind->name, "", kind->is_folder ? NODE_FOLDER : NODE_FILE);
}

static int child_in_export(const struct node *folder, const char *name, unsigned flags, struct node *child,
                           struct error *err)
{
    (void)flags;
    const struct path_tree *files = &node_export(folder)->tree;
    const struct path_node *parent = folder->place ? folder->place : &files->root,
                           *file = path_tree_file(files, parent, name);
    struct node node = node_in(folder, file ? NODE_FILE : NODE_FOLDER, KIND_EXPORT);
    node.export_kind = folder->export_kind;
    node.place = file ? file : path_tree_folder(files, parent, name);
    return node.place ? found(node, child) : not_found(name, err);
}

static void list_in_export(struct listing_of *listing)
{
    const struct node *folder = listing->folder;
    const struct path_node *parent = folder->place ? folder->place : &node_export(folder)->tree.root;
    for (const struct path_node *child = parent->first; child; child = child->next)
        add_child(listing, child->name, "", child->thing ? NODE_FILE : NODE_FOLDER);
}

/* Runs. */

static int child_step(const struct node *run, const char *name, unsigned flags, struct node *child, struct error *err)
{
    (void)flags;
    struct step *step = text_is(name, "..") ? NULL : step_child(run->tree, run->step, name);
    if (!step)
        return text_after(name, MEAN_PREFIX) ? node_mean(run->tree, run->step, name, child, err) : not_found(name, err);
    *child = step_node(run->tree, step);
    return 0;
}

static void list_steps(struct listing_of *listing)
{
    strings names = {0};
    step_list(listing->folder->tree, listing->folder->step, listing->arena, &names);
    add_folders(listing, &names);
}

static const struct {
    int (*child)(const struct node *folder, const char *name, unsigned flags, struct node *child, struct error *err);
    void (*list)(struct listing_of *listing);
} FOLDERS[] = {
    [KIND_STEP] = {child_step, list_steps},
    [KIND_ROOT] = {child_of_root, list_root},
    [KIND_WEIGHTS] = {child_entry, list_weights},
    [KIND_OPTIM] = {child_param, list_params},
    [KIND_PARAM] = {child_entry, list_states},
    [KIND_EXTRAS] = {child_extra, list_extras},
    [KIND_VIEWS] = {child_view, list_views},
    [KIND_EXPORTS] = {child_export, list_exports},
    [KIND_EXPORT] = {child_in_export, list_in_export},
};

/* A step that cannot be opened holds only a problems.txt, which has the error. */
static int child_of_failed_step(const struct node *step, const char *name, struct node *child, struct error *err)
{
    err->code = EIO;
    if (!text_is(name, PROBLEMS))
        return -1;
    *child = node_in(step, NODE_FILE, KIND_FAILURE);
    child->pool = pool_new();
    child->text = arena_format(&child->pool->arena, "%s\n", err->text);
    return 0;
}

int node_child(const struct node *folder, const char *name, unsigned flags, struct node *child, struct error *err)
{
    *child = (struct node){0};
    if (folder->type != NODE_FOLDER)
        return fail(err, ENOTDIR, "%s: what comes before it is not a folder", name);
    if (folder->kind != KIND_STEP)
        return FOLDERS[folder->kind].child(folder, name, flags, child, err);
    struct node entered = *folder;
    if (node_enter(&entered, err) < 0)
        return child_of_failed_step(folder, name, child, err);
    int rc = FOLDERS[entered.kind].child(&entered, name, flags, child, err);
    node_release(&entered);
    return rc;
}

/* Walks as far as it can. On failure `node` is the last folder that was reached, and `*rest` what follows it. */
static int walk(const struct node *folder, const char **rest, unsigned flags, struct node *node, struct error *err)
{
    *node = node_copy(folder);
    for (size_t length; *(*rest += strspn(*rest, "/")); *rest += length) {
        length = strcspn(*rest, "/");
        if (length == 1 && **rest == '.')
            continue;
        struct node child;
        char *name = xstrndup(*rest, length);
        int rc = node_child(node, name, flags | ((*rest)[length] ? RESOLVE_FOLLOW : 0), &child, err);
        free(name);
        if (rc < 0)
            return rc;
        node_release(node);
        *node = child;
    }
    return 0;
}

int node_resolve(const struct node *folder, const char *path, unsigned flags, struct node *node, struct error *err)
{
    if (walk(folder, &path, flags, node, err) == 0)
        return 0;
    node_release(node);
    return -1;
}

int tree_resolve(struct tree *tree, const char *path, unsigned flags, struct node *node, struct error *err)
{
    struct node top = step_node(tree, tree->top);
    return node_resolve(&top, path, flags, node, err);
}

static int compare_children(const void *a, const void *b)
{
    return text_compare_natural(((const struct child *)a)->name, ((const struct child *)b)->name);
}

void node_list(const struct node *folder, struct arena *arena, children *list)
{
    struct node entered = node_copy(folder);
    struct listing_of listing = {.folder = &entered, .arena = arena, .list = list};
    struct error ignored;
    if (node_enter(&entered, &ignored) < 0)
        add_child(&listing, PROBLEMS, "", NODE_FILE);
    else if (entered.type == NODE_FOLDER)
        FOLDERS[entered.kind].list(&listing);
    vec_sort(list, compare_children);
    node_release(&entered);
}

/* What a mistyped name in a folder most likely means: a tensor without its suffix, an export without export/, or the
 * nearest name. NULL if nothing is near. */
static const char *suggest(const struct node *folder, const char *name, struct arena *arena)
{
    const char *with_suffix = arena_format(arena, "%s%s", name, form_suffix(folder->tree->settings->form));
    const char *exported = arena_format(arena, "export/%s", name);
    struct nearest nearest = {.word = name};
    struct error ignored;
    struct node node;
    children list = {0};
    node_list(folder, arena, &list);
    vec_each (other, &list)
        nearest_consider(&nearest, other->name);
    if (node_resolve(folder, exported, 0, &node, &ignored) == 0)
        nearest.best = exported;
    vec_each (other, &list)
        nearest.best = text_is(other->name, with_suffix) ? other->name : nearest.best;
    node_release(&node);
    vec_free(&list);
    return nearest.best;
}

int node_resolve_typed(const struct node *folder, const char *path, struct node *node, struct error *err)
{
    const char *rest = path;
    int rc = walk(folder, &rest, RESOLVE_FOLLOW, node, err);
    if (rc == 0)
        return 0;
    if (rc == UNKNOWN_NAME) {
        struct arena arena = {0};
        size_t length = strcspn(rest, "/");
        const char *better = suggest(node, arena_strndup(&arena, rest, length), &arena);
        if (better)
            error_set(err, ENOENT, "%s: there is no such file or folder; the nearest is %.*s%s%s", path,
                      (int)(rest - path), path, better, rest + length);
        else
            error_set(err, ENOENT,
                      "%s: there is no such file or folder; `ckptfs ls` lists the tensors, and with --tree any folder",
                      path);
        arena_free(&arena);
    }
    node_release(node);
    return -1;
}
