/* One running process, as /proc and rstream/base/status.h show it. */
#pragma once

#include <limits.h>
#include <stdio.h>
#include <sys/types.h>

#include "rstream/base/status.h"

enum { PROGRAM_NAME_SIZE = 64, FIELD_SIZE = 256 };

struct held_socket {
	uint64_t inode;
	bool hidden; /* its number lies in the library's range */
};

struct process {
	pid_t pid, parent;
	ino_t namespace; /* of its network */
	char program[PROGRAM_NAME_SIZE]; /* any bytes */
	char library[PATH_MAX];
	bool silent; /* under a seccomp filter of its own */
	bool off, has_service;
	bool context; /* not asked about, and read only to tell what its children have inherited */
	struct held_socket *sockets; /* by inode */
	size_t socket_count;
	struct status_row *rows; /* by inode */
	size_t row_count;

	bool has_facts; /* false if it has no table, and its memory may not be read */
	struct status_facts facts; /* its bytes include the links that are up */
	char inline_object[STATUS_OBJECT_SIZE];
	bool knows_kernel_bytes;
	bool passes_libc_by; /* a census has found that from its files, where the library could not */
	bool predates_totals;
	uint64_t family, locator_address; /* of rstream/base/totals.h; the first is 0 if it has no table */
};

/*
 * Returns 0, or -ESRCH, -EACCES for another user's process, -ENOEXEC for one without the library, or -EPROTO for one
 * with another version's formats. It is to be freed in any case, and has its name and sockets without the library too
 * if `even_plain`.
 */
int process_read(struct process *process, pid_t pid, bool even_plain);
void process_free(struct process *process);
/* The rest of a sentence about a process. */
const char *process_explain(int error);
const char *process_release(const struct process *process);
/* On one printable line; or why they were refused. */
const char *process_settings(const struct process *process, char text[SETTINGS_GIVEN_SIZE]);
bool process_holds(const struct process *process, uint64_t inode);
const struct status_row *process_row(const struct process *process, uint64_t inode);

FILE *process_open(pid_t pid, const char *name);
/* What follows the label in the line of /proc/PID/`name` that begins with it, or "". */
const char *process_field(pid_t pid, const char *name, const char *label, char text[FIELD_SIZE]);
pid_t process_parent(pid_t pid);
/* For a process that could not be read: whether more privileges would have helped. */
bool process_needs_privilege(pid_t pid);

struct pid_list {
	pid_t *pids;
	size_t count;
};

bool pid_list_has(const struct pid_list *list, pid_t pid);
void pid_list_add(struct pid_list *list, pid_t pid);
/* Adds those of an argument, or exits. */
void pid_list_parse(struct pid_list *list, const char *text);
/* Every process but this one. */
struct pid_list pid_list_of_all(void);
