/*
 * A private environment for libfabric and the libraries under it, in the module libfabsock_environment.so.
 *
 * They need settings that the program must not see, and they read and write variables on our thread while the program
 * may be in setenv. So their calls of getenv and its family are redirected, and `environ` is neither read nor changed.
 * Interposing those names would not do: a program may define them itself, and the r* library interposes nothing.
 * Their clocks are redirected too, to the kernel's, in case the program fakes the time.
 */
#pragma once

#include <link.h>
#include <stdbool.h>

#define ENVIRONMENT_MODULE "libfabsock_environment.so"
#define ENVIRONMENT_SYMBOL "fabsock_environment"

struct environment_ops {
	/*
	 * `variables` are NAME=VALUE strings, one after another, ended by an empty one, and must last. A call for which
	 * `is_our_call` is false is the program's own use of these libraries, and gets the program's environment.
	 */
	void (*start)(const char *variables, bool (*is_our_call)(void));
	/* Redirects the library that a handle from dlopen names. */
	void (*adopt)(void *handle);
	/*
	 * For the constructor of a module linked with -z initfirst: redirects what was loaded along with the module
	 * that holds `address`, before the constructors of those libraries run.
	 */
	void (*adopt_dependencies)(const void *address);
};
