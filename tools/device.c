#include "tools/device.h"

#include <glob.h>
#include <ifaddrs.h>
#include <limits.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "rstream/base/tuple.h"

enum { VALUE_SIZE = 64 };

static struct in6_addr host_in(const void *address)
{
	const struct sockaddr_in *v4 = address;
	const struct sockaddr_in6 *v6 = address;

	if (v4 && v4->sin_family == AF_INET)
		return tuple_map(v4->sin_addr.s_addr);
	return v6 && v6->sin6_family == AF_INET6 ? v6->sin6_addr : in6addr_any;
}

/* Without the label of an alias. */
static bool find_interface(struct in6_addr local, char name[IFNAMSIZ])
{
	struct ifaddrs *all;

	if (getifaddrs(&all))
		return false;
	for (const struct ifaddrs *at = all; at && !*name; at = at->ifa_next)
		if (!memcmp(host_in(at->ifa_addr).s6_addr, local.s6_addr, sizeof(local.s6_addr)))
			snprintf(name, IFNAMSIZ, "%.*s", (int)strcspn(at->ifa_name, ":"), at->ifa_name);
	freeifaddrs(all);
	return *name;
}

static const char *read_word(const char *path, char word[VALUE_SIZE])
{
	FILE *file = fopen(path, "re");

	if (!file || fscanf(file, "%63s", word) != 1)
		*word = '\0';
	if (file)
		fclose(file);
	return word;
}

static void print_link(struct ifreq *interface)
{
	char path[PATH_MAX], driver[PATH_MAX] = "", speed[VALUE_SIZE];
	int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);

	snprintf(path, sizeof(path), "/sys/class/net/%s/device/driver", interface->ifr_name);
	if (readlink(path, driver, sizeof(driver) - 1) > 0 && strchr(driver, '/'))
		printf(", driver %s", strrchr(driver, '/') + 1);
	snprintf(path, sizeof(path), "/sys/class/net/%s/speed", interface->ifr_name);
	if (atoi(read_word(path, speed)) > 0)
		printf(", %s Mbit/s", speed);
	if (fd >= 0 && !ioctl(fd, SIOCGIFMTU, interface))
		printf(", MTU %d", interface->ifr_mtu);
	if (fd >= 0)
		close(fd);
}

/* RoCE names its interfaces, VLANs and bonds too, in its GID table. Other kinds share their parent with the interface.
 */
static bool print_rdma(const char *interface)
{
	static const char folder[] = "/sys/class/infiniband/";
	char pattern[PATH_MAX], word[VALUE_SIZE];
	const char *name = NULL;
	glob_t gids = { 0 }, siblings = { 0 };

	glob("/sys/class/infiniband/*/ports/*/gid_attrs/ndevs/*", 0, NULL, &gids);
	for (size_t index = 0; index < gids.gl_pathc && !name; index++)
		if (strcmp(read_word(gids.gl_pathv[index], word), interface) == 0)
			name = gids.gl_pathv[index] + strlen(folder);
	snprintf(pattern, sizeof(pattern), "/sys/class/net/%s/device/infiniband/*", interface);
	if (!name && !glob(pattern, 0, NULL, &siblings))
		name = strrchr(siblings.gl_pathv[0], '/') + 1;
	bool found = name;

	if (found)
		printf("; RDMA device %.*s", (int)strcspn(name, "/"), name);
	globfree(&gids);
	globfree(&siblings);
	return found;
}

void device_print(const struct sockaddr_storage *local)
{
	struct ifreq interface = { 0 };

	if (!find_interface(host_in(local), interface.ifr_name)) {
		puts("Device: unknown");
		return;
	}
	printf("Device: %s", interface.ifr_name);
	print_link(&interface);
	puts(print_rdma(interface.ifr_name) ? "" : "; it has no RDMA device");
}
