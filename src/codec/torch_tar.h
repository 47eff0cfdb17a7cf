/* The tars that hold a checkpoint: torch.save's oldest format, and an archive around one file, such as a .nemo. */
#pragma once

#include "codec/tar.h"
#include "codec/torchsave.h"

bool torch_tar_is_oldest(const struct tar *tar);
/* Fills in the pickle and the tensors of a tar in the oldest format. */
int torch_tar_read_oldest(struct torchsave *save, const struct tar *tar, struct error *err);
/* Finds the one member that holds tensors. Fails, with the advice to unpack the tar, if there is not exactly one. */
int torch_tar_find_checkpoint(const struct tar *tar, const char *name, struct window *member, struct error *err);
/* Whether it is a sound tar that is of neither kind. */
bool torch_tar_needs_unpacking(struct window window);
