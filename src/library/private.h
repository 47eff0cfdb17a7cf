/* What the Python package calls besides ckptfs.h. It ships with its own copy of the library, so these may change in any
 * release, and this header is not installed. JSON is returned as text, which ckptfs_free() releases. */
#pragma once

#include "library/ckptfs.h"

/* The rows of `ckptfs stats --json` for a list of globs that ends in NULL. Fails if a tensor cannot be read. */
CKPTFS_EXPORT char *ckptfs_private_stats(struct ckptfs_checkpoint *checkpoint, const char *const *globs,
                                         struct ckptfs_error *error);

/* The tensor as its .npy file has it, which is widened where NumPy lacks its dtype. */
CKPTFS_EXPORT struct ckptfs_tensor *ckptfs_private_for_numpy(const struct ckptfs_tensor *tensor,
                                                             struct ckptfs_error *error);

/* The keys of export/dcp that a rank would load, as a list of [number, key, steps, is_tensor]. Fails if that export is
 * absent or refused, and adds what it lacks to problems.txt. */
CKPTFS_EXPORT char *ckptfs_private_dcp_keys(struct ckptfs_checkpoint *checkpoint, int64_t rank,
                                            struct ckptfs_error *error);
/* These take a number from that list. A key that is no tensor is a file for torch.load. */
CKPTFS_EXPORT struct ckptfs_tensor *ckptfs_private_dcp_tensor(struct ckptfs_checkpoint *checkpoint, size_t number,
                                                              struct ckptfs_error *error);
CKPTFS_EXPORT struct ckptfs_file *ckptfs_private_dcp_file(struct ckptfs_checkpoint *checkpoint, size_t number,
                                                          struct ckptfs_error *error);
