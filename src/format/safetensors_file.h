/* Claims the tensors of one safetensors file, with what its __metadata__ adds to them. */
#pragma once

#include "format/saved.h"

/* `*placed` says whether the file recorded the offsets of its shards. What a short file still holds is claimed
 * even though this fails. */
int claim_safetensors(struct saved *saved, struct part *part, struct file *file, int rank, bool *placed,
                      struct error *err);
