/* What the parts of the fabsock command share. */
#pragma once

#include <getopt.h>
#include <limits.h>

#include "rstream/base/common.h"

enum { EXIT_USAGE = 2 };

/* The commit that this was built from, or "". tools/write-commit makes it. */
extern const char build_commit[];

/* argv[0] is the part's name. Each returns the exit status. */
int survey_main(int argc, char **argv);
int run_main(int argc, char **argv);
int status_main(int argc, char **argv);
int metrics_main(int argc, char **argv);
int switch_main(int argc, char **argv);
int doctor_main(int argc, char **argv);
int bench_main(int argc, char **argv);

/* Prints "fabsock PART: message" on stderr. */
void complain(const char *format, ...) __attribute__((format(printf, 1, 2)));
__attribute__((noreturn)) void fail(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* getopt_long that answers 'h' with the usage and exits on a bad option. `letters` begins with ":" or "+:". */
int next_option(int argc, char **argv, const char *letters, const struct option *options, const char *usage);
/* Exits on a bad setting. */
void load_settings(void);

/* reallocarray that exits when memory runs out. */
void *resize(void *items, size_t count, size_t size);

/* Writes "812 B" or "1.50 GB", and returns `text`. */
enum { AMOUNT_SIZE = 24 };
const char *amount(double bytes, char text[AMOUNT_SIZE]);

/* Finds libfabsock-preload.so, beside the command, in the build tree or where it was installed. */
bool find_preload(char path[PATH_MAX]);
/* Adds it to LD_PRELOAD, or exits. */
void use_preload(void);
