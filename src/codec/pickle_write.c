#include "codec/pickle_write.h"

#include "base/checked.h"
#include "base/text.h"

void pickle_op(struct buffer *out, enum opcode op)
{
    buffer_char(out, (char)op);
}

static void op_with(struct buffer *out, enum opcode op, uint64_t operand, size_t size)
{
    pickle_op(out, op);
    buffer_le(out, operand, size);
}

void pickle_begin(struct buffer *out)
{
    op_with(out, OP_PROTO, 2, 1);
}

void pickle_int(struct buffer *out, int64_t number)
{
    if (number >= 0 && number <= UINT8_MAX) {
        op_with(out, OP_BININT1, (uint64_t)number, 1);
    } else if (number >= INT32_MIN && number <= INT32_MAX) {
        op_with(out, OP_BININT, (uint64_t)number, 4);
    } else {
        op_with(out, OP_LONG1, sizeof number, 1);
        buffer_le(out, (uint64_t)number, sizeof number);
    }
}

void pickle_float(struct buffer *out, double number)
{
    op_with(out, OP_BINFLOAT, __builtin_bswap64(load_le(&number, sizeof number)), sizeof number);
}

void pickle_string(struct buffer *out, const char *text)
{
    op_with(out, OP_BINUNICODE, strlen(text), 4);
    buffer_puts(out, text);
}

void pickle_global(struct buffer *out, const char *module, const char *name)
{
    pickle_op(out, OP_GLOBAL);
    buffer_puts(out, module);
    buffer_char(out, '\n');
    buffer_puts(out, name);
    buffer_char(out, '\n');
}

void pickle_int_tuple(struct buffer *out, const int64_t *numbers, int count)
{
    pickle_op(out, OP_MARK);
    for (int i = 0; i < count; i++)
        pickle_int(out, numbers[i]);
    pickle_op(out, OP_TUPLE);
}

void pickle_remember(struct buffer *out, uint8_t slot)
{
    op_with(out, OP_BINPUT, slot, 1);
}

void pickle_recall(struct buffer *out, uint8_t slot)
{
    op_with(out, OP_BINGET, slot, 1);
}

void pickle_open_dict(struct buffer *out)
{
    pickle_op(out, OP_EMPTY_DICT);
    pickle_op(out, OP_MARK);
}

void pickle_close_dict(struct buffer *out)
{
    pickle_op(out, OP_SETITEMS);
}
