/* Says what is wrong with a checkpoint, and where. The model must be the saved one, with its missing states listed. */
#pragma once

#include "audit/findings.h"
#include "base/threads.h"
#include "model/model.h"

/* What a check has looked at, and what it could not. */
struct coverage {
    size_t tensors, masters;
    uint64_t bytes;
    size_t files_with_crc;
    strings files_without_crc; /* whose tensors have no checksum; the caller frees the list */
};

/* check.c: whether an infinity of this sign is no fault in the entry, as in a mask. */
bool infinity_is_expected(const struct entry *entry, bool is_positive);
/* check.c: reads all that was saved, piece by piece. */
void check_contents(const struct model *model, struct findings *findings, struct coverage *coverage,
                    struct progress *progress);
/* training.c: compares every master with its weight, and the optimizer's steps with the trainer's. */
void check_training(const struct model *model, struct findings *findings, struct coverage *coverage,
                    struct progress *progress);
/* training.c: finds the parts that a trainer needs in order to resume, and that are absent. */
void check_resumable(const struct model *model, struct findings *findings);
