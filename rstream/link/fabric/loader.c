#include "rstream/link/fabric/loader.h"

#include <dlfcn.h>
#include <rdma/providers/fi_prov.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

#include "rstream/base/common.h"
#include "rstream/base/guard.h"
#include "rstream/base/linker.h"
#include "rstream/base/log.h"
#include "rstream/base/modules.h"
#include "rstream/base/sys.h"
#include "rstream/link/fabric/environment.h"
#include "rstream/link/fabric/open_devices.h"
#include "rstream/link/fabric/traffic_class.h"
#include "rstream/link/fabric/verbs_shim.h"
#include "util/standalone.h"

static void *libfabric;
static struct library stock;
static void *rxd_plugin;
static struct {
	const struct fi_provider *provider;
	const struct standalone *_Atomic module; /* set last */
} bundled[PATH_COUNT];
static bool stock_started;
static const struct environment_ops *environment;
static const char *first_variables = "";
static THREAD_LOCAL bool loading;

/* Later the program may be changing its environment on another thread, or have written its title over it. */
__attribute__((constructor)) static void copy_variables(void)
{
	size_t size = 1;

	/* libfabric would run the code in any FI_PROVIDER_PATH that the caller of a set-user-ID program names. */
	if (getauxval(AT_SECURE))
		return;
	for (char **entry = environ; entry && *entry; entry++)
		size += strlen(*entry) + 1;

	long address = sys(mmap, NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	char *end = (char *)address;

	if (address < 0)
		return;
	first_variables = end;
	for (char **entry = environ; entry && *entry; entry++)
		if (**entry)
			end = stpcpy(end, *entry) + 1;
}

static bool is_our_call(void)
{
	return loading || guard.depth;
}

/*
 * This also loads libibverbs, which can never be unloaded once it has its drivers. It goes first, or it would bind to
 * the shim and keep that loaded, and with it the librdmacm that a fork child has to drop.
 */
static bool load_environment(void)
{
	if (environment)
		return true;

	void *module = modules_open("environment", "rstream/link/fabric/.libs");

	environment = module ? dlsym(module, ENVIRONMENT_SYMBOL) : NULL;
	if (environment)
		environment->start(first_variables, is_our_call);
	return environment;
}

/* If the program had loaded libfabric itself, it was not among the shim's new dependencies. */
static void adopt_shared_libfabric(void)
{
	void *handle = dlopen("libfabric.so.1", RTLD_NOW | RTLD_NOLOAD);

	if (!handle)
		return;
	environment->adopt(handle);
	dlclose(handle);
}

static bool load_libfabric(void)
{
	if (stock.getinfo)
		return true;
	if (!load_environment())
		return false;
	adopt_shared_libfabric();

	void *handle = modules_open("verbs", "rstream/link/fabric/.libs");

	if (!handle)
		return false;

	/* These versions fix the layout of the structures, in 1.17 and in every later release. */
	struct library found = {
		.getinfo = dlvsym(handle, "fi_getinfo", "FABRIC_1.3"),
		.fabric = dlvsym(handle, "fi_fabric", "FABRIC_1.1"),
		.dupinfo = dlvsym(handle, "fi_dupinfo", "FABRIC_1.3"),
		.freeinfo = dlvsym(handle, "fi_freeinfo", "FABRIC_1.3"),
		.calloc = calloc,
		.free = free,
	};

	if (!found.getinfo || !found.fabric || !found.dupinfo || !found.freeinfo)
		return false;

	/* A build without the verbs headers has no shim. */
	struct verbs_host *host = dlsym(handle, VERBS_SHIM_SYMBOL);

	if (host)
		*host = (struct verbs_host){ is_our_call, traffic_class_of, open_devices_note };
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
	loading = true;
	if (!stock_started && load_libfabric())
		start_providers();
	loading = false;
	*library = stock;
	return stock_started ? REASON_NONE : REASON_NO_LIBFABRIC;
}

static char *first_value(const char *name)
{
	size_t length = strlen(name);

	for (const char *entry = first_variables; *entry; entry += strlen(entry) + 1)
		if (!strncmp(entry, name, length) && entry[length] == '=')
			return (char *)entry + length + 1;
	return NULL;
}

bool loader_is_standalone(enum path path)
{
	return path == PATH_SOCKETS || (path == PATH_RXD && !*(first_value("FI_FABSOCK_RXD_CARRIER") ?: ""));
}

static void trace_warning(const char *text)
{
	log_trace(NULL, "%s", text);
}

static void load_standalone(enum path path)
{
	static const struct standalone_host host = { first_value, trace_warning };

	if (!linker_enter()) {
		log_trace(NULL, "the %s provider cannot be loaded while the program loads", path_name(path));
		return;
	}
	if (!bundled[path].module) {
		void *handle = path == PATH_SOCKETS ? modules_open("sockets", "sockets_prov/.libs")
						    : modules_open("rxd", "rxd/.libs");
		const struct standalone *module = linker_find(handle, STANDALONE_SYMBOL);

		bundled[path].provider = module ? module->start(&host) : NULL;
		bundled[path].module = module;
	}
	linker_leave();
}

enum reason loader_open_standalone(struct library *library, enum path path)
{
	if (!bundled[path].module)
		load_standalone(path);

	const struct standalone *module = bundled[path].module;

	if (!module)
		return REASON_NO_PROVIDER;
	*library = (struct library){
		.getinfo = bundled[path].provider->getinfo,
		.fabric = bundled[path].provider->fabric,
		.dupinfo = module->dupinfo,
		.freeinfo = module->freeinfo,
		.calloc = module->calloc,
		.free = module->free,
		.bundled = true,
	};
	return REASON_NONE;
}

enum reason loader_open_layered_rxd(struct library *library)
{
	if (loader_open_stock(library))
		return REASON_NO_LIBFABRIC;
	if (!rxd_plugin)
		rxd_plugin = modules_open("rxd-fi", "rxd/.libs");

	struct fi_provider *(*start)(void) = linker_find(rxd_plugin, "fi_prov_ini");

	if (!start)
		return REASON_NO_PROVIDER;
	environment->adopt(rxd_plugin);

	const struct fi_provider *provider = start();

	library->getinfo = provider->getinfo;
	library->fabric = provider->fabric;
	library->bundled = true;
	return REASON_NONE;
}

void loader_forget(void)
{
	for (int path = 0; path < PATH_COUNT; path++)
		if (bundled[path].module)
			bundled[path].module->forget();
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
	if (rxd_plugin)
		dlclose(rxd_plugin);
	rxd_plugin = NULL;
}

bool loader_drop_devices(void)
{
	close_libfabric();

	void *survivor = dlopen("librdmacm.so.1", RTLD_NOW | RTLD_NOLOAD);

	if (survivor)
		dlclose(survivor);
	else
		open_devices_close();
	return !survivor;
}
