/* Uses libckptfs through its public header alone, as a stranger's program would.
 *
 * usage: use-library JOB CKPT VIEW ARGUMENT [OPTION...]
 *   tensors PREFIX   writes each tensor to a numbered file, and prints its path, dtype, shape and file
 *   file PATH        writes a file of the tree to standard output, read in ranges of odd lengths
 *   boxes FOLDER     compares random boxes, read into strided memory, with the .bin files of a folder of the tree
 *   forks FOLDER     does that on several threads, and meanwhile in one forked child after another
 *   misuse PATH      prints why each of some impossible boxes of a matrix is refused */

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "library/ckptfs.h"

enum { MOST_AXES = 16, UNTOUCHED = 0xa5, THREADS = 3, FORKS = 20, PATIENCE_SECONDS = 100 };

static struct ckptfs_checkpoint *checkpoint;
static const char *argument;
static _Thread_local struct ckptfs_error error;

static void require(bool condition, const char *complaint)
{
    if (condition)
        return;
    fprintf(stderr, "%s\n", complaint);
    _exit(2);
}

static size_t size_of(const struct ckptfs_tensor *tensor)
{
    size_t bytes = ckptfs_tensor_element_size(tensor);
    for (int axis = 0; axis < ckptfs_tensor_ndim(tensor); axis++)
        bytes *= (size_t)ckptfs_tensor_shape(tensor)[axis];
    return bytes;
}

static void write_tensors(void)
{
    char **paths = ckptfs_list(checkpoint, NULL, &error), name[32];
    require(paths, error.message);
    for (int i = 0; paths[i]; i++) {
        struct ckptfs_tensor *tensor = ckptfs_tensor_open(checkpoint, paths[i], &error);
        require(tensor, error.message);
        char *data = malloc(size_of(tensor) + 1);
        require(ckptfs_read(&(struct ckptfs_box){.tensor = tensor, .data = data}, 1, &error) == 0, error.message);
        snprintf(name, sizeof name, "%s%d", argument, i);
        FILE *out = fopen(name, "wb");
        require(out && fwrite(data, 1, size_of(tensor), out) == size_of(tensor) && fclose(out) == 0, name);
        printf("%s\t%s\t[", paths[i], ckptfs_tensor_dtype(tensor));
        for (int axis = 0; axis < ckptfs_tensor_ndim(tensor); axis++)
            printf("%s%" PRId64, axis ? "," : "", ckptfs_tensor_shape(tensor)[axis]);
        printf("]\t%s\n", name);
        free(data);
        ckptfs_tensor_close(tensor);
    }
    ckptfs_free(paths);
}

static void write_file(void)
{
    char data[777];
    struct ckptfs_file *file = ckptfs_file_open(checkpoint, argument, &error);
    require(file, error.message);
    ckptfs_close(checkpoint); /* The file must outlive it. */
    checkpoint = NULL;
    uint64_t offset = 0;
    for (int64_t count; (count = ckptfs_file_read(file, offset, data, sizeof data, &error)); offset += (uint64_t)count)
        require(count > 0 && fwrite(data, 1, (size_t)count, stdout) == (size_t)count, error.message);
    require(offset == ckptfs_file_size(file), "the file ends elsewhere than its size says");
    ckptfs_file_close(file);
}

static int64_t below(int64_t limit, unsigned *seed)
{
    return rand_r(seed) % limit;
}

/* The memory has gaps, and its axes are in a rotated order. */
static void check_box(const struct ckptfs_tensor *tensor, const char *whole, unsigned *seed)
{
    int ndim = ckptfs_tensor_ndim(tensor), rotation = (int)below(MOST_AXES, seed);
    const int64_t *shape = ckptfs_tensor_shape(tensor);
    int64_t start[MOST_AXES] = {0}, size[MOST_AXES] = {0}, step[MOST_AXES] = {0}, strides[MOST_AXES] = {0};
    int64_t room = 1 + below(2, seed), count = 1;
    for (int i = 0; i < ndim; i++) {
        int axis = (i + rotation) % ndim;
        start[axis] = shape[axis] ? below(shape[axis], seed) : 0;
        step[axis] = 1 + below(3, seed);
        size[axis] = shape[axis] ? 1 + below((shape[axis] - 1 - start[axis]) / step[axis] + 1, seed) : 0;
        strides[axis] = room;
        room *= size[axis] + 1;
        count *= size[axis];
    }
    size_t width = ckptfs_tensor_element_size(tensor), bytes = (size_t)room * width;
    char *found = memset(malloc(2 * bytes), UNTOUCHED, 2 * bytes), *expected = found + bytes;
    for (int64_t element = 0; element < count; element++) {
        int64_t from = 0, to = 0, rest = element;
        for (int axis = 0; axis < ndim; rest /= size[axis++]) {
            from = from * shape[axis] + start[axis] + rest % size[axis] * step[axis];
            to += rest % size[axis] * strides[axis];
        }
        memcpy(expected + (size_t)to * width, whole + (size_t)from * width, width);
    }
    struct ckptfs_box box = {
        .tensor = tensor, .start = start, .size = size, .step = step, .data = found, .strides = strides};
    require(ckptfs_read(&box, 1, &error) == 0, error.message);
    require(memcmp(found, expected, bytes) == 0, "a box differs from its tensor's file");
    free(found);
}

static int check_boxes(unsigned seed)
{
    char **names = ckptfs_list(checkpoint, argument, &error), path[1024];
    int count = 0;
    require(names, error.message);
    for (; names[count]; count++) {
        int stem = snprintf(path, sizeof path, "%s/%.*s", argument, (int)strlen(names[count]) - 4, names[count]);
        struct ckptfs_tensor *tensor = ckptfs_tensor_open(checkpoint, path, &error);
        snprintf(path + stem, sizeof path - (size_t)stem, ".bin");
        struct ckptfs_file *file = tensor ? ckptfs_file_open(checkpoint, path, &error) : NULL;
        require(file, error.message);
        size_t bytes = size_of(tensor);
        char *whole = malloc(2 * bytes + 1);
        struct ckptfs_box twice[] = {{.tensor = tensor, .data = whole}, {.tensor = tensor, .data = whole + bytes}};
        require(ckptfs_read(twice, 2, &error) == 0, error.message); /* Two boxes bring the pool's threads in. */
        require(ckptfs_file_read(file, 0, whole, bytes + 1, &error) == (int64_t)bytes, path);
        require(memcmp(whole, whole + bytes, bytes) == 0, path);
        for (int i = 0; i < 8; i++)
            check_box(tensor, whole, &seed);
        free(whole);
        ckptfs_file_close(file);
        ckptfs_tensor_close(tensor);
    }
    ckptfs_free(names);
    return count;
}

static void check_boxes_once(void)
{
    printf("%d tensors\n", check_boxes(1));
}

static atomic_bool stopping;

static void *check_until_stopped(void *unused)
{
    static atomic_uint seed;
    while (!stopping)
        check_boxes(seed++);
    return unused;
}

static void check_boxes_in_forks(void)
{
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        require(pthread_create(&threads[i], NULL, check_until_stopped, NULL) == 0, "no thread");
    for (unsigned i = 0; i < FORKS; i++) {
        int status = -1;
        pid_t child = fork();
        if (child == 0) {
            alarm(PATIENCE_SECONDS);
            check_boxes(i);
            ckptfs_close(checkpoint);
            _exit(0);
        }
        require(child > 0 && waitpid(child, &status, 0) == child && status == 0, "a forked child failed or hung");
    }
    stopping = true;
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
}

static void misuse(void)
{
    struct ckptfs_tensor *tensor = ckptfs_tensor_open(checkpoint, argument, &error);
    require(tensor, error.message);
    char *data = malloc(size_of(tensor));
    const int64_t negative[] = {-1, 0}, huge[] = {1, INT64_MAX}, zero[] = {0, 0};
    const struct ckptfs_box list[] = {
        {.data = data},
        {.tensor = tensor},
        {.tensor = tensor, .data = data, .start = negative},
        {.tensor = tensor, .data = data, .start = huge},
        {.tensor = tensor, .data = data, .size = negative},
        {.tensor = tensor, .data = data, .size = huge},
        {.tensor = tensor, .data = data, .step = zero},
        {.tensor = tensor, .data = data, .step = huge, .size = ckptfs_tensor_shape(tensor)},
        {.tensor = tensor, .data = data, .strides = zero},
        {.tensor = tensor, .data = data, .strides = huge},
    };
    for (size_t i = 0; i < sizeof list / sizeof *list; i++) {
        require(ckptfs_read(&list[i], 1, NULL) < 0 && ckptfs_read(&list[i], 1, &error) < 0, "a box was not refused");
        puts(error.message);
    }
    free(data);
    ckptfs_tensor_close(tensor);
}

int main(int count, char **words)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } jobs[] = {{"tensors", write_tensors},
                {"file", write_file},
                {"boxes", check_boxes_once},
                {"forks", check_boxes_in_forks},
                {"misuse", misuse}};
    require(count >= 5, "usage: use-library JOB CKPT VIEW ARGUMENT [OPTION...]");
    argument = words[4];
    checkpoint = ckptfs_open(words[2], words[3], (const char *const *)words + 5, &error);
    require(checkpoint, error.message);
    for (size_t i = 0; i < sizeof jobs / sizeof *jobs; i++) {
        if (strcmp(jobs[i].name, words[1]) == 0) {
            jobs[i].run();
            ckptfs_close(checkpoint);
            return 0;
        }
    }
    require(false, "there is no such job");
}
