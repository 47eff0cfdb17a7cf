/* Shared by the commands that go through the steps of a run, and by those that write a page. */
#pragma once

#include "cli/cli.h"
#include "tree/history.h"

/* Whether the first operand stands for its steps: it is a run, or --all-steps was given. */
bool wants_steps(const struct invocation *call);
/* Finds the steps of the first operand, and takes the other operands as globs. Fails if some glob matches nothing in
 * the first step and in the last. Free the history in either case. */
int open_history(struct invocation *call, struct history *history, struct error *err);

/* Fails if --html names a place in the checkpoint, or a file that is not a page of ours. Call it before the work. */
int check_page_place(const struct invocation *call, const char *checkpoint, struct error *err);
/* Writes the page to the file of --html, and frees it. */
int write_page(const struct invocation *call, struct buffer *page, struct error *err);
