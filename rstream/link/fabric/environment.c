#include "rstream/link/fabric/environment.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/time.h>

#include "rstream/base/clock.h"
#include "rstream/base/common.h"
#include "rstream/link/fabric/imports.h"

/* These win over what the program was started with. A name alone is unset. */
static const char *const required[] = {
	"IPATH_NO_BACKTRACE=1", /* or PSM takes over six signals */
	"HFI_BACKTRACE",
	"PSM3_BACKTRACE",
	"FI_MR_CACHE_MAX_COUNT=0", /* or verbs patches mmap and munmap */
	"FI_MR_CACHE_MONITOR=disabled",
	"RDMAV_FORK_SAFE=1",
	"RDMAV_ALLOW_DISASSOC_DESTROY=1", /* or nothing of a removed device can be closed */
	"FI_EFA_FORK_SAFE=1",
	"CXI_FORK_SAFE=1",
	"FI_FABSOCK_DONTFORK=1",
};

/* These lose to it. tcp's buffers come from malloc, so streams' bytes would stay in core dumps and in children. */
static const char *const defaults[] = {
	"FI_TCP_PREFETCH_RBUF_SIZE=0", /* for receiving */
	"FI_TCP_STAGING_SBUF_SIZE=0", /* for sending */
	"FI_OFI_RXM_MSG_RX_SIZE=128", /* or each endpoint over tcp fills 64 MiB of buffers */
	"FI_UNIVERSE_SIZE=64", /* or ofi_rxm asks verbs for a completion queue that is too large for some devices */
	"FI_EFA_ENABLE_SHM_TRANSFER=0", /* or efa starts the shm provider, which takes over signals */
};

/* What the libraries have set or unset, newest first. Never freed, since getenv's results point into it. */
static struct assignment {
	struct assignment *older;
	char text[];
} * assignments;

static const char *inherited = "";
static bool (*is_our_call)(void);

static bool is_programs_call(void)
{
	return is_our_call && !is_our_call();
}

static bool is_entry_for(const char *entry, const char *name)
{
	size_t length = strcspn(entry, "=");

	return !strncmp(entry, name, length) && !name[length];
}

static const char *find_entry(const char *name)
{
	for (struct assignment *at = __atomic_load_n(&assignments, __ATOMIC_ACQUIRE); at; at = at->older)
		if (is_entry_for(at->text, name))
			return at->text;
	for (size_t i = 0; i < ARRAY_LENGTH(required); i++)
		if (is_entry_for(required[i], name))
			return required[i];
	for (const char *entry = inherited; *entry; entry += strlen(entry) + 1)
		if (is_entry_for(entry, name))
			return entry;
	for (size_t i = 0; i < ARRAY_LENGTH(defaults); i++)
		if (is_entry_for(defaults[i], name))
			return defaults[i];
	return "";
}

static int assign(const char *name, const char *separator, const char *value)
{
	size_t size = strlen(name) + strlen(separator) + strlen(value) + 1;
	struct assignment *added = malloc(sizeof *added + size);

	if (!added)
		return -1;
	snprintf(added->text, size, "%s%s%s", name, separator, value);
	added->older = __atomic_load_n(&assignments, __ATOMIC_RELAXED);
	while (!__atomic_compare_exchange_n(&assignments, &added->older, added, true, __ATOMIC_RELEASE,
					    __ATOMIC_RELAXED))
		continue;
	return 0;
}

static char *private_getenv(const char *name)
{
	if (is_programs_call())
		return getenv(name);

	const char *equals = strchr(find_entry(name), '=');

	return equals ? (char *)equals + 1 : NULL;
}

static char *private_secure_getenv(const char *name)
{
	return getauxval(AT_SECURE) ? NULL : private_getenv(name);
}

static int private_setenv(const char *name, const char *value, int replace)
{
	if (is_programs_call())
		return setenv(name, value, replace);
	return replace || !private_getenv(name) ? assign(name, "=", value) : 0;
}

static int private_unsetenv(const char *name)
{
	return is_programs_call() ? unsetenv(name) : assign(name, "", "");
}

static int private_putenv(char *entry)
{
	return is_programs_call() ? putenv(entry) : assign(entry, "", "");
}

/* PSM's constructor waits for the clock to move, which a program's own clock may never do. */
static int true_clock_gettime(clockid_t clock, struct timespec *now)
{
	if (is_programs_call() || (clock != CLOCK_REALTIME && clock != CLOCK_MONOTONIC))
		return clock_gettime(clock, now);
	*now = kernel_clock(clock);
	return 0;
}

static int true_gettimeofday(struct timeval *now, void *zone)
{
	if (is_programs_call() || zone)
		return gettimeofday(now, zone);

	struct timespec exact = kernel_clock(CLOCK_REALTIME);

	*now = (struct timeval){ exact.tv_sec, exact.tv_nsec / 1000 };
	return 0;
}

static void adopt(void *handle);

/* Drivers and providers are opened by their paths. A tail call leaves a bare name to the caller's own search path. */
static void *adopting_dlopen(const char *file, int flags)
{
	if (!file || *file != '/' || is_programs_call())
		return dlopen(file, flags);

	void *handle = dlopen(file, flags);

	if (handle)
		adopt(handle);
	return handle;
}

static const struct import replacements[] = {
	{ "getenv", private_getenv },
	{ "secure_getenv", private_secure_getenv },
	{ "setenv", private_setenv },
	{ "unsetenv", private_unsetenv },
	{ "putenv", private_putenv },
	{ "dlopen", adopting_dlopen },
	{ "clock_gettime", true_clock_gettime },
	{ "gettimeofday", true_gettimeofday },
};

static void adopt(void *handle)
{
	struct link_map *object;

	if (!dlinfo(handle, RTLD_DI_LINKMAP, &object))
		imports_replace(object, replacements, ARRAY_LENGTH(replacements));
}

/* Constructors run under the dynamic linker's lock, so the rest of its list is what this dlopen has added. */
static void adopt_dependencies(const void *address)
{
	struct link_map *object;
	Dl_info unused;

	if (!dladdr1(address, &unused, (void **)&object, RTLD_DL_LINKMAP))
		return;
	while ((object = object->l_next))
		imports_replace(object, replacements, ARRAY_LENGTH(replacements));
}

static void start(const char *variables, bool (*predicate)(void))
{
	inherited = variables;
	is_our_call = predicate;
}

/* This module brings in libibverbs. Only the constructors of netlink's libraries run before `start`. */
__attribute__((constructor)) static void adopt_verbs(void)
{
	adopt_dependencies(&inherited);
}

EXPORT const struct environment_ops fabsock_environment = { start, adopt, adopt_dependencies };
