/* Runs every scenario in each configuration and with each endpoint type that it names. An argument filters by name. */
#include "tests/system/providers/rig.h"

#include <dlfcn.h>
#include <rdma/providers/fi_prov.h>

enum { RUN_LIMIT = 1024 };

static const struct configuration {
	const char *name, *provider, *host, *carrier;
	unsigned bit;
} configurations[] = {
	{ "sockets", "fabsock_sockets", "127.0.0.1", "", SOCKETS },
	{ "sockets on IPv6", "fabsock_sockets", "::1", "", IPV6 },
	{ "rxd", "fabsock_rxd", "127.0.0.1", "", RXD },
	{ "rxd on IPv6", "fabsock_rxd", "::1", "", IPV6 },
	{ "rxd with loss", "fabsock_rxd", "127.0.0.1", "", LOSSY },
	{ "rxd over udp", "fabsock_rxd", "127.0.0.1", "udp", CARRIED },
	{ "rxd over fabsock_sockets", "fabsock_rxd", "127.0.0.1", "fabsock_sockets", CARRIED },
	{ "rxd over verbs", "fabsock_rxd", "192.0.2.1", "verbs", UD },
};

static const struct kind {
	const char *name;
	enum fi_ep_type type;
	unsigned bit;
} kinds[] = { { "MSG", FI_EP_MSG, MSG }, { "RDM", FI_EP_RDM, RDM }, { "DGRAM", FI_EP_DGRAM, DGRAM } };

static struct run {
	const struct scenario *scenario;
	const struct configuration *configuration;
	enum fi_ep_type type;
	char name[160];
} runs[RUN_LIMIT];

static struct CMUnitTest tests[RUN_LIMIT];
static size_t run_count;
static struct scenario *scenarios, **last = &scenarios;

void scenario_add(struct scenario *scenario)
{
	*last = scenario;
	last = &scenario->next;
}

static bool has_ipv6(void)
{
	struct sockaddr_in6 address = { .sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT };
	int fd = socket(AF_INET6, SOCK_DGRAM, 0);
	bool bound = fd >= 0 && !bind(fd, (struct sockaddr *)&address, sizeof(address));

	close(fd);
	return bound;
}

static int set_up(void **state)
{
	static const char *const settings[] = { "FI_FABSOCK_RXD_WINDOW", "FI_FABSOCK_RXD_RETRIES",
						"FI_FABSOCK_RXD_PEER_LIMIT", "FI_FABSOCK_RXD_PACKET_SIZE" };
	const struct run *run = *state;
	bool lossy = run->configuration->bit == LOSSY;

	for (size_t i = 0; i < sizeof(settings) / sizeof(*settings); i++)
		unsetenv(settings[i]);
	if (lossy)
		setenv("FI_FABSOCK_RXD_PACKET_SIZE", "4000", 1);
	setenv("FI_FABSOCK_RXD_CARRIER", run->configuration->carrier, 1);
	wire_set(lossy ? WIRE_LOSSY : WIRE_CLEAN);
	rig = (struct rig){ .provider = run->configuration->provider,
			    .host = run->configuration->host,
			    .type = run->type };
	rig_start();
	return 0;
}

static void run_scenario(void **state)
{
	const struct run *run = *state;

	if (run->configuration->bit == IPV6 && !has_ipv6())
		skip();
	run->scenario->run();
}

static int tear_down(void **state)
{
	(void)state;
	wire_set(WIRE_CLEAN);
	rig_stop();
	return 0;
}

static void add_runs(const struct scenario *scenario, const struct configuration *configuration, const char *filter)
{
	for (const struct kind *kind = kinds; kind < kinds + sizeof(kinds) / sizeof(*kinds); kind++) {
		struct run *run = &runs[run_count];

		if (!(scenario->where & configuration->bit) || !(scenario->where & kind->bit) ||
		    (kind->bit == DGRAM && strcmp(configuration->provider, "fabsock_sockets") != 0))
			continue;
		if (configuration->bit == UD && !getenv("RDMA_DEVICE"))
			continue;
		if (run_count == RUN_LIMIT)
			abort();
		*run = (struct run){ scenario, configuration, kind->type, "" };
		snprintf(run->name, sizeof(run->name), "%s: %s: %s", configuration->name, kind->name, scenario->name);
		if (strstr(run->name, filter))
			tests[run_count++] = (struct CMUnitTest){ run->name, run_scenario, set_up, tear_down, run };
	}
}

/* rstream calls the plug-in before libfabric has started, which only a new process can try. */
static void rxd_reads_its_settings_before_libfabric_has_started(void **state)
{
	struct fi_provider *(*initialise)(void);
	struct fi_info *info = NULL;
	char path[PATH_MAX];
	void *library;

	snprintf(path, sizeof(path), "%s/rxd/.libs/libfabsock_rxd-fi.so", (const char *)*state);
	library = dlopen(path, RTLD_NOW);
	assert_non_null(library);
	*(void **)&initialise = dlsym(library, "fi_prov_ini");
	OK(initialise()->getinfo(API, "127.0.0.1", NULL, FI_SOURCE, NULL, &info));
	fi_freeinfo(info);
	setenv("FI_FABSOCK_RXD_WINDOW", "0", 1);
	assert_int_equal(initialise()->getinfo(API, "127.0.0.1", NULL, FI_SOURCE, NULL, &info), -FI_ENODATA);
}

int main(int argc, char **argv)
{
	const char *build = getenv("BUILD") ? getenv("BUILD") : ".";
	char path[2 * PATH_MAX];

	snprintf(path, sizeof(path), "%s/sockets_prov/.libs:%s/rxd/.libs", build, build);
	tests[run_count++] = (struct CMUnitTest)cmocka_unit_test_prestate(
		rxd_reads_its_settings_before_libfabric_has_started, (void *)build);
	setenv("FI_PROVIDER_PATH", path, 1);
	setenv("FI_PROVIDER", "fabsock_sockets,fabsock_rxd,udp,verbs", 1);
	for (size_t i = 0; i < sizeof(configurations) / sizeof(*configurations); i++)
		for (const struct scenario *scenario = scenarios; scenario; scenario = scenario->next)
			add_runs(scenario, &configurations[i], argc > 1 ? argv[1] : "");
	return _cmocka_run_group_tests("providers", tests, run_count, NULL, NULL);
}
