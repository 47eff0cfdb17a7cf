#include "store/decoder.h"

#include <inttypes.h>
#include <zlib.h>
#include <zstd.h>
#include <zstd_errors.h>

#include "base/checked.h"

enum { LEAST_INPUT = 4096, MOST_INPUT = ZSTD_BLOCKSIZE_MAX + 64, DEFLATE_MEMORY = 48 << 10 };

/* No input is kept between calls. What the library has not taken is read again, and zstd says how much it will take. */
struct decoder {
    struct packed packed;
    uint64_t consumed, position;
    size_t wanted; /* The input that the next step should get. */
    bool has_ended;
    ZSTD_DStream *zstd;
    z_stream deflate;
    uint8_t latin1_lead; /* The first byte of a character whose second has not come yet. */
};

struct decoder *decoder_new(const struct packed *packed)
{
    struct decoder *decoder = xcalloc(1, sizeof *decoder);
    decoder->packed = *packed;
    decoder->wanted = MOST_INPUT;
    bool is_zstd = packed->packing == PACKING_ZSTD || packed->packing == PACKING_ZSTD_CHUNK;
    if (is_zstd ? !(decoder->zstd = ZSTD_createDStream()) : inflateInit2(&decoder->deflate, -MAX_WBITS) != Z_OK) {
        free(decoder);
        out_of_memory();
    }
    return decoder;
}

void decoder_free(struct decoder *decoder)
{
    if (!decoder)
        return;
    ZSTD_freeDStream(decoder->zstd);
    inflateEnd(&decoder->deflate);
    free(decoder);
}

/* Each of these three steps returns 1 at the end of the stream, 0 if there is more, and -1 for damage. */

static int step_latin1(struct decoder *decoder, ZSTD_inBuffer *in, ZSTD_outBuffer *out)
{
    const uint8_t *from = in->src;
    uint8_t *to = out->dst, lead = decoder->latin1_lead;
    size_t count = out->pos, i = 0;
    for (size_t end = in->size, room = out->size; i < end && count < room; i++) {
        uint8_t byte = from[i];
        bool leads = byte >> 1 == 0xc2 >> 1;
        if (lead ? byte >> 6 != 2 : byte >= 0x80 && !leads)
            return -1;
        to[count] = (uint8_t)(lead ? lead << 6 | (byte & 0x3f) : byte);
        count += !leads;
        lead = leads ? byte : 0;
    }
    decoder->latin1_lead = lead;
    in->pos = i;
    out->pos = count;
    return decoder->consumed + i == decoder->packed.window.length && !lead;
}

static int step_zstd(struct decoder *decoder, ZSTD_inBuffer *in, ZSTD_outBuffer *out)
{
    size_t hint = ZSTD_decompressStream(decoder->zstd, out, in);
    if (ZSTD_getErrorCode(hint) == ZSTD_error_memory_allocation)
        out_of_memory();
    if (ZSTD_isError(hint))
        return -1;
    decoder->wanted = hint < LEAST_INPUT ? LEAST_INPUT : min_u64(hint, MOST_INPUT);
    return hint == 0 && decoder->consumed + in->pos == decoder->packed.window.length;
}

static int step_deflate(struct decoder *decoder, ZSTD_inBuffer *in, ZSTD_outBuffer *out)
{
    z_stream *stream = &decoder->deflate;
    stream->next_in = (Bytef *)in->src;
    stream->avail_in = (uInt)in->size;
    stream->next_out = (Bytef *)out->dst + out->pos;
    stream->avail_out = (uInt)(out->size - out->pos);
    int rc = inflate(stream, Z_NO_FLUSH);
    if (rc == Z_MEM_ERROR)
        out_of_memory();
    in->pos = in->size - stream->avail_in;
    out->pos = out->size - stream->avail_out;
    return rc == Z_STREAM_END ? 1 : rc == Z_OK || rc == Z_BUF_ERROR ? 0 : -1;
}

static int fail_damaged(const struct decoder *decoder, struct error *err)
{
    const struct window *window = &decoder->packed.window;
    error_set_file(err, EIO, window->file->name, "the compressed data at byte %" PRIu64 " is damaged", window->offset);
    return DECODER_DAMAGED;
}

static int fill(struct decoder *decoder, char *input, ZSTD_outBuffer *out, struct error *err)
{
    struct window window = decoder->packed.window;
    while (!decoder->has_ended && out->pos < out->size) {
        ZSTD_inBuffer in = {.src = input, .size = min_u64(decoder->wanted, window.length - decoder->consumed)};
        if (window_read(window, decoder->consumed, input, in.size, err) < 0)
            return -1;
        size_t before = out->pos;
        int state = decoder->zstd                               ? step_zstd(decoder, &in, out)
                    : decoder->packed.packing == PACKING_LATIN1 ? step_latin1(decoder, &in, out)
                                                                : step_deflate(decoder, &in, out);
        if (state < 0 || (state == 0 && in.pos == 0 && out->pos == before))
            return fail_damaged(decoder, err);
        decoder->consumed += in.pos;
        decoder->position += out->pos - before;
        decoder->has_ended = state == 1;
    }
    return 0;
}

static int check_size(struct decoder *decoder, char *input, struct error *err)
{
    const struct packed *packed = &decoder->packed;
    char spare;
    int rc = decoder->position == packed->most ? fill(decoder, input, &(ZSTD_outBuffer){&spare, 1, 0}, err) : 0;
    if (rc < 0)
        return rc;
    if (decoder->position > packed->most) {
        error_set_file(err, EIO, packed->window.file->name,
                       "the data at byte %" PRIu64 " unpacks past its limit of %" PRIu64 " bytes",
                       packed->window.offset, packed->most);
        return DECODER_DAMAGED;
    }
    bool is_short = decoder->has_ended && packed->packing == PACKING_ZSTD_CHUNK && decoder->position < packed->most;
    return is_short ? fail_damaged(decoder, err) : 0;
}

int decoder_read(struct decoder *decoder, void *bytes, size_t capacity, size_t *length, struct error *err)
{
    char *input = xmalloc(min_u64(MOST_INPUT, decoder->packed.window.length) + 1);
    ZSTD_outBuffer out = {.dst = bytes, .size = min_u64(capacity, decoder->packed.most - decoder->position)};
    int rc = fill(decoder, input, &out, err);
    if (rc == 0)
        rc = check_size(decoder, input, err);
    free(input);
    *length = out.pos;
    return rc;
}

uint64_t decoder_position(const struct decoder *decoder)
{
    return decoder->position;
}

bool decoder_has_ended(const struct decoder *decoder)
{
    return decoder->has_ended;
}

size_t decoder_memory(const struct decoder *decoder)
{
    return sizeof *decoder + (decoder->zstd ? ZSTD_sizeof_DStream(decoder->zstd) : DEFLATE_MEMORY);
}

bool zstd_lacks_checksum(struct window window)
{
    enum { HAS_CHECKSUM = 4 };
    uint8_t header[5];
    return window_read(window, 0, header, sizeof header, &(struct error){0}) == 0 &&
           load_le(header, 4) == ZSTD_MAGICNUMBER && !(header[4] & HAS_CHECKSUM);
}
