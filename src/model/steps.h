/* How many steps a run has taken, as its optimizer and its trainer count them. */
#pragma once

#include "model/model.h"

/* Reads an entry that is one number, as a tensor or as a plain value. False for NULL and for anything else. */
bool entry_number(const struct entry *entry, double *number);

/* The count of the most stepped parameter, since one without a gradient is not stepped; negative if none has one. */
double model_optimizer_step(const struct model *model);

struct trainer_step {
    const char *path; /* of the extra that has the count; NULL if no known trainer has left one */
    double count;
    double skipped; /* those among them that a loss scaler has kept from the optimizer */
};

struct trainer_step model_trainer_step(const struct model *model);
