#include "cli/runs.h"

#include <fcntl.h>
#include <unistd.h>

#include "store/disk.h"
#include "timeline/page.h"

bool wants_steps(const struct invocation *call)
{
    return call->all_steps || path_is_run(call->operands.at[0]);
}

/* Returns 1 if the step cannot be opened, which is reported when its turn comes. */
static int check_step(struct invocation *call, const struct history_step *step, struct error *err)
{
    struct node root, view = {0};
    struct error unopened;
    if (history_open(step, &call->settings, NULL, &root, &unopened) < 0)
        return 1;
    int rc = call->as && node_view(&root, call->as, &view, err) < 0
                 ? fail_in(err, "--as %s", call->as)
                 : glob_set_check(&call->globs, node_model(call->as ? &view : &root), NULL, err);
    node_release(&view);
    history_close(&root);
    return rc;
}

int open_history(struct invocation *call, struct history *history, struct error *err)
{
    *history = (struct history){0};
    if (prepare_to_open(call, call->operands.at[0], err) < 0 ||
        history_find(history, call->operands.at[0], &call->settings, err) < 0)
        return -1;
    if (!select_operands(call, 1)->typed.count && !call->as)
        return 0;
    int last = 1, first = 1;
    for (size_t i = history->steps.count; last > 0 && i-- > 0;)
        last = check_step(call, &history->steps.at[i], err);
    for (size_t i = 0; last < 0 && first > 0 && i < history->steps.count; i++)
        first = check_step(call, &history->steps.at[i], err);
    return last < 0 && first != 0 ? -1 : 0;
}

static bool starts_as_page(const char *path)
{
    char start[sizeof PAGE_START] = "";
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    bool does = fd >= 0 && read(fd, start, sizeof start - 1) >= 0 && text_is(start, PAGE_START);
    if (fd >= 0)
        close(fd);
    return does;
}

int check_page_place(const struct invocation *call, const char *checkpoint, struct error *err)
{
    struct stat status;
    char *page = path_resolve(call->html), *folder = path_parent(page), *source = path_resolve(checkpoint);
    bool exists = stat(call->html, &status) == 0;
    int rc = 0;
    if (path_is_within(page, source))
        rc = fail(err, EINVAL, "%s: is inside the checkpoint, which is never changed; choose a place outside it",
                  call->html);
    else if (exists &&
             (S_ISDIR(status.st_mode) || (S_ISREG(status.st_mode) && status.st_size && !starts_as_page(call->html))))
        rc = fail(err, EEXIST, "%s: already exists, and is no page that ckptfs wrote; name another file", call->html);
    else if (access(exists ? call->html : folder, W_OK) < 0)
        rc = fail_errno(err, "--html %s", call->html);
    free(page);
    free(folder);
    free(source);
    return rc;
}

int write_page(const struct invocation *call, struct buffer *page, struct error *err)
{
    int fd = open(call->html, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    int rc = fd < 0 ? fail_errno(err, "--html %s", call->html)
                    : disk_write(fd, page->data, page->length, -1, call->html, err);
    if (fd >= 0 && close(fd) < 0 && rc == 0)
        rc = fail_errno(err, "--html %s", call->html);
    buffer_free(page);
    return rc;
}
