/* What the checks of fabsock doctor share. */
#pragma once

#include <sys/types.h>

/* A NOTE is worth knowing, but stands in the way of nothing that was asked about. */
enum verdict { OK, NOTE, PROBLEM };

/* Both print one line, in which nothing can steer the terminal. */
void say(enum verdict verdict, const char *subject, const char *format, ...) __attribute__((format(printf, 3, 4)));
void mend(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Says why a running process is not accelerated. */
void check_process(pid_t pid);
