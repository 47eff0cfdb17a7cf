/* Writes protocol 2, the only one that torch.load(weights_only=True) takes. No text from a file can become an opcode:
 * strings are counted, and a class whose name could end a line is refused. */
#pragma once

#include "base/buffer.h"
#include "base/shape.h"
#include "codec/pickle.h"
#include "codec/pickle_opcodes.h"

void pickle_begin(struct buffer *out);
void pickle_op(struct buffer *out, enum opcode op);
void pickle_int(struct buffer *out, int64_t number);
void pickle_float(struct buffer *out, double number);
void pickle_string(struct buffer *out, const char *text);
/* Both names must be literals of this program. */
void pickle_global(struct buffer *out, const char *module, const char *name);
void pickle_int_tuple(struct buffer *out, const int64_t *numbers, int count);
/* Stores the top value under a number below 256, and pushes it again. */
void pickle_remember(struct buffer *out, uint8_t slot);
void pickle_recall(struct buffer *out, uint8_t slot);

/* Pairs written between the two go into a new dict. */
void pickle_open_dict(struct buffer *out);
void pickle_close_dict(struct buffer *out);

/* Who will load the pickle. */
enum unpickler {
    UNPICKLER_WEIGHTS_ONLY, /* torch.load(weights_only=True) of any release from 2.6 on */
    /* The same, in a process that has made the optimizer, whose library has then allowed the classes of its states. */
    UNPICKLER_OF_OPTIMIZER,
    UNPICKLER_FREE, /* Python's own */
};

/* Returns NULL if pickle_value can write the value for that unpickler. Otherwise it returns a few words, such as the
 * name of a class, which are static or borrowed from the heap. NumPy scalars are no obstacle: for weights_only they are
 * written as Python numbers. */
const char *value_obstacle(struct value value, enum unpickler unpickler);

typedef void reference_visitor(void *context, const char *path);
/* Visits each reference in the value once, however often it is shared. */
void value_each_reference(struct value value, reference_visitor *visit, void *context);
/* Appends a value that has no obstacle, keeping its classes, sharing and cycles. `write_reference` appends to `out` the
 * one value that a reference stands for, and may call pickle_value again; it may be NULL if there is no reference. */
void pickle_value(struct buffer *out, struct value value, enum unpickler unpickler, reference_visitor *write_reference,
                  void *context);
