/* What writing to the tree means. Every refusal is noted in problems.txt as well as returned. */
#pragma once

#include "tree/tree.h"

/* Whether a write to this file could be stored; says why not, but does not note it. */
int node_check_writable(const struct node *node, struct error *err);
/* Whether it is a folder in which a writer may make its temporary file. */
bool node_takes_files(const struct node *node);

/* Resolves a file that is to be written, be it there or missing. */
int edit_target(struct tree *tree, const char *path, struct node *node, struct error *err);
/* A nameless file to collect a write in, near the overlay. Returns the descriptor. */
int edit_open_scratch(const struct node *near, struct error *err);
/* Stores the contents of `fd`, if they are a complete and valid value for the file at `path`. */
int edit_commit(struct tree *tree, const char *path, int fd, struct error *err);

/* Primes the parameter whose folder, or state's file, is at `path`. Anywhere else it does nothing. */
int edit_touch(struct tree *tree, const char *path, struct error *err);
int edit_make_folder(struct tree *tree, const char *path, struct error *err);
int edit_remove(struct tree *tree, const char *path, struct error *err);
/* For a rename of anything but a writer's temporary file. Always fails. */
int edit_refuse_rename(struct tree *tree, const char *path, struct error *err);
