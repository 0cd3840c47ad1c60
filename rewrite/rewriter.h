/* The interface of the module that rewrites system call sites. docs/rewriting.md describes the method. */
#pragma once

#include <link.h>
#include <signal.h>

#include "rstream/base/guard.h"
#include "rstream/base/reason.h"

#define REWRITER_SYMBOL "fabsock_rewriter_1"

/* The registers of a system call. Its result replaces the number. */
struct site_call {
	long number;
	long arguments[6];
};

/* What the preload does for the module. None of these changes errno. */
struct rewriter_host {
	/* Makes the call as syscall() would. False if that needs nothing but the kernel, and the site should make it.
	 */
	bool (*serve)(struct site_call *call);
	/* sigaction behind the guard, with `real` in place of libc's. */
	int (*sigaction)(int number, const struct sigaction *wanted, struct sigaction *old, sigaction_function *real);
	bool (*in_vfork_child)(void);
};

struct rewriter {
	void (*start)(const struct rewriter_host *host);
	/*
	 * Rewrites all the sites of an object that concern descriptors, or none and says why. No thread may be running
	 * its code. Only the program itself may be Go, and its runtime must not have started.
	 */
	enum reason (*rewrite)(const struct dl_phdr_info *object, bool is_program);
	/* The same for a static Go program that the launcher has mapped from this file. The descriptor is kept. */
	enum reason (*rewrite_launched)(const struct dl_phdr_info *program, int fd, const char *path);
};

/* Inside the module. */
extern const struct rewriter_host *rewriter_host;
