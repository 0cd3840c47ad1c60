/* The settings, copied once from their file and the environment, which programs overwrite. Nothing here allocates. */
#pragma once

#include "rstream/base/common.h"
#include "rstream/base/reason.h"
#include "rstream/base/report.h"
#include "rstream/base/tuple.h"

#define HOST_FOLDER "/etc/fabsock"
#define SETTINGS_FILE HOST_FOLDER "/fabsock.conf"
#define HOST_KEY_FILE HOST_FOLDER "/key"
/* Set only for the launcher: a letter, and the path of the program that it stands for. */
#define LAUNCH_VARIABLE "_FABSOCK_LAUNCH"

enum { MAX_TRANSPORTS = 8, PROVIDER_NAME_SIZE = 31, SETTING_PATH_SIZE = 1024, SETTINGS_ERROR_SIZE = 720 };
enum { MAX_NETWORKS = 64, MAX_PORT_RANGES = 64, SETTINGS_GIVEN_SIZE = 2048 };
enum { DEFAULT_UPGRADE_AFTER = 128 };

/* Two ends have a transport in common when all these bytes are equal. */
struct transport {
	uint8_t path; /* enum path */
	char provider[PROVIDER_NAME_SIZE]; /* for PATH_OFI; padded with zeros */
};

/* Whether it is one of our own providers, which ride on the kernel's sockets. */
static inline bool transport_is_bundled(const struct transport *transport)
{
	return transport->path == PATH_SOCKETS || transport->path == PATH_RXD;
}

struct network {
	struct in6_addr address; /* IPv4 is mapped */
	uint8_t bits;
	bool excluded;
};

struct port_range {
	uint16_t first, last;
	bool excluded;
};

struct settings {
	struct transport transports[MAX_TRANSPORTS]; /* FABSOCK_TRANSPORT */
	unsigned transport_count; /* 0 for FABSOCK_TRANSPORT=kernel */
	uint32_t upgrade_after; /* FABSOCK_UPGRADE_AFTER, in calls */
	bool transport_named, upgrade_after_named, idle_named; /* the user set these, and so gets what they say */
	uint32_t upgrade_wait; /* FABSOCK_UPGRADE_WAIT, in milliseconds; 0 */
	uint32_t spin; /* FABSOCK_SPIN, the longest spin before a sleep, in microseconds; 50 */
	uint32_t idle; /* FABSOCK_IDLE, seconds without traffic before a stream gives up its link; 30 */
	uint64_t memory; /* FABSOCK_MEMORY, bytes of rings in this process; 4G */
	bool require; /* FABSOCK_REQUIRE */
	bool rewrite; /* FABSOCK_REWRITE */
	bool encrypt; /* FABSOCK_ENCRYPT; on. A trunk is plain only if both ends turn it off */
	uint16_t side_port_first, side_port_last; /* FABSOCK_SIDE_PORTS; 62000-62999 */
	char meet[SETTING_PATH_SIZE]; /* FABSOCK_MEET; absolute, or empty */
	char key_file[SETTING_PATH_SIZE]; /* FABSOCK_KEY_FILE or the user's own; absolute, or empty without a home */
	bool key_file_named;
	/* These four count only in a checked build. */
	bool test_iwarp; /* FABSOCK_TEST_IWARP: act as if no provider had CQ data */
	bool test_chacha; /* FABSOCK_TEST_CHACHA: act as if the CPU had no AES */
	bool test_shortcut; /* FABSOCK_TEST_SHORTCUT: a busy stream tries a shortcut for a while before it searches */
	uint32_t test_churn; /* FABSOCK_TEST_CHURN: hand back within so many microseconds, and never back off */
	struct network networks[MAX_NETWORKS]; /* FABSOCK_NETWORKS */
	struct port_range ports[MAX_PORT_RANGES]; /* FABSOCK_PORTS */
	unsigned network_count, port_count;
	bool log; /* FABSOCK_LOG; on by default when there is a log file */
	char log_file[SETTING_PATH_SIZE]; /* FABSOCK_LOG_FILE; absolute, or empty for stderr */
	struct report_address report; /* FABSOCK_REPORT, set by `fabsock run --report` */
	char given[SETTINGS_GIVEN_SIZE]; /* a line NAME=value for each setting that is not left to its default */
	/* Those above are reset to their defaults once the file has been checked. */
	char config[SETTING_PATH_SIZE]; /* FABSOCK_CONFIG or its default; absolute, or empty if there is no file */
	char warning[SETTINGS_ERROR_SIZE]; /* one line on what was ignored, for the caller to print; or empty */
};

extern struct settings settings;

/* A bit for the index of each transport on that path. */
static inline unsigned settings_transports_on(enum path path)
{
	unsigned indexes = 0;

	for (unsigned i = 0; i < settings.transport_count; i++)
		indexes |= (unsigned)(settings.transports[i].path == path) << i;
	return indexes;
}

/*
 * Fills `settings` from the file and the environment, and joins the report if one is named. On a bad setting it returns
 * false, with a line that names the valid values and begins with the variable, or with the file's absolute path.
 */
bool settings_load(char *error, size_t size);
/* The same, with the file's sections for another program, given by name or path. */
bool settings_load_for(const char *program, char *error, size_t size);

/* Whether an error or a warning is about the file, rather than a variable. */
static inline bool settings_blame_file(const char *text)
{
	return *text == '/';
}

/* The key file as of now: the one that is named; else the user's own, unless only the host has one. */
const char *settings_key_file(void);

/* Writes the name that FABSOCK_TRANSPORT uses, and returns `text`. The transport may hold any bytes. */
enum { TRANSPORT_NAME_SIZE = PROVIDER_NAME_SIZE + 8 };
const char *transport_name(const struct transport *transport, char text[TRANSPORT_NAME_SIZE]);

/* REASON_NONE, or REASON_PORT or REASON_NETWORK when FABSOCK_PORTS or a FABSOCK_NETWORKS that is set rules it out. */
enum reason settings_exclude(const struct tuple *tuple);
/* Whether FABSOCK_NETWORKS is set. If not, only peers on this host and on directly connected networks are tried. */
bool settings_name_networks(void);
