/* Starting, replacing and ending programs. */
#include "preload/preload.h"

#include <paths.h>
#include <sched.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "preload/redirect.h"
#include "preload/rewriting.h"
#include "preload/scan.h"
#include "rstream/base/fault.h"
#include "rstream/base/sys.h"

EXPORT const struct engine fabsock_engine_1 = { ENGINE_CALLS(ENGINE_ENTRY) };

extern struct hook hooked_execve;

/* A second copy of the library, or one that was loaded after libc, has its constructor run but gets no calls. */
static bool serves_process(void)
{
	return !redirect_is_wanted || hooked_execve.original;
}

__attribute__((constructor)) static void start(void)
{
	guard_sees_handlers = true;
	bool sees_every_call = redirect_finish();

	scan_note_start();
	engine_start();
	if (table_open && serves_process())
		fault_install(REAL(sigaction));
	if (!sees_every_call)
		process_hand_back(REASON_DIRECT, STREAMS_FOR_GOOD);
	else if (serves_process())
		lending_adopt_inherited(environ);
	if (settings.rewrite && table_open && sees_every_call && serves_process())
		rewriting_start();
}

HOOK(__attribute__((noreturn)) void, _exit, int status)
{
	process_exit();
	NEXT(_exit)(status);
	__builtin_unreachable();
}

HOOK(__attribute__((noreturn)) void, _Exit, int status)
{
	hook__exit(status);
}

HOOK(__attribute__((noreturn)) void, quick_exit, int status)
{
	process_exit();
	NEXT(quick_exit)(status);
	__builtin_unreachable();
}

static int exec_launcher(const struct start_request *request, const char *launcher, char *const environment[])
{
	return REAL_AS(typeof(hook_execve), "execve")(launcher, request->arguments, environment);
}

/* An exec that succeeds does not return. */
#define OR_LAUNCHER(path, searched, call)                                                                              \
	(rewriting_launch(&(struct start_request){ path, searched, arguments, environment, exec_launcher, NULL }), call)

#define EXEC(call, ...)                                                                                                \
	({                                                                                                             \
		struct borrower successor = { __VA_ARGS__, .environment = environment };                               \
		process_exec(&successor);                                                                              \
		int failed = WITH_PROGRAMS_SIGNALS(call);                                                              \
		process_exec_failed(&successor);                                                                       \
		failed;                                                                                                \
	})

HOOK(int, execve, const char *path, char *const arguments[], char *const environment[])
{
	return EXEC(OR_LAUNCHER(path, false, NEXT(execve)(path, arguments, environment)), path);
}

HOOK(int, execveat, int folder, const char *path, char *const arguments[], char *const environment[], int flags)
{
	return EXEC(NEXT(execveat)(folder, path, arguments, environment, flags), NULL);
}

HOOK(int, fexecve, int fd, char *const arguments[], char *const environment[])
{
	return EXEC(NEXT(fexecve)(fd, arguments, environment), NULL);
}

HOOK(int, execvpe, const char *name, char *const arguments[], char *const environment[])
{
	return EXEC(OR_LAUNCHER(name, true, NEXT(execvpe)(name, arguments, environment)), name, .searched = true);
}

HOOK(int, execv, const char *path, char *const arguments[])
{
	return hook_execve(path, arguments, environ);
}

HOOK(int, execvp, const char *name, char *const arguments[])
{
	return hook_execvpe(name, arguments, environ);
}

static int exec_list(typeof(hook_execve) *exec, const char *path, const char *first, va_list rest,
		     bool with_environment)
{
	size_t count = 1;
	va_list counting;

	va_copy(counting, rest);
	for (const char *next = first; next; next = va_arg(counting, const char *))
		count++;
	va_end(counting);

	char *arguments[count];

	arguments[0] = (char *)first;
	for (size_t i = 1; i < count; i++)
		arguments[i] = va_arg(rest, char *);
	return exec(path, arguments, with_environment ? va_arg(rest, char **) : environ);
}

#define EXEC_LIST_HOOK(name, exec, with_environment)                                                                   \
	HOOK(int, name, const char *path, const char *first, ...)                                                      \
	{                                                                                                              \
		va_list rest;                                                                                          \
		va_start(rest, first);                                                                                 \
		int failed = exec_list(exec, path, first, rest, with_environment);                                     \
		va_end(rest);                                                                                          \
		return failed;                                                                                         \
	}

EXEC_LIST_HOOK(execl, hook_execve, false)
EXEC_LIST_HOOK(execle, hook_execve, true)
EXEC_LIST_HOOK(execlp, hook_execvpe, false)

/* A list of file actions is opaque, so the descriptors that it copies are noted as they are added. */
static struct {
	const void *_Atomic actions;
	_Atomic int fd;
} copied[64];

HOOK(int, posix_spawn_file_actions_adddup2, posix_spawn_file_actions_t *actions, int fd, int target)
{
	process_pin_descriptor(fd, REASON_EXEC);
	for (size_t i = 0; i < ARRAY_LENGTH(copied); i++) {
		if (atomic_compare_exchange_strong(&copied[i].actions, &(const void *){ NULL }, actions)) {
			copied[i].fd = fd;
			break;
		}
	}
	return NEXT(posix_spawn_file_actions_adddup2)(actions, fd, target);
}

HOOK(int, posix_spawn_file_actions_destroy, posix_spawn_file_actions_t *actions)
{
	for (size_t i = 0; i < ARRAY_LENGTH(copied); i++)
		if (copied[i].actions == actions)
			copied[i].actions = NULL;
	return NEXT(posix_spawn_file_actions_destroy)(actions);
}

static void before_spawn(const posix_spawn_file_actions_t *actions, struct borrower *borrower)
{
	for (size_t i = 0; actions && i < ARRAY_LENGTH(copied); i++)
		if (copied[i].actions == actions)
			process_pin_descriptor(copied[i].fd, REASON_EXEC);
	lending_before_spawn(borrower);
}

struct spawn {
	int (*start)(int *, const char *, const posix_spawn_file_actions_t *, const posix_spawnattr_t *, char *const[],
		     char *const[]);
	int *child;
	const posix_spawn_file_actions_t *actions;
	const posix_spawnattr_t *attributes;
};

static int spawn_file(const struct start_request *request, const char *path, char *const environment[])
{
	const struct spawn *spawn = request->context;

	return spawn->start(spawn->child, path, spawn->actions, spawn->attributes, request->arguments, environment);
}

static int spawn_program(const struct start_request *request)
{
	const struct spawn *spawn = request->context;
	struct borrower borrower = { request->path, request->searched, .environment = request->environment };

	before_spawn(spawn->actions, &borrower);

	int error = WITH_PROGRAMS_SIGNALS(
		rewriting_launch(request) ? 0 : spawn_file(request, request->path, request->environment));

	if (error)
		lending_cancel(&borrower);
	return error < 0 ? ENOSYS : error;
}

/* These return an error number, also where glibc is older than 2.39 and lacks the last two. */
#define SPAWN_HOOK(name, in_path)                                                                                      \
	HOOK(int, name, int *child, const char *path, const posix_spawn_file_actions_t *actions,                       \
	     const posix_spawnattr_t *attributes, char *const arguments[], char *const environment[])                  \
	{                                                                                                              \
		struct spawn spawn = { NEXT(name), child, actions, attributes };                                       \
		return spawn_program(                                                                                  \
			&(struct start_request){ path, in_path, arguments, environment, spawn_file, &spawn });         \
	}

SPAWN_HOOK(posix_spawn, false)
SPAWN_HOOK(posix_spawnp, true)
SPAWN_HOOK(pidfd_spawn, false)
SPAWN_HOOK(pidfd_spawnp, true)

HOOK(int, system, const char *command)
{
	lending_before_spawn(&(struct borrower){ _PATH_BSHELL, .environment = environ });
	return WITH_PROGRAMS_SIGNALS(NEXT(system)(command));
}

HOOK(int, daemon, int keep_folder, int keep_descriptors)
{
	process_daemonize(true);
	int result = NEXT(daemon)(keep_folder, keep_descriptors);

	/* It has put /dev/null on these, inside libc. */
	for (int fd = 0; result == 0 && !keep_descriptors && fd <= 2; fd++)
		PROCESS_GUARDED(files_remove_stale(fd));
	process_daemonize(false);
	return result;
}

HOOK(pid_t, _Fork, void)
{
	process_before_fork();
	pid_t child = NEXT(_Fork)();

	if (child)
		process_after_fork_in_parent();
	else
		process_after_fork_in_child();
	return child;
}

/* A child made this way runs no fork handler, and may share or lose anything; so nothing is left for it to break. */
HOOK(int, clone, int (*function)(void *), void *stack, int flags, void *argument, ...)
{
	va_list rest;

	va_start(rest, argument);
	void *parent_id = va_arg(rest, void *), *storage = va_arg(rest, void *), *child_id = va_arg(rest, void *);

	va_end(rest);
	if (!(flags & CLONE_VFORK && flags & CLONE_VM))
		process_hand_back(REASON_SHARED, STREAMS_FOR_GOOD);
	return NEXT(clone)(function, stack, flags, argument, parent_id, storage, child_id);
}
