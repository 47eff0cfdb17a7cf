/* What a mount needs to know about a tree and its nodes. With these, nothing above src/tree reads a field of a
 * checkpoint, or any field of a node but `type`, `form`, `step` and `tree`. All are safe from any thread. Whatever is
 * borrowed from a node is valid while that node is held. */
#pragma once

#include "tensor/digest.h"
#include "tree/tree.h"

/* The resolved path of the checkpoint or the run. It lives as long as the tree. */
const char *tree_path(const struct tree *tree);
/* Whether the top is a folder of steps, rather than one checkpoint. */
bool tree_is_run(const struct tree *tree);
/* The number of lines in problems.txt at the top of the tree. It is 0 for a run. */
size_t tree_problem_count(const struct tree *tree);
/* The folder that holds the overlay, which need not exist yet. It is NULL if there is no home folder. */
const char *tree_overlay_folder(const struct tree *tree, struct arena *arena);
/* Appends the paths that the tree uses besides the checkpoint: its index, its overlay, --like and --hf-assets. */
void tree_other_paths(const struct tree *tree, struct arena *arena, strings *paths);
/* Appends the absolute path of every file and folder that the checkpoint is read from. A run has none. */
void tree_sources(const struct tree *tree, struct arena *arena, strings *paths);

/* The same as tree_sources, for the checkpoint that a node lies in. */
void node_sources(const struct node *node, struct arena *arena, strings *paths);
/* Appends the absolute paths of the files that an export reads besides those of tree_sources, such as a tokenizer.
 * The export's folder and all of its files give the same list. Any other node gives none. */
void node_side_files(const struct node *node, struct arena *arena, strings *paths);
/* Whether it is a step of a run or lies in one, or is steps/ itself. tree_sources knows nothing of these. */
bool node_is_in_steps(const struct node *node);
/* A number that differs for each opening of a checkpoint, or 0 for a node that lies in none. */
uint64_t node_checkpoint_serial(const struct node *node);
/* Whether the name keeps its meaning, and a file its bytes, under every write that these settings allow. That is so
 * for a saved tensor without --allow-overwrite, and for the folders that are always there. The kernel caches such
 * names, so false is always safe. It is false within a run, whose steps come and go. */
bool node_is_fixed(const struct node *node);
/* The target of a NODE_LINK. */
const char *node_link_target(const struct node *node);

/* The elements that a tensor's file holds, or NULL if the node is not a tensor's file. */
const struct region *node_region(const struct node *node);
/* The three below are for a tensor's file only. */
/* Whether the file lies in a rank's folder. */
bool node_is_in_rank(const struct node *node);
/* The word in the `origin` column of index.tsv, such as "saved" or "primed". */
const char *node_origin(const struct node *node);
/* The digest of the bytes of its .bin form. Unless the index has it, this reads them all. */
int node_digest(const struct node *node, char digest[DIGEST_SIZE], struct error *err);
