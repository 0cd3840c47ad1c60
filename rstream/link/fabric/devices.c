#include "rstream/link/fabric/devices.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/sys.h"

/* A port's state may come from slow firmware, so the pause after a reading is at least so many times its length. */
enum { PAUSE_FACTOR = 100 };

static const uint64_t SHORTEST_PAUSE = 2 * SECOND;

struct device_scan {
	uint64_t hash;
	unsigned entries;
	bool incomplete;
};

static void mix(struct device_scan *scan, uint64_t value)
{
	scan->hash = (scan->hash ^ value) * UINT64_C(0x100000001b3);
}

/* Even an open that fails takes the program's lowest free number for a moment. */
static int open_in(struct device_scan *scan, int folder, const char *name)
{
	if (sys(faccessat, folder, name, F_OK) == -ENOENT)
		return -ENOENT;

	int fd = HIDDEN(sys(openat, folder, name, O_RDONLY | O_CLOEXEC));

	scan->incomplete |= fd == -EMFILE || fd == -ENFILE || fd == -ENOMEM;
	return fd;
}

/* A device that returns has its old name, but a new inode. `visit`, if any, gets each entry opened. */
static void walk(struct device_scan *scan, int parent, const char *path,
		 void (*visit)(struct device_scan *scan, int entry))
{
	_Alignas(struct dirent64) char entries[512];
	int folder = open_in(scan, parent, path);

	for (long length; folder >= 0 && (length = sys(getdents64, folder, entries, sizeof entries)) > 0;) {
		for (long at = 0; at < length; at += ((struct dirent64 *)(entries + at))->d_reclen) {
			const char *name = entries + at + offsetof(struct dirent64, d_name);

			if (*name == '.')
				continue;
			scan->entries++;
			mix(scan, ((struct dirent64 *)(entries + at))->d_ino);

			int entry = visit ? open_in(scan, folder, name) : -1;

			if (entry >= 0)
				visit(scan, entry);
			hidden_close(&entry);
		}
	}
	hidden_close(&folder);
}

/* libfabric passes over a RoCE port until it has an address, which is then among its first GIDs. */
static void visit_port(struct device_scan *scan, int port)
{
	static const char *const files[] = { "state", "gids/1", "gids/2", "gids/3" };

	for (size_t i = 0; i < ARRAY_LENGTH(files); i++) {
		uint8_t text[64];
		int file = open_in(scan, port, files[i]);
		long length = file < 0 ? 0 : sys(read, file, text, sizeof text);

		hidden_close(&file);
		for (long at = 0; at < length; at++)
			mix(scan, text[at]);
	}
}

static void visit_device(struct device_scan *scan, int device)
{
	walk(scan, device, "ports", visit_port);
}

/* Slingshot's have their own class. */
static struct device_scan scan_classes(void (*visit)(struct device_scan *scan, int device))
{
	struct device_scan scan = { 0 };

	walk(&scan, AT_FDCWD, "/sys/class/infiniband", visit);
	walk(&scan, AT_FDCWD, "/sys/class/cxi", NULL);
	return scan;
}

bool devices_exist(void)
{
	return scan_classes(NULL).entries;
}

uint64_t devices_fingerprint(void)
{
	static uint64_t fingerprint = 1, good_until;
	uint64_t began = clock_now();

	if (began < good_until)
		return fingerprint;

	struct device_scan scan = scan_classes(visit_device);

	/* After chroot the devices are out of sight, but still there. */
	scan.incomplete |= !scan.entries && sys(faccessat, AT_FDCWD, "/sys/class", F_OK);
	/* A software device that is being removed loses this entry first, and the rest when all have closed it. */
	if (scan.entries)
		walk(&scan, AT_FDCWD, "/sys/class/infiniband_verbs", NULL);
	if (!scan.incomplete)
		fingerprint = scan.hash ?: 1;
	good_until = began + most(SHORTEST_PAUSE, least(clock_now() - began, SECOND / 2) * PAUSE_FACTOR);
	return fingerprint;
}
