/* Writes protocol 2, the only one that torch.load(weights_only=True) takes. Names go in as counted strings, so no
 * name can become an opcode; classes are always literals of this program. */
#pragma once

#include "base/json.h"
#include "base/shape.h"
#include "codec/pickle_opcodes.h"

void pickle_begin(struct buffer *out);
void pickle_op(struct buffer *out, enum opcode op);
void pickle_int(struct buffer *out, int64_t number);
void pickle_string(struct buffer *out, const char *text);
void pickle_global(struct buffer *out, const char *module, const char *name);
void pickle_int_tuple(struct buffer *out, const int64_t *numbers, int count);
/* Stores the top value under a number below 256, and pushes it again. */
void pickle_remember(struct buffer *out, uint8_t slot);
void pickle_recall(struct buffer *out, uint8_t slot);

/* Pairs written between the two go into a new dict. */
void pickle_open_dict(struct buffer *out);
void pickle_close_dict(struct buffer *out);

/* Arrays become tuples if `tuples`, else lists. */
void pickle_json(struct buffer *out, const json_t *value, bool tuples);
