/* What the shells' completions offer where that depends on a checkpoint or on a table of the program. */
#include <ctype.h>

#include "base/checked.h"
#include "cli/cli.h"
#include "tree/history.h"

struct completion {
    struct invocation *call;
    const char *word;
    struct buffer lines;
};

/* Offers the first `kept` bytes of the word, followed by the two texts. A name with a control character is not offered.
 */
static void offer(struct completion *completion, size_t kept, const char *name, const char *ending)
{
    const char *line = arena_format(&completion->call->arena, "%.*s%s%s", (int)kept, completion->word, name, ending);
    struct buffer shown = {0};
    text_escape(&shown, line, "");
    if (text_after(line, completion->word) && text_is(buffer_text(&shown), line))
        buffer_printf(&completion->lines, "%s\n", line);
    buffer_free(&shown);
}

/* The spec starts at byte `start` of the word. */
static void offer_terms(struct completion *completion, size_t start)
{
    size_t kept = (size_t)(text_last(completion->word + start, ',') - completion->word);
    for (size_t i = 0; spec_term(i); i++) {
        const struct term *term = spec_term(i);
        const char *value = term->value && islower((unsigned char)*term->value) ? term->value : "";
        offer(completion, kept, term->name, term->value ? arena_format(&completion->call->arena, "=%s", value) : "");
    }
}

static void offer_files(struct completion *completion)
{
    struct invocation *call = completion->call;
    size_t kept = (size_t)(text_last(completion->word, '/') - completion->word);
    struct error ignored;
    struct node folder = {0};
    children list = {0};
    struct tree *tree = open_tree(call, call->operands.at[0], &ignored);
    if (tree && open_path(call, tree, arena_strndup(&call->arena, completion->word, kept), &folder, &ignored) == 0)
        node_list(&folder, &call->arena, &list);
    /* An export is usually wanted whole, so it gets no slash. */
    vec_each (child, &list)
        offer(completion, kept, child->name, child->type == NODE_FILE || folder.kind == KIND_EXPORTS ? "" : "/");
    if (folder.kind == KIND_VIEWS)
        offer_terms(completion, kept);
    vec_free(&list);
    node_release(&folder);
    tree_free(tree);
}

/* A run offers those of its last step. */
static void offer_tensors(struct completion *completion)
{
    struct invocation *call = completion->call;
    const char *path = call->operands.at[0];
    struct history history = {0};
    struct opened opened;
    struct error ignored;
    entry_list entries = {0};
    if (path_is_run(path) && prepare_to_open(call, path, &ignored) == 0 &&
        history_find(&history, path, &call->settings, &ignored) == 0)
        path = history.steps.at[history.steps.count - 1].path;
    if (open_checkpoint(call, path, &opened, &ignored) == 0)
        model_entries(opened.model, &entries);
    vec_each (entry, &entries)
        if ((*entry)->tensor)
            offer(completion, 0, (*entry)->path, "");
    vec_free(&entries);
    close_checkpoint(&opened);
    history_free(&history);
}

int complete_word(struct invocation *call, const char *kind, const char *word, struct error *err)
{
    struct completion completion = {.call = call, .word = word};
    if (text_is(kind, "SPEC"))
        offer_terms(&completion, 0);
    else if (text_is(kind, "PATH") && call->operands.count)
        offer_files(&completion);
    else if (text_is(kind, "GLOB") && call->operands.count)
        (call->tree ? offer_files : offer_tensors)(&completion);
    return print(&completion.lines, err);
}
