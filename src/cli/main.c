#include <malloc.h>
#include <signal.h>
#include <sqlite3.h>
#include <stdio.h>
#include <unistd.h>

#include "base/checked.h"
#include "base/nearest.h"
#include "cli/cli.h"
#include "store/nearby.h"

static const struct command *const COMMANDS[] = {
    &COMMAND_CONVERT, &COMMAND_MERGE,  &COMMAND_MOUNT,    &COMMAND_UNMOUNT, &COMMAND_INFO,   &COMMAND_LS,
    &COMMAND_CAT,     &COMMAND_EXPORT, &COMMAND_PRIME,    &COMMAND_EDIT,    &COMMAND_STATUS, &COMMAND_REVERT,
    &COMMAND_STATS,   &COMMAND_CHECK,  &COMMAND_TIMELINE, &COMMAND_DIFF,    &COMMAND_SUM,
};

static void describe_program(struct buffer *out)
{
    buffer_puts(out,
                "ckptfs shows a sharded training checkpoint as files: one for each parameter and optimizer state.\n\n"
                "Usage: ckptfs COMMAND [OPTION...] OPERAND...\n\nCommands:\n");
    for (size_t i = 0; i < COUNT_OF(COMMANDS); i++)
        buffer_printf(out, "  %s %-*s %s\n", COMMANDS[i]->name, 22 - (int)strlen(COMMANDS[i]->name),
                      COMMANDS[i]->operands, COMMANDS[i]->summary);
    buffer_puts(out, "\nOnly mount needs FUSE. `ckptfs COMMAND --help` has a command's options and an example.\n"
                     "`ckptfs help views` lists the terms of a view.\n"
                     "Exit status: 0; 1 when check, timeline or diff finds something; 2 for any failure.\n");
}

static void describe_command(const struct command *command, struct buffer *out)
{
    buffer_printf(out, "Usage: ckptfs %s [OPTION...] %s\n\n%s\n\nExample:\n  %s\n", command->name, command->operands,
                  command->details, command->example);
    if (command->takes) {
        buffer_puts(out, "\nOptions:\n");
        options_describe(command->takes, out);
    }
    if (command != &COMMAND_UNMOUNT) {
        buffer_puts(out, "\nOptions of every command:\n");
        options_describe(0, out);
    }
}

static void describe_views(struct buffer *out)
{
    buffer_puts(out, "A view shows a checkpoint with another sharding, dtype, selection or naming. It is views/SPEC in "
                     "a mount, and\n"
                     "--as SPEC to a command. A SPEC is terms joined by commas.\n\nTerms:\n");
    for (size_t i = 0; spec_term(i); i++) {
        const struct term *term = spec_term(i);
        buffer_printf(out, "  %s%c%-*s %s\n", term->name, term->value ? '=' : ' ', 18 - (int)strlen(term->name),
                      term->value ? term->value : "", term->help);
    }
    buffer_puts(out, "\nExample:\n  ckptfs export run/step-1000 views/dtype=bfloat16,weights=master/export/hf out\n");
}

static const struct command *find_command(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(COMMANDS); i++)
        if (text_is(COMMANDS[i]->name, text_is(name, "umount") ? "unmount" : name))
            return COMMANDS[i];
    return NULL;
}

static int unknown_command(const char *name, struct error *err)
{
    struct nearest nearest = {name};
    for (size_t i = 0; i < COUNT_OF(COMMANDS); i++)
        nearest_consider(&nearest, COMMANDS[i]->name);
    if (nearest.best)
        return fail(err, EINVAL, "there is no command '%s'; the nearest is '%s'", name, nearest.best);
    return fail(err, EINVAL, "there is no command '%s'; `ckptfs --help` lists them", name);
}

static int run_command(struct invocation *call, int count, char **words, struct error *err)
{
    const struct command *command = call->command;
    struct buffer text = {0};
    if (options_parse(call, count, words, err) < 0)
        return -1;
    if (call->help) {
        describe_command(command, &text);
        return print(&text, err);
    }
    if (call->operands.count < command->least || call->operands.count > command->most)
        return fail(err, EINVAL, "usage: ckptfs %s %s; see `ckptfs %s --help`", command->name, command->operands,
                    command->name);
    if (!(command->takes & TAKES_MOUNT)) {
        nearby_enable();
        index_keep_memory();
    }
    return command->run(call, err);
}

/* The completions call `ckptfs --complete KIND WORD COMMAND [EARLIER WORD...]`. The last of those may be an option that
 * still lacks its value. */
static int complete_line(struct invocation *call, int count, char **words, struct error *err)
{
    if (count < 3 || !(call->command = find_command(words[2])))
        return fail(err, EINVAL, "--complete is for the shells' completions");
    options_parse(call, count - 3, words + 3, err);
    return complete_word(call, words[0], words[1], err);
}

static int dispatch(struct invocation *call, int count, char **words, struct error *err)
{
    struct buffer text = {0};
    struct stat status;
    const char *first = words[0];
    bool wants_help = text_is(first, "help") || text_is(first, "--help") || text_is(first, "-h");
    if (count == 0) {
        describe_program(&text);
        fputs(buffer_text(&text), stderr);
        buffer_free(&text);
        return EXIT_TROUBLE;
    }
    if (wants_help || text_is(first, "--version")) {
        bool is_topic = wants_help && count > 1 && text_is(words[1], "views");
        if (wants_help && count > 1 && !is_topic && !find_command(words[1]))
            return unknown_command(words[1], err);
        if (is_topic)
            describe_views(&text);
        else if (wants_help && count > 1)
            describe_command(find_command(words[1]), &text);
        else if (wants_help)
            describe_program(&text);
        else
            buffer_printf(&text, "ckptfs %s (libfuse %s)\n", CKPTFS_VERSION, mount_library_version());
        return print(&text, err);
    }
    if (text_is(first, "--complete"))
        return complete_line(call, count - 1, words + 1, err);
    if ((call->command = find_command(first)))
        return run_command(call, count - 1, words + 1, err);
    if (*first == '-')
        return fail(err, EINVAL, "the command comes before its options, as in `ckptfs ls %s ...`", first);
    call->command = &COMMAND_MOUNT; /* fstab gives no command. */
    return count > 1 && (strchr(first, '/') || stat(first, &status) == 0) ? run_command(call, count, words, err)
                                                                          : unknown_command(first, err);
}

struct command_line {
    int count;
    char **words;
};

static int run_command_line(void *context, struct error *err)
{
    const struct command_line *line = context;
    struct invocation call = {0};
    int rc = dispatch(&call, line->count, line->words, err);
    invocation_free(&call);
    if (rc < 0)
        say("%s", err->text);
    return rc < 0 ? EXIT_TROUBLE : rc;
}

int main(int count, char **words)
{
    struct error err;
    json_set_alloc_funcs(xmalloc, free);
    signal(SIGXFSZ, SIG_IGN); /* A write past `ulimit -f` then fails as on a full disk. */
    /* Read buffers come and go by the megabyte; keep them from being mapped and zeroed each time. */
    mallopt(M_MMAP_THRESHOLD, 4 << 20);
    mallopt(M_TRIM_THRESHOLD, 8 << 20);
    mallopt(M_ARENA_MAX, 2);
    sqlite3_config(SQLITE_CONFIG_MEMSTATUS, 0); /* Its count of memory takes a lock at each allocation. */
    int status = memory_guard(run_command_line, &(struct command_line){.count = count - 1, .words = words + 1}, &err);
    if (status != OUT_OF_MEMORY)
        return status;
    fprintf(stderr, "ckptfs: %s\n", err.text); /* Unlike say(), this needs no memory. */
    _exit(EXIT_TROUBLE);                       /* Threads that were reading ahead may still be running. */
}
