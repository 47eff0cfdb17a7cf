/* Turns what torch.save wrote into claims on items. Containers are opened as far as they hold tensors or an
 * optimizer's state; whatever else there is stays one value. */
#pragma once

#include "codec/pickle_json.h"
#include "codec/pickle_walk.h"
#include "codec/torchsave.h"
#include "format/saved.h"

struct unfolder {
    struct saved *saved;
    struct torchsave *save;
    int rank;
    struct pickle_walk walk;
};

void unfolder_begin(struct unfolder *unfolder, struct saved *saved, struct torchsave *save, int rank);
void unfolder_end(struct unfolder *unfolder);
int unfold(struct unfolder *unfolder, struct value value, struct item *item, struct error *err);
/* Unfolds each member of a dict but those named in a NULL-ended list. */
int unfold_except(struct unfolder *unfolder, struct value dict, const char *const *skipped, struct item *item,
                  struct error *err);

/* The next four are for the files that unfold one kind of object. `depth` counts the containers around the value. */
int unfold_at(struct unfolder *unfolder, struct value value, struct item *item, int depth, struct error *err);
int unfold_child(struct unfolder *unfolder, struct value value, struct item *parent, const char *name, int depth,
                 struct error *err);
bool unfolder_holds_tensor(struct unfolder *unfolder, struct value value, int depth);
/* Records an error about one tensor as the loss of its item alone. Fails only if the error is past a limit. */
int unfolder_note_loss(struct unfolder *unfolder, struct item *item, struct error *err);

/* Is given each file in turn; a failure counts as the loss of that file. */
typedef int torch_file_user(void *context, size_t index, struct unfolder *unfolder, struct error *err);

struct torch_file {
    struct packed bytes;
    int rank;
    bool lost; /* some or all of it could not be read; the reason has been noted */
    bool used; /* its pickle was read through, so that all its keys are known */
};

/* Opens the files several at a time, and hands them over in order. Fails only past a limit. */
int unfold_each(struct saved *saved, struct torch_file *files, size_t count, torch_file_user *use, void *context,
                struct error *err);
struct torch_file torch_file_of(struct file *file, int rank);
