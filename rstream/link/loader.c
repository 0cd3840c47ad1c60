#include "rstream/link/loader.h"

#include <dlfcn.h>
#include <limits.h>
#include <rdma/providers/fi_prov.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rstream/base/common.h"
#include "rstream/base/log.h"

/* What libfabric and the libraries under it must find in the environment while they start. */
static char *const manners[] = {
	"IPATH_NO_BACKTRACE=1", /* or PSM takes over six signals */
	"FI_MR_CACHE_MAX_COUNT=0", /* or verbs patches mmap and munmap */
	"FI_MR_CACHE_MONITOR=disabled",
	"RDMAV_FORK_SAFE=1",
};

static void *libfabric;
static struct library stock;
static void *plugins[PATH_COUNT];
static struct fi_provider *bundled[PATH_COUNT];
static bool stock_started;
static char **program_environment, **our_environment;
static char own_folder[PATH_MAX];

void loader_look_beside(const char *library)
{
	if (realpath(library, own_folder))
		*strrchr(own_folder, '/') = '\0';
	else
		own_folder[0] = '\0';
}

/* The name that we were loaded by may be relative, and the program may change its directory. */
__attribute__((constructor)) static void find_own_folder(void)
{
	Dl_info self;

	if (dladdr(own_folder, &self) && self.dli_fname)
		loader_look_beside(self.dli_fname);
}

static bool asks_for_handlers(const char *variable)
{
	return !strncmp(variable, "HFI_BACKTRACE=", 14) || !strncmp(variable, "PSM3_BACKTRACE=", 15);
}

/* setenv would free memory under other threads. For the same reason the copy is never freed. */
static bool extend_environment(void)
{
	char **original = environ;
	size_t count = 0, used = ARRAY_LENGTH(manners);

	while (original && original[count])
		count++;

	char **copy = calloc(used + count + 1, sizeof *copy);

	if (!copy)
		return false;
	memcpy(copy, manners, sizeof manners);
	for (size_t i = 0; i < count && original[i]; i++)
		if (!asks_for_handlers(original[i]))
			copy[used++] = original[i];
	program_environment = original;
	our_environment = copy;
	__atomic_store_n(&environ, copy, __ATOMIC_RELEASE);
	return true;
}

static bool is_ours(const char *variable)
{
	for (size_t i = 0; i < ARRAY_LENGTH(manners); i++)
		if (variable == manners[i])
			return true;
	return false;
}

static bool is_unchanged(char **current)
{
	char **original = program_environment;

	for (current += ARRAY_LENGTH(manners); original && *original; original++)
		if (!asks_for_handlers(*original) && *current++ != *original)
			return false;
	return !*current;
}

/* If the program has changed its environment meanwhile, the change stays and only our variables go. */
static void restore_environment(void)
{
	char **current = environ;

	if (current == our_environment && is_unchanged(current)) {
		environ = program_environment;
	} else if (current) {
		while (*current && is_ours(*current))
			current++;
		environ = current;
	}
	our_environment = NULL;
}

/* Opens a module of ours by the end of its name. `built` is its folder in the build tree. */
static void *open_module(const char *name, const char *built)
{
	/* Installed; then in the build tree, seen from preload/.libs and from a folder one deeper. */
	const char *const places[][2] = { { "", "libfabric" }, { "../../", built }, { "../../../", built } };
	char file[PATH_MAX + 64];

	for (size_t i = 0; i < ARRAY_LENGTH(places) && own_folder[0]; i++) {
		snprintf(file, sizeof file, "%s/%s%s/libfabsock_%s.so", own_folder, places[i][0], places[i][1], name);
		if (access(file, F_OK))
			continue;

		void *handle = dlopen(file, RTLD_NOW | RTLD_LOCAL);

		if (!handle)
			log_trace(NULL, "%s", dlerror());
		return handle;
	}
	log_trace(NULL, "libfabsock_%s.so is not in %s/libfabric", name, own_folder);
	return NULL;
}

/*
 * libibverbs can never be unloaded once it has its drivers. It goes first, or it would bind to the shim and keep that
 * loaded, and with it the librdmacm that a fork child has to drop.
 */
static void *open_libfabric(void)
{
	void *verbs = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
	void *handle = verbs ? open_module("verbs", "rstream/link/.libs") : NULL;

	if (verbs)
		dlclose(verbs);
	return handle ?: dlopen("libfabric.so.1", RTLD_NOW | RTLD_LOCAL);
}

static bool load_libfabric(void)
{
	if (stock.getinfo)
		return true;

	void *handle = open_libfabric();

	if (!handle) {
		log_trace(NULL, "%s", dlerror());
		return false;
	}

	/* These versions fix the layout of the structures, in 1.17 and in every later release. */
	struct library found = {
		.getinfo = dlvsym(handle, "fi_getinfo", "FABRIC_1.3"),
		.fabric = dlvsym(handle, "fi_fabric", "FABRIC_1.1"),
		.dupinfo = dlvsym(handle, "fi_dupinfo", "FABRIC_1.3"),
		.freeinfo = dlvsym(handle, "fi_freeinfo", "FABRIC_1.3"),
	};

	if (!found.getinfo || !found.fabric || !found.dupinfo || !found.freeinfo)
		return false;
	stock = found;
	libfabric = handle;
	return true;
}

/* The first fi_getinfo starts every provider, and they read their settings then. */
static void start_providers(void)
{
	struct fi_info *providers = NULL;

	if (!stock.getinfo(LIBRARY_API_VERSION, NULL, NULL, FI_PROV_ATTR_ONLY, NULL, &providers))
		stock.freeinfo(providers);
	stock_started = true;
}

enum reason loader_open_stock(struct library *library)
{
	if (!stock_started && extend_environment()) {
		if (load_libfabric())
			start_providers();
		restore_environment();
	}
	*library = stock;
	return stock_started ? REASON_NONE : REASON_NO_LIBFABRIC;
}

static struct fi_provider *start_plugin(enum path path)
{
	if (!plugins[path])
		plugins[path] = path == PATH_SOCKETS ? open_module("sockets-fi", "sockets_prov/.libs")
						     : open_module("rxd-fi", "rxd/.libs");

	struct fi_provider *(*start)(void) = plugins[path] ? dlsym(plugins[path], "fi_prov_ini") : NULL;

	return start ? start() : NULL;
}

enum reason loader_open_bundled(struct library *library, enum path path)
{
	if (!stock.getinfo && extend_environment()) {
		load_libfabric();
		restore_environment();
	}
	if (!stock.getinfo)
		return REASON_NO_LIBFABRIC;
	if (!bundled[path])
		bundled[path] = start_plugin(path);
	if (!bundled[path])
		return REASON_NO_PROVIDER;
	*library = stock;
	library->getinfo = bundled[path]->getinfo;
	library->fabric = bundled[path]->fabric;
	return REASON_NONE;
}

static void close_libfabric(void)
{
	if (libfabric)
		dlclose(libfabric);
	libfabric = NULL;
	stock = (struct library){ 0 };
	stock_started = false;
}

void loader_unload(void)
{
	close_libfabric();
	for (int path = 0; path < PATH_COUNT; path++) {
		if (plugins[path])
			dlclose(plugins[path]);
		plugins[path] = bundled[path] = NULL;
	}
}

bool loader_drop_devices(void)
{
	close_libfabric();

	void *survivor = dlopen("librdmacm.so.1", RTLD_NOW | RTLD_NOLOAD);

	if (survivor)
		dlclose(survivor);
	return !survivor;
}

void loader_forget(void)
{
	if (our_environment)
		restore_environment();
}
