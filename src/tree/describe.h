/* The text files of the tree, which the commands print too. */
#pragma once

#include "base/table.h"
#include "tree/tree.h"

/* Appends the contents of a report or of a value's file. */
void describe_text(const struct node *node, struct buffer *out);
/* index.tsv for the view and rank that a node is in. The first starts the table and lists its entries in order: with
 * `only_missing` just the missing states, and with any glob just the paths that match one. The second adds the rows of
 * one entry, so that a long table can be printed as it grows. */
void describe_index_begin(const struct node *node, const strings *globs, bool only_missing, entry_list *listed,
                          struct table *table);
void describe_index_add(const struct node *node, const struct entry *entry, struct table *table);
/* info.json. The caller owns it. */
json_t *describe_info(const struct node *node);
