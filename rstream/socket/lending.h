/*
 * Sockets that cross an exec. A process lends its inheritable sockets to a program that it starts, and may leave the
 * kernel with them again once the ledger shows that all who had them have let go. The borrower stays on the kernel.
 * Called outside the guard; errno is kept.
 */
#pragma once

#include <limits.h>

#include "rstream/socket/table.h"

/* A program that is about to start. */
struct borrower {
	const char *path; /* NULL if it is unknown */
	bool searched; /* for in PATH */
	char *const *environment;

	/* Zero at first. */
	bool in_place; /* it replaces this process's program */
	bool asked;
	uint64_t key, loan;
};

/* What execvp will give the kernel for a name without a slash. */
bool lending_search_path(const char *name, char found[PATH_MAX]);

/* Before posix_spawn and its like, and before an exec: hands back every socket that the program would inherit. */
void lending_before_spawn(struct borrower *borrower);
void lending_before_exec(struct borrower *borrower);
/* The program did not start. */
void lending_cancel(struct borrower *borrower);

/* As a program starts, and only if the library sees all its calls: enters the connections that it has inherited. */
void lending_adopt_inherited(char *const *environment);
