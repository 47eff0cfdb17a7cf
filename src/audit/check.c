#include "audit/check.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <zlib.h>

#include "audit/scan.h"
#include "audit/sweep.h"
#include "base/checked.h"
#include "base/lock.h"
#include "codec/sniff.h"
#include "codec/zip.h"
#include "format/claims.h"
#include "tensor/cast.h"
#include "tensor/stats.h"

struct subject {
    const struct entry *entry;
    const struct piece *piece;
};

/* A zip entry whose bytes are not those that were saved. */
struct bad_bytes {
    struct window window;
    const char *name;
};

struct checker {
    const struct model *model;
    struct progress *progress;
    VEC(struct subject) subjects;
    struct scratch scratch;

    struct lock lock;
    struct findings *findings;
    VEC(struct bad_bytes) bad;
    struct map with_crc; /* the files in which some CRC was compared, by name */
    struct arena arena;
};

static struct finding about(const struct subject *subject, enum severity severity)
{
    const struct file *file = piece_file(subject->piece);
    return (struct finding){severity, subject->entry->path, NULL, file ? file->name : NULL, subject->piece->rank};
}

static struct finding about_file(const struct file *file, enum severity severity)
{
    return (struct finding){severity, .file = file->name, .rank = -1};
}

/* 1 if the entry's bytes do not have its CRC. */
static int check_crc(struct zip *zip, struct zip_entry *entry, char *block, struct packed *packed, struct error *err)
{
    struct window plain;
    if (zip_locate(zip, entry, packed, err) < 0 || (entry->crc && unpack_acquire(packed, &plain, err) < 0))
        return -1;
    if (!entry->crc) /* the writer may leave them out */
        return 0;
    uLong crc = 0;
    int rc = 0;
    for (uint64_t at = 0; rc == 0 && at < plain.length; at += 256 * KiB) {
        size_t length = min_u64(256 * KiB, plain.length - at);
        rc = window_read(plain, at, block, length, err);
        crc = rc == 0 ? crc32(crc, (const Bytef *)block, (uInt)length) : crc;
    }
    unpack_release(plain);
    return rc < 0 ? -1 : crc != entry->crc;
}

/* A bad entry is reported as `finding` says, or, if that names no tensor, kept until its tensors are looked up. */
static void check_zip(struct checker *checker, const struct packed *bytes, struct finding finding, char *block)
{
    struct window plain = {0};
    struct zip zip = {0};
    struct error err;
    struct packed packed;
    bool opened = unpack_acquire(bytes, &plain, &err) == 0 && sniff_content(plain) == CONTENT_ZIP &&
                  zip_open(&zip, plain, &err) == 0;
    for (size_t i = 0; opened && i < zip.entries.count; i++) { /* what does not open has been reported by others */
        int rc = check_crc(&zip, &zip.entries.at[i], block, &packed, &err);
        if (rc < 0)
            findings_add(checker->findings, finding, "%s", err.text);
        else if (rc && finding.path)
            findings_add(checker->findings, finding,
                         "the stored CRC does not match (%s): some bit has changed since it was saved",
                         zip.entries.at[i].name);
        lock_take(&checker->lock);
        if (zip.entries.at[i].crc)
            map_put(&checker->with_crc, bytes->window.file->name, checker);
        if (rc > 0 && !finding.path)
            vec_push(&checker->bad,
                     (struct bad_bytes){packed.window, arena_strdup(&checker->arena, zip.entries.at[i].name)});
        lock_release(&checker->lock);
    }
    zip_close(&zip);
    unpack_release(plain);
}

enum oddity { ODD_NAN, ODD_POSITIVE_INF, ODD_NEGATIVE_INF, ODD_NEGATIVE, ODD_DISAGREES, ODDITIES };

static const char *const ODDITY_NAMES[] = {"NaN", "+Inf", "-Inf", "negative, which a mean of squares cannot be",
                                           "not the same as in another rank's replica"};

struct tally {
    int64_t count[ODDITIES], first[ODDITIES];
};

static void count_oddity(struct tally *tally, enum oddity oddity, int64_t position)
{
    if (tally->count[oddity]++ == 0)
        tally->first[oddity] = position;
}

static void find_oddities(struct tally *tally, const char *block, enum dtype dtype, int64_t first, int64_t count,
                          bool of_squares)
{
    struct stats stats = stats_empty();
    stats_add(&stats, block, dtype, (size_t)count);
    for (int64_t i = 0; (stats_finite(&stats) < count || (of_squares && stats.min < 0)) && i < count; i++) {
        double value;
        cast_to_doubles(&value, block + (size_t)i * dtype_size(dtype), dtype, 1);
        if (!isfinite(value) || (of_squares && value < 0))
            count_oddity(tally,
                         isnan(value)      ? ODD_NAN
                         : isfinite(value) ? ODD_NEGATIVE
                         : value > 0       ? ODD_POSITIVE_INF
                                           : ODD_NEGATIVE_INF,
                         first + i);
    }
}

/* A mask is -Inf, and a quantization observer starts at both. */
bool infinity_is_expected(const struct entry *entry, bool is_positive)
{
    static const char *const observers[] = {"*.min_val", "*.max_val", NULL};
    return entry->role == ROLE_MODEL && (!is_positive || text_matches_any(entry->fqn, observers));
}

static enum severity severity_of(const struct entry *entry, enum oddity oddity)
{
    bool is_infinite = oddity == ODD_POSITIVE_INF || oddity == ODD_NEGATIVE_INF;
    bool expected = entry->role == ROLE_EXTRA ||
                    (is_infinite && infinity_is_expected(entry, oddity == ODD_POSITIVE_INF)) ||
                    (entry->role == ROLE_MODEL && oddity == ODD_DISAGREES && name_is_rank_local(entry->fqn));
    return expected ? PROBLEM_NOTE : PROBLEM_DAMAGE;
}

static int scan_piece(struct checker *checker, const struct subject *subject, struct tensor *part, char *block,
                      struct tally *tally, struct error *err)
{
    const struct piece *piece = subject->piece;
    struct region own = region_whole(part);
    struct region first_copy = region_of_piece(subject->entry->tensor, piece);
    bool of_squares =
        subject->entry->state && (strstr(subject->entry->state, "exp_avg_sq") || text_is(subject->entry->state, "nu"));
    bool is_real = DTYPES[part->dtype].class == CLASS_FLOAT || DTYPES[part->dtype].class == CLASS_COMPLEX;
    size_t size = dtype_size(part->dtype);
    char *other = block + SWEEP_BLOCK_BYTES;
    for (int64_t at = 0, end = shape_count(&part->shape), count; at < end; at += count) {
        if ((count = read_block(&own, at, end, block, checker->progress, err)) < 0)
            return -1;
        if (is_real)
            find_oddities(tally, block, part->dtype, at, count, of_squares);
        if (piece->copy && read_block(&first_copy, at, end, other, NULL, err) > 0 &&
            memcmp(block, other, (size_t)count * size) != 0)
            for (size_t i = 0; i < (size_t)count; i++)
                if (memcmp(block + i * size, other + i * size, size) != 0)
                    count_oddity(tally, ODD_DISAGREES, at + (int64_t)i);
    }
    return 0;
}

static int check_piece(void *context, size_t index, size_t worker, struct error *err)
{
    struct checker *checker = context;
    const struct subject *subject = &checker->subjects.at[index];
    const struct piece *piece = subject->piece;
    const struct tensor *whole = subject->entry->tensor;
    char *block = scratch_for(&checker->scratch, worker, 2);
    struct box box = piece_box(piece, whole->shape.ndim);
    struct arena arena = {0};
    struct tensor part;
    struct tally tally = {0};
    int64_t at[MAX_AXES];
    tensor_of_piece(&part, &arena, whole, piece);
    if (scan_piece(checker, subject, &part, block, &tally, err) < 0) {
        struct finding finding = about(subject, PROBLEM_DAMAGE);
        box_locate(&box, piece->flat_start, at);
        struct shape_text element = ints_text(at, box.ndim);
        finding.element = element.text;
        findings_add(checker->findings, finding, "%s", err->text);
    } else if (piece->source.kind == SOURCE_ITEM) {
        check_zip(checker, &(struct packed){piece->source.window, piece->source.packing, piece->source.most},
                  about(subject, PROBLEM_DAMAGE), block);
    }
    for (int oddity = 0; oddity < ODDITIES; oddity++) {
        if (!tally.count[oddity])
            continue;
        struct finding finding = about(subject, severity_of(subject->entry, (enum oddity)oddity));
        box_locate(&box, piece->flat_start + tally.first[oddity], at);
        struct shape_text element = ints_text(at, box.ndim);
        finding.element = element.text;
        findings_add(checker->findings, finding, "%" PRId64 " %s %s", tally.count[oddity],
                     tally.count[oddity] == 1 ? "element is" : "elements, from this one on, are", ODDITY_NAMES[oddity]);
    }
    tensor_release(&part);
    arena_free(&arena);
    return 0;
}

/* safetensors has no checksum, so this is all that can be said of one that a crash left unfinished. */
static void check_tail(struct checker *checker, struct file *file, char *block)
{
    enum { TAIL_BYTES = 4096 };
    struct window whole = window_whole(file);
    struct error err;
    if (whole.length > TAIL_BYTES && window_read(whole, whole.length - TAIL_BYTES, block, TAIL_BYTES, &err) == 0 &&
        !*block && memcmp(block, block + 1, TAIL_BYTES - 1) == 0)
        findings_add(checker->findings, about_file(file, PROBLEM_NOTE),
                     "ends in zeros; unless its last tensor is zero, its copy or save did not finish");
}

static int check_file(void *context, size_t index, size_t worker, struct error *unused)
{
    (void)unused;
    struct checker *checker = context;
    const struct provenance *from = checker->model->from;
    char *block = scratch_for(&checker->scratch, worker, 2);
    if (index >= from->files->files.count) {
        const struct flat_key *key = &provenance_keys(from)->at[index - from->files->files.count];
        if (key->bytes.window.file)
            check_zip(checker, &key->bytes,
                      (struct finding){PROBLEM_DAMAGE, key->key, NULL, key->bytes.window.file->name, -1}, block);
        return 0;
    }
    struct file *file = from->files->files.at[index];
    if (text_has_suffix(file->name, ".safetensors"))
        check_tail(checker, file, block);
    else if (!text_has_suffix(file->name, ".distcp"))
        check_zip(checker, &(struct packed){window_whole(file)}, about_file(file, PROBLEM_DAMAGE), block);
    return 0;
}

static void blame_bad_bytes(struct checker *checker)
{
    struct map named = {0};
    vec_each (bad, &checker->bad)
        map_put_in(&named, bad->window.file, arena_format(&checker->arena, "%" PRIu64, bad->window.offset), bad);
    for (size_t i = 0; checker->bad.count && i < checker->subjects.count; i++) {
        const struct subject *subject = &checker->subjects.at[i];
        char offset[24];
        snprintf(offset, sizeof offset, "%" PRIu64,
                 piece_file(subject->piece) ? subject->piece->source.window.offset : 0);
        struct bad_bytes *bad = map_get_in(&named, piece_file(subject->piece), offset);
        if (bad) {
            findings_add(
                checker->findings, about(subject, PROBLEM_DAMAGE),
                "the stored CRC does not match (%s): some bit of the storage that holds it has changed since it was "
                "saved",
                bad->name);
            bad->window.length = 0;
        }
    }
    vec_each (bad, &checker->bad)
        if (bad->window.length)
            findings_add(checker->findings, about_file(bad->window.file, PROBLEM_DAMAGE),
                         "the stored CRC does not match (%s): some bit has changed since it was saved", bad->name);
    map_free(&named);
}

static void list_subjects(struct checker *checker)
{
    struct map seen = {0};
    struct error err;
    entry_list entries = {0};
    model_entries(checker->model, &entries);
    /* A weight that stands for a master shares its tensor, which is then checked as the state. */
    vec_each (each, &entries) {
        const struct entry *entry = *each;
        if (!entry->tensor || entry->is_master || map_get_in(&seen, entry->tensor, ""))
            continue;
        map_put_in(&seen, entry->tensor, "", entry);
        if (tensor_pieces(entry->tensor, &err) < 0)
            findings_add(checker->findings, (struct finding){PROBLEM_DAMAGE, entry->path, .rank = -1}, "%s", err.text);
        vec_each (piece, &entry->tensor->pieces) {
            int64_t count = piece_count(piece, entry->tensor->shape.ndim);
            checker->progress->total += (uint64_t)count * dtype_size(entry->tensor->dtype);
            if (count)
                vec_push(&checker->subjects, (struct subject){entry, piece});
        }
    }
    map_free(&seen);
    vec_free(&entries);
}

struct known_problems {
    struct checker *checker;
    struct map damaged_paths; /* The tensors for which the scan has reported damage. */
};

static void add_known_problem(void *context, const struct problem *problem)
{
    struct known_problems *known = context;
    struct checker *checker = known->checker;
    if (problem->kind == PROBLEM_UNREADABLE && map_get(&known->damaged_paths, problem->path))
        return;
    const struct file *file =
        problem->file ? map_get(&checker->model->from->files->files_by_name, problem->file) : NULL;
    struct finding finding = {
        .severity = problem->severity,
        .path = problem->path,
        .file = file ? problem->file : NULL,
        .rank = -1,
    };
    if (problem->file && !file) /* The file column names only files that the checkpoint uses. */
        findings_add(checker->findings, finding, "%s: %s", problem->file, problem->text);
    else
        findings_add(checker->findings, finding, "%s", problem->text);
}

/* Adds what indexing found, unless the scan has said the same with more detail. */
static void add_known_problems(struct checker *checker)
{
    struct known_problems known = {.checker = checker};
    vec_each (finding, &checker->findings->list)
        if (finding->path && finding->severity == PROBLEM_DAMAGE)
            map_put(&known.damaged_paths, finding->path, checker);
    problems_each(checker->model->from->problems, add_known_problem, &known);
    map_free(&known.damaged_paths);
}

static void record_coverage(const struct checker *checker, struct coverage *coverage)
{
    struct map listed = {0};
    vec_each (subject, &checker->subjects) {
        const struct file *file = piece_file(subject->piece);
        const struct tensor *tensor = subject->entry->tensor;
        coverage->tensors += subject == checker->subjects.at || subject->entry != subject[-1].entry;
        coverage->bytes += (uint64_t)piece_count(subject->piece, tensor->shape.ndim) * dtype_size(tensor->dtype);
        if (!file || map_get(&checker->with_crc, file->name) || map_get(&listed, file->name))
            continue;
        map_put(&listed, file->name, file);
        vec_push(&coverage->files_without_crc, file->name);
    }
    coverage->files_with_crc = checker->with_crc.count;
    map_free(&listed);
}

void check_contents(const struct model *model, struct findings *findings, struct coverage *coverage,
                    struct progress *progress)
{
    struct checker checker = {.model = model, .progress = progress, .findings = findings};
    struct error unused;
    lock_init(&checker.lock, LOCK_FINDINGS);
    list_subjects(&checker);
    storage_for(checker.subjects.count, check_piece, &checker, &unused);
    storage_for(model->from->files->files.count + model->from->keys.count, check_file, &checker, &unused);
    blame_bad_bytes(&checker);
    add_known_problems(&checker);
    record_coverage(&checker, coverage);
    map_free(&checker.with_crc);
    arena_free(&checker.arena);
    vec_free(&checker.subjects);
    vec_free(&checker.bad);
    scratch_free(&checker.scratch);
    lock_destroy(&checker.lock);
}
