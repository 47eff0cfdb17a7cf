/* libckptfs reads a training checkpoint in the caller's process, as the tree that `ckptfs mount` would show.
 * Build with `pkg-config --cflags --libs ckptfs`.
 *
 * A function that fails returns NULL or -1, and fills `error` unless that is NULL. None prints or exits.
 * Any thread may use any handle at the same time, and so may a child after fork(), which waits for the calls that are
 * running. Handles may be closed in any order: tensors and files keep their checkpoint open. */
#ifndef CKPTFS_H
#define CKPTFS_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CKPTFS_EXPORT __attribute__((visibility("default")))

struct ckptfs_checkpoint;
struct ckptfs_tensor;
struct ckptfs_file;

struct ckptfs_error {
    int code;           /* An errno value. */
    char message[1024]; /* What the program would print: the file, the cause and the next step. */
};

/* The release, as "major.minor.patch". */
CKPTFS_EXPORT const char *ckptfs_version(void);

/* Opens one checkpoint, with what its overlay holds now. `view` is a spec such as "dtype=bfloat16", and becomes the top
 * of the tree. `options` is a list that ends in NULL, of reading options without their dashes, such as "names=FILE" or
 * "no-overlay"; "inexact", "prime" and "step=N" are taken too. Either may be NULL. */
CKPTFS_EXPORT struct ckptfs_checkpoint *ckptfs_open(const char *path, const char *view, const char *const *options,
                                                    struct ckptfs_error *error);
/* This and the other functions that release something ignore NULL. */
CKPTFS_EXPORT void ckptfs_close(struct ckptfs_checkpoint *checkpoint);

/* Lists the names in a folder of the tree, or with a NULL folder the paths of all tensors, in natural order. The list
 * ends in NULL, and one ckptfs_free() releases it with its strings. */
CKPTFS_EXPORT char **ckptfs_list(struct ckptfs_checkpoint *checkpoint, const char *folder, struct ckptfs_error *error);
CKPTFS_EXPORT void ckptfs_free(void *memory);

/* The path has no suffix, as in "optim/norm.weight/exp_avg". Nothing is read yet. The code is ENOENT if there is no
 * such tensor. */
CKPTFS_EXPORT struct ckptfs_tensor *ckptfs_tensor_open(struct ckptfs_checkpoint *checkpoint, const char *path,
                                                       struct ckptfs_error *error);
CKPTFS_EXPORT void ckptfs_tensor_close(struct ckptfs_tensor *tensor);
/* The name that torch has for the dtype, such as "bfloat16". */
CKPTFS_EXPORT const char *ckptfs_tensor_dtype(const struct ckptfs_tensor *tensor);
CKPTFS_EXPORT size_t ckptfs_tensor_element_size(const struct ckptfs_tensor *tensor);
CKPTFS_EXPORT int ckptfs_tensor_ndim(const struct ckptfs_tensor *tensor);
/* It lives as long as the tensor. */
CKPTFS_EXPORT const int64_t *ckptfs_tensor_shape(const struct ckptfs_tensor *tensor);

/* A block of a tensor, and the memory that it goes to. Each array has a number for each axis, and counts elements. */
struct ckptfs_box {
    const struct ckptfs_tensor *tensor;
    const int64_t *start;   /* NULL is the origin. */
    const int64_t *size;    /* How many indices to take. NULL takes them up to the end. */
    const int64_t *step;    /* From one index to the next, at least 1. NULL is 1. */
    void *data;             /* Where the first element goes, in the tensor's dtype. It need not be aligned. */
    const int64_t *strides; /* Of that memory, in which no two elements may overlap. NULL is C order. */
};

/* Reads the boxes on all cores, straight into their memory. After a failure that memory holds nothing of use. */
CKPTFS_EXPORT int ckptfs_read(const struct ckptfs_box *list, size_t count, struct ckptfs_error *error);

/* Opens any file of the tree, such as "index.tsv" or "export/state.pt". An export that is refused fails here, and what
 * one lacks is added to "problems.txt". */
CKPTFS_EXPORT struct ckptfs_file *ckptfs_file_open(struct ckptfs_checkpoint *checkpoint, const char *path,
                                                   struct ckptfs_error *error);
CKPTFS_EXPORT void ckptfs_file_close(struct ckptfs_file *file);
CKPTFS_EXPORT uint64_t ckptfs_file_size(const struct ckptfs_file *file);
/* Returns how many bytes it has read, which is less than `length` only at the end of the file. */
CKPTFS_EXPORT int64_t ckptfs_file_read(const struct ckptfs_file *file, uint64_t offset, void *data, size_t length,
                                       struct ckptfs_error *error);

#ifdef __cplusplus
}
#endif

#endif
