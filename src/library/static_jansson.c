/* Debian builds its static Jansson for programs, so it reaches `stdin` in a way that a shared library cannot. It only
 * compares a stream with it, in a function that ckptfs never calls. With --wrap=stdin, it reaches this instead. */
#include <stdio.h>

__attribute__((used)) FILE *__wrap_stdin;
