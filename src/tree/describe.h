/* The text files of the tree, which the commands print too. */
#pragma once

#include "base/table.h"
#include "tree/tree.h"

/* Appends the contents of a report or of a value's file. */
void describe_text(const struct node *node, struct buffer *out);
/* Fills a table with the rows of index.tsv for the view and rank that a node is in. With `only_missing` it has just the
 * missing states, and with any glob just the paths that match one. */
void describe_index(const struct node *node, const strings *globs, bool only_missing, struct table *table);
/* info.json. The caller owns it. */
json_t *describe_info(const struct node *node);
