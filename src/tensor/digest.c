#include "tensor/digest.h"

#include <inttypes.h>
#include <stdio.h>
#include <xxhash.h>
#ifdef HAVE_XXH_DISPATCH
#include <xxh_x86dispatch.h> /* picks AVX2 at run time */
#endif

#include "base/checked.h"

enum { BLOCK_BYTES = 256 << 10, TAIL_BYTES = 64 << 10, SAMPLE_BYTES = 4096, SAMPLES = 32 };

static void spell(XXH128_hash_t hash, char digest[DIGEST_SIZE])
{
    snprintf(digest, DIGEST_SIZE, "%016" PRIx64 "%016" PRIx64, (uint64_t)hash.high64, (uint64_t)hash.low64);
}

int digest_region(const struct region *region, char digest[DIGEST_SIZE], _Atomic uint64_t *done, struct error *err)
{
    XXH3_state_t *state = XXH3_createState();
    if (!state)
        out_of_memory();
    uint64_t total = region_bytes(region);
    char *block = xmalloc(min_u64(total, BLOCK_BYTES));
    int rc = 0;
    XXH3_128bits_reset(state);
    for (uint64_t at = 0; rc == 0 && at < total; at += BLOCK_BYTES) {
        size_t length = min_u64(BLOCK_BYTES, total - at);
        rc = region_read(region, region->dtype, at, length, block, err);
        XXH3_128bits_update(state, block, rc == 0 ? length : 0);
        if (done)
            *done += length;
    }
    spell(XXH3_128bits_digest(state), digest);
    XXH3_freeState(state);
    free(block);
    return rc;
}

struct sampling {
    const char *root;
    const strings *names;
    XXH128_hash_t *hashes;
};

static int sample_file(void *context, size_t index, size_t worker, struct error *err)
{
    (void)worker;
    struct sampling *sampling = context;
    if (!path_is_confined(sampling->names->at[index]))
        return 0;
    struct file *file = file_new(sampling->root, sampling->names->at[index]);
    struct window window = window_whole(file);
    struct buffer bytes = {0};
    uint64_t tail = window.length <= BLOCK_BYTES ? window.length : TAIL_BYTES, body = window.length - tail;
    buffer_printf(&bytes, "%s %" PRIu64, file->name, window.length);
    int rc = !tail ? 0 : window_read(window, body, buffer_extend(&bytes, tail), tail, err);
    for (uint64_t i = 0; rc == 0 && body && i < SAMPLES; i++)
        rc = window_read(window, body / SAMPLES * i, buffer_extend(&bytes, SAMPLE_BYTES), SAMPLE_BYTES, err);
    sampling->hashes[index] = XXH3_128bits(bytes.data, bytes.length);
    buffer_free(&bytes);
    file_free(file);
    return rc;
}

int digest_fingerprint(const char *root, const strings *names, char digest[DIGEST_SIZE], struct error *err)
{
    struct sampling sampling = {root, names, xcalloc(names->count, sizeof *sampling.hashes)};
    XXH128_hash_t sum = {0, 0};
    int rc = storage_for(names->count, sample_file, &sampling, err);
    for (size_t i = 0; i < names->count; i++) { /* a sum, so that the order of reading does not count */
        sum.low64 += sampling.hashes[i].low64;
        sum.high64 += sampling.hashes[i].high64;
    }
    spell(sum, digest);
    free(sampling.hashes);
    return rc;
}
