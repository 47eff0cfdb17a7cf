#include "codec/sniff.h"

#include "base/checked.h"
#include "base/limits.h"
#include "base/text.h"
#include "codec/tar.h"

enum { HEAD_BYTES = 64, TAIL_BYTES = 64 };

static const char LEGACY_MAGIC[] = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
static const char LEGACY_MAGIC_AS_TEXT[] = "L119547037146038801333356L\n";

/* Protocols 0 and 1 have no mark of their own. These are how they start a dict, a list or an object. */
static const char *const OLD_PICKLE_STARTS[] = {"(dp0\n", "(dp1\n",      "(lp0\n",         "(lp1\n", "}q",
                                                "]q",     "ccopy_reg\n", "ccollections\n", "cnumpy."};

static const struct {
    const char *start, *explanation;
} ACCIDENTS[] = {
    {"version https://git-lfs", "is a Git LFS pointer, not the data; run `git lfs pull`"},
    {"/annex/objects/", "is a git-annex pointer, not the data; run `git annex get`"},
    {"<!doctype", "is an HTML page, probably a server's error; download it again"},
    {"<html", "is an HTML page, probably a server's error; download it again"},
    {"<?xml", "is an XML page, probably a server's error; download it again"},
    {"<error", "is an XML page, probably a server's error; download it again"},
    {"{\"error", "is a server's error message; download it again"},
    {"entry not found", "is a server's error message; download it again"},
    {"\x1f\x8b", "is compressed with gzip; unpack it first"},
};

/* JSON may start with white space, and there may be more of that than the head holds. */
static bool is_safetensors(const char *head)
{
    size_t start = 8 + strspn(head + 8, " \t\r\n");
    return load_le(head, 8) < 4 * GiB && (start == HEAD_BYTES || head[start] == '{');
}

enum content sniff_content(struct window window)
{
    char head[HEAD_BYTES + 1] = "";
    struct error ignored;
    if (window_read(window, 0, head, min_u64(window.length, HEAD_BYTES), &ignored) < 0)
        return CONTENT_OTHER;
    if (is_safetensors(head))
        return CONTENT_SAFETENSORS;
    if (memcmp(head, "PK\3\4", 4) == 0)
        return CONTENT_ZIP;
    if (head[0] == '\x80' && head[1] >= 2 && head[1] <= 5)
        return memmem(head, 24, LEGACY_MAGIC, sizeof LEGACY_MAGIC - 1) ? CONTENT_LEGACY_TORCH : CONTENT_PICKLE;
    if (text_after(head, LEGACY_MAGIC_AS_TEXT))
        return CONTENT_LEGACY_TORCH;
    if (tar_is(window))
        return CONTENT_TAR;
    for (size_t i = 0; i < COUNT_OF(OLD_PICKLE_STARTS); i++)
        if (text_after(head, OLD_PICKLE_STARTS[i]))
            return CONTENT_PICKLE;
    return CONTENT_OTHER;
}

int sniff_explain(struct window window, struct error *err)
{
    static const char zeros[TAIL_BYTES];
    const char *name = window.file->name;
    char head[HEAD_BYTES + 1] = "", tail[TAIL_BYTES];
    size_t last = min_u64(window.length, sizeof tail);
    if (err->code == PAST_LIMIT || window_read(window, 0, head, min_u64(window.length, HEAD_BYTES), err) < 0 ||
        window_read(window, window.length - last, tail, last, err) < 0)
        return -1;
    if (window.length == 0)
        return fail_file(err, EIO, name, "is empty, as an interrupted save or copy leaves it; restore it from a copy");
    const char *text = head + strspn(head, " \t\r\n\xef\xbb\xbf");
    for (size_t i = 0; i < COUNT_OF(ACCIDENTS); i++)
        if (strncasecmp(text, ACCIDENTS[i].start, strlen(ACCIDENTS[i].start)) == 0)
            return fail_file(err, EIO, name, "%s", ACCIDENTS[i].explanation);
    if (memcmp(tail, zeros, last) == 0 && !tar_is(window)) /* Every tar ends in zeros. */
        return fail_file(err, EIO, name,
                         "ends in zeros, as a crash or an unfinished copy leaves it; restore it from a copy");
    return -1;
}
