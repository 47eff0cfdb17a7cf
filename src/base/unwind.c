#include "base/unwind.h"

#include <assert.h>
#include <setjmp.h>
#include <stdlib.h>

enum { MOST_ENTRIES = 64 };

/* An entry without an undo is a guard, and its thing is the place to jump to. */
struct unwind_entry {
    void (*undo)(void *);
    void *thing;
};

static _Thread_local struct {
    struct unwind_entry at[MOST_ENTRIES];
    size_t count;
} stack;

void unwind_push(void (*undo)(void *), void *thing)
{
    assert(stack.count < MOST_ENTRIES);
    stack.at[stack.count++] = (struct unwind_entry){.undo = undo, .thing = thing};
}

void unwind_pop(void (*undo)(void *), void *thing)
{
    size_t after = stack.count;
    while (after > 0 && (stack.at[after - 1].undo != undo || stack.at[after - 1].thing != thing))
        after--;
    assert(after > 0);
    for (; after < stack.count; after++)
        stack.at[after - 1] = stack.at[after];
    stack.count--;
}

int memory_guard(int (*function)(void *, struct error *), void *context, struct error *err)
{
    jmp_buf place;
    if (setjmp(place)) {
        error_set(err, ENOMEM, "out of memory; raise the memory limit (ulimit -v) or use a larger machine");
        return OUT_OF_MEMORY;
    }
    unwind_push(NULL, &place);
    int rc = function(context, err);
    unwind_pop(NULL, &place);
    return rc;
}

bool memory_is_guarded(void)
{
    return stack.count > 0;
}

void out_of_memory(void)
{
    while (stack.count) {
        struct unwind_entry entry = stack.at[--stack.count];
        if (!entry.undo)
            longjmp(*(jmp_buf *)entry.thing, 1);
        entry.undo(entry.thing);
    }
    abort();
}
