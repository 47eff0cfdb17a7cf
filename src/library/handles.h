/* What the files of the library share. This header is private to src/library. */
#pragma once

#include "library/private.h"
#include "tree/tree.h"

struct ckptfs_checkpoint {
    atomic_size_t references; /* The opener has one, and so has each tensor and file. */
    struct settings settings;
    bool primes;
    int64_t step;
    struct tree *tree;
    struct node top; /* the folder of the view */
    struct export_options dcp_options;
    _Atomic(struct export *) dcp; /* planned when it is first needed */
};

struct ckptfs_tensor {
    struct ckptfs_checkpoint *checkpoint;
    struct node node; /* keeps the tensor's view alive */
    const char *path;
    struct tensor *tensor;
    struct arena arena;
};

struct ckptfs_file {
    struct ckptfs_checkpoint *checkpoint;
    struct node node;
    char *path;
    struct vfile *contents;
};

/* A call's arguments and its result. Each function uses the fields that it needs. */
struct request {
    struct ckptfs_checkpoint *checkpoint;
    const struct ckptfs_tensor *tensor;
    const char *path, *view;
    const char *const *words;
    int64_t number;
    void *result;
};

/* call.c: every public function that does more than read a field runs through this. Returns 0 or -1. */
int library_call(int (*function)(void *context, struct error *err), void *context, struct ckptfs_error *error);
/* The same for a function that takes a request. Returns its result, or NULL. */
void *library_request(int (*function)(void *request, struct error *err), struct request request,
                      struct ckptfs_error *error);

/* checkpoint.c. The second is for use within a call. */
struct ckptfs_checkpoint *handle_hold(struct ckptfs_checkpoint *checkpoint);
void handle_drop(struct ckptfs_checkpoint *checkpoint);

/* tensor.c and file.c. Each holds the checkpoint, and copies the node and the path. The caller sets what is read. */
struct ckptfs_tensor *tensor_handle_new(struct ckptfs_checkpoint *checkpoint, const struct node *node,
                                        const char *path) NEVER_NULL;
struct ckptfs_file *file_handle_new(struct ckptfs_checkpoint *checkpoint, const struct node *node,
                                    const char *path) NEVER_NULL;

/* One thread reads this much at a time: enough to hide the cost of a task, and little enough to share the work evenly.
 */
enum { TASK_BYTES = 4 << 20 };
