/* fabsock doctor */
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <glob.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "rstream/base/crypto.h"
#include "rstream/base/guard.h"
#include "rstream/base/log.h"
#include "rstream/base/modules.h"
#include "rstream/base/off_switch.h"
#include "rstream/base/settings.h"
#include "rstream/link/fabric/fabric.h"
#include "rstream/link/fabric/loader.h"
#include "rstream/peer/remote/key.h"
#include "rstream/peer/remote/route.h"
#include "tools/command.h"
#include "tools/doctor.h"
#include "tools/doctor_meet.h"
#include "tools/doctor_nic.h"
#include "tools/host_folder.h"
#include "tools/process.h"
#include "tools/tcp_table.h"
#include "tools/text.h"

enum { USUAL_WMEM_MAX = 212992, USUAL_DESCRIPTORS = 1024, AMPLE_MEMLOCK = 64 << 20 };

static const char usage[] = "Usage: fabsock doctor [HOST | --pid PID]\n"
			    "\n"
			    "Checks the library, the settings, libfabric and its providers, RDMA devices,\n"
			    "limits and the key. Says which transport a busy stream would take, on this host\n"
			    "and to HOST, and how to mend each problem. It sends nothing to HOST; to try the\n"
			    "real path, use fabsock bench.\n"
			    "\n"
			    "  -p, --pid PID  say instead why that running process is not accelerated\n"
			    "\n"
			    "The exit status is 1 if there is a problem.\n";

struct patient {
	const char *host;
	struct tuple anchor; /* to HOST, or else from and to an address of this host */
	bool remote; /* HOST is not this host */
	bool has_devices;
	const struct nic_kind *nic; /* if a device has no connections */
	enum reason here, away; /* what rules out every transport on this host, and to others */
};

static unsigned problems;

__attribute__((format(printf, 1, 0))) static void finish_line(const char *format, va_list values)
{
	char text[3 * PATH_MAX];

	vsnprintf(text, sizeof(text), format, values);
	puts(make_printable(text));
}

void say(enum verdict verdict, const char *subject, const char *format, ...)
{
	static const char *const labels[] = { "ok", "note", "PROBLEM" };
	va_list values;

	problems += verdict == PROBLEM;
	printf("%-8s %-12s ", labels[verdict], subject);
	va_start(values, format);
	finish_line(format, values);
	va_end(values);
}

void mend(const char *format, ...)
{
	va_list values;

	printf("%22smend: ", "");
	va_start(values, format);
	finish_line(format, values);
	va_end(values);
}

static const char *first_line(const char *folder, const char *name, char *text, size_t size)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/%s", folder, name);
	FILE *file = fopen(path, "re");

	if (!file || !fgets(text, size, file))
		*text = '\0';
	if (file)
		fclose(file);
	text[strcspn(text, "\n")] = '\0';
	return text;
}

static void check_installation(void)
{
	char path[PATH_MAX], error[SETTINGS_ERROR_SIZE];

	if (find_preload(path)) {
		modules_look_beside(path);
		say(OK, "library", "%s", path);
	} else {
		say(PROBLEM, "library", "libfabsock-preload.so is missing");
		mend("make && sudo make install");
	}
	if (settings_load(error, sizeof(error))) {
		say(OK, "settings", "all are valid%s%s", settings.config[0] ? ", with those in " : "", settings.config);
		if (settings.warning[0])
			say(NOTE, "settings", "%s", settings.warning);
		return;
	}
	say(PROBLEM, "settings", "%s", error);
	if (settings_blame_file(error))
		mend("editor %s", settings.config);
	else
		mend("unset %.*s", (int)strcspn(error, ": "), error);
}

static void check_host_folder(void)
{
	if (host_folder_is_closed()) {
		say(NOTE, "settings",
		    "the programs of some users may not look into " HOST_FOLDER ", and ignore all in it");
		mend("sudo chmod 755 " HOST_FOLDER);
	}
	if (off_switch_persists()) {
		say(PROBLEM, "switch", "every program starts switched off, because " OFF_FILE " exists");
		mend("sudo fabsock on --all");
	}
}

static enum reason check_kernel(void)
{
	struct tcp_table table;
	int error = tcp_table_read(&table, getpid()), memfd = memfd_create("fabsock-doctor", MFD_CLOEXEC);

	free(table.connections);
	if (memfd >= 0)
		close(memfd);
	if (access("/proc/self/fd", F_OK)) {
		say(PROBLEM, "kernel", "/proc is not mounted");
		mend("sudo mount -t proc proc /proc");
	} else if (error) {
		say(PROBLEM, "kernel", "neither sock_diag nor /proc/net tells whose a socket is: %s", strerror(-error));
		mend("sudo modprobe tcp_diag");
	} else if (memfd < 0) {
		say(PROBLEM, "kernel", "memfd_create fails");
		mend("allow memfd_create in the seccomp profile");
	} else if (table.diag_error) {
		say(NOTE, "kernel", "sock_diag fails, so peers are found more slowly, in /proc: %s",
		    strerror(-table.diag_error));
		mend("sudo modprobe tcp_diag, and allow AF_NETLINK");
	} else {
		say(OK, "kernel", "/proc, sock_diag and memfd_create work");
	}
	if (error)
		return REASON_NO_DIAG;
	return memfd < 0 ? REASON_SANDBOX : REASON_NONE;
}

static void check_device(const char *port)
{
	const char *name = port + strlen("/sys/class/infiniband/");
	char state[32], layer[32];
	bool active = strstr(first_line(port, "state", state, sizeof(state)), "ACTIVE");

	say(active ? OK : NOTE, "RDMA", "%s: %s, state %s", name, first_line(port, "link_layer", layer, sizeof(layer)),
	    state);
	if (!active)
		mend("sudo ip link set DEVICE up (see rdma link); InfiniBand also needs a subnet manager");
}

static void check_nic(const struct nic_kind *nic)
{
	const char *file = doctor_closed_file(nic);

	say(NOTE, nic->name, "libfabric's %s provider drives it; fabsock has never run on one", nic->provider);
	printf("%22sneed: %s\n", "", nic->network);
	if (!file)
		return;
	say(PROBLEM, nic->name, "cannot open %s", file);
	mend("load the driver, and give this user or container the device");
}

static bool check_devices(const struct nic_kind *nic)
{
	glob_t ports;

	if (nic)
		check_nic(nic);
	if (glob("/sys/class/infiniband/*/ports/*", 0, NULL, &ports)) {
		if (!nic)
			say(NOTE, "RDMA", "no device; only the hardware transport needs one");
		return nic;
	}
	for (size_t index = 0; index < ports.gl_pathc; index++)
		check_device(ports.gl_pathv[index]);
	globfree(&ports);
	if (!nic && access("/dev/infiniband/rdma_cm", R_OK | W_OK)) {
		say(PROBLEM, "RDMA", "cannot open /dev/infiniband/rdma_cm: %s", strerror(errno));
		mend("sudo apt-get install rdma-core && sudo modprobe rdma_ucm");
	}
	return true;
}

static void check_limits(const struct patient *patient)
{
	struct rlimit files, locked;
	char text[32];
	long wmem_max = atol(first_line("/proc/sys/net/core", "wmem_max", text, sizeof(text)));

	getrlimit(RLIMIT_NOFILE, &files);
	say(files.rlim_cur < USUAL_DESCRIPTORS ? NOTE : OK, "descriptors",
	    "the limit is %lu; fabsock takes an eighth at most", (unsigned long)files.rlim_cur);
	if (files.rlim_cur < USUAL_DESCRIPTORS)
		mend("ulimit -n %d", USUAL_DESCRIPTORS);

	getrlimit(RLIMIT_MEMLOCK, &locked);
	bool tight = patient->has_devices && locked.rlim_cur < AMPLE_MEMLOCK && geteuid();

	say(tight ? PROBLEM : OK, "memlock", "%s; only the hardware transport locks memory",
	    locked.rlim_cur == RLIM_INFINITY ? "unlimited" : amount(locked.rlim_cur, text));
	if (tight)
		mend("sudo prlimit --memlock=unlimited --pid $$");

	if (wmem_max && wmem_max < USUAL_WMEM_MAX) {
		say(NOTE, "wmem_max", "%ld makes the window small", wmem_max);
		mend("sudo sysctl net.core.wmem_max=%d", USUAL_WMEM_MAX);
	}
}

static void mend_key(const char *path, enum reason reason)
{
	struct stat file = { 0 };

	stat(path, &file);
	if (reason == REASON_OPEN_KEY)
		mend("chmod 600 '%s'", path);
	else if (reason == REASON_KEY_OWNER)
		mend("run doctor as its owner, user %u, whose programs can use it; or: sudo chown %u '%s'", file.st_uid,
		     geteuid(), path);
	else if (reason == REASON_UNREADABLE_KEY)
		mend("sudo chown root:%u '%s' && sudo chmod 440 '%s', and check the folders above it", getegid(), path,
		     path);
	else
		mend("copy it again, or rm '%s' && fabsock keygen", path);
}

static enum reason check_key(const struct patient *patient)
{
	enum verdict if_missing = patient->remote ? PROBLEM : NOTE;
	const char *path = settings_key_file();
	struct keyring keys;
	unsigned line;
	enum reason reason = key_read(path, &keys, &line);

	if (reason == REASON_NONE) {
		say(OK, "key", "%s has %u; other hosts need a copy of one", path, keys.count);
	} else if (reason == REASON_NO_KEY) {
		say(if_missing, "key", "%s does not exist, so streams to other hosts stay on kernel TCP", path);
		mend("fabsock keygen, and copy the file to the other hosts");
	} else if (reason == REASON_BAD_KEY && line) {
		say(PROBLEM, "key", "%s:%u: expected \"" KEY_LABEL "\" and 64 hexadecimal digits, %d times at most",
		    path, line, MOST_KEYS);
		mend_key(path, reason);
	} else if (reason == REASON_BAD_KEY) {
		say(PROBLEM, "key", "%s holds no key, or is no regular file of %d bytes at most", path, KEY_FILE_LIMIT);
		mend_key(path, reason);
	} else {
		say(PROBLEM, "key", "%s: %s", path, reason_words(reason));
		mend_key(path, reason);
	}
	if (crypto_load()) {
		say(OK, "libsodium", "loaded");
		return reason;
	}
	say(if_missing, "libsodium", "cannot be loaded, so streams to other hosts stay on kernel TCP");
	mend("sudo apt-get install libsodium23");
	return reason ?: REASON_NO_SODIUM;
}

static struct in6_addr address_of(const struct sockaddr *address)
{
	struct in6_addr mapped = { .s6_addr32[2] = htonl(0xffff) };

	if (address->sa_family == AF_INET6)
		return ((const struct sockaddr_in6 *)address)->sin6_addr;
	mapped.s6_addr32[3] = ((const struct sockaddr_in *)address)->sin_addr.s_addr;
	return mapped;
}

/* Connecting a datagram socket asks for the route and sends nothing. */
static bool route_to(const struct addrinfo *peer, struct tuple *anchor)
{
	struct sockaddr_in6 local = { 0 };
	int fd = socket(peer->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	bool routed = fd >= 0 && !connect(fd, peer->ai_addr, peer->ai_addrlen) &&
		      !getsockname(fd, (struct sockaddr *)&local, &(socklen_t){ sizeof(local) });

	if (fd >= 0)
		close(fd);
	if (routed)
		*anchor = (struct tuple){ .local = address_of((struct sockaddr *)&local),
					  .peer = address_of(peer->ai_addr),
					  .scope = peer->ai_family == AF_INET6 ? local.sin6_scope_id : 0 };
	return routed;
}

static void find_host(struct patient *patient)
{
	struct addrinfo hints = { .ai_socktype = SOCK_DGRAM }, *found;
	struct tuple *anchor = &patient->anchor;
	int error = getaddrinfo(patient->host ?: "127.0.0.1", "9", &hints, &found);

	if (error)
		fail(EXIT_FAILURE, "cannot find %s: %s", patient->host, gai_strerror(error));
	const struct addrinfo *peer = found;

	while (peer && !route_to(peer, anchor))
		peer = peer->ai_next;
	if (!peer)
		fail(EXIT_FAILURE, "there is no route to %s", patient->host ?: "127.0.0.1; run: ip link set lo up");
	freeaddrinfo(found);
	patient->remote = !IN6_ARE_ADDR_EQUAL(&anchor->local, &anchor->peer) &&
			  !(IN6_IS_ADDR_V4MAPPED(&anchor->peer) && anchor->peer.s6_addr[12] == IN_LOOPBACKNET);
}

static enum reason check_network(const struct patient *patient)
{
	char peer[INET6_ADDRSTRLEN];
	const struct in6_addr *address = &patient->anchor.peer;
	bool is_v4 = IN6_IS_ADDR_V4MAPPED(address);

	/* Ports are a matter of each stream, not of the host. */
	settings.port_count = 0;
	enum reason reason = settings_exclude(&patient->anchor);

	if (!reason && patient->remote && !settings_name_networks())
		reason = route_check_direct(&patient->anchor);
	if (!reason)
		return reason;
	inet_ntop(is_v4 ? AF_INET : AF_INET6, &address->s6_addr[is_v4 ? 12 : 0], peer, sizeof(peer));
	if (reason == REASON_NO_NETLINK)
		say(PROBLEM, "network", "AF_NETLINK is denied, so the route to %s is unknown", peer);
	else
		say(patient->host ? PROBLEM : NOTE, "network", "%s is %s", peer,
		    settings.network_count ? "outside FABSOCK_NETWORKS" : "not on a directly connected network");
	mend("export FABSOCK_NETWORKS=%s", peer);
	return reason;
}

static enum reason prepare(const struct transport *transport, const struct tuple *anchor)
{
	guard_enter();
	enum reason reason = fabric_prepare(transport, anchor);

	guard_leave();
	return reason;
}

/* A NIC's provider serves only that NIC's addresses. Without a HOST, any of them will do. */
static enum reason prepare_anywhere(const struct transport *transport, enum reason reason)
{
	struct ifaddrs *all;

	if (getifaddrs(&all))
		return reason;
	for (const struct ifaddrs *each = all; each && reason; each = each->ifa_next) {
		if (!each->ifa_addr || each->ifa_addr->sa_family != AF_INET || !(each->ifa_flags & IFF_UP))
			continue;
		struct tuple anchor = { .local = address_of(each->ifa_addr), .peer = address_of(each->ifa_addr) };

		reason = prepare(transport, &anchor);
	}
	freeifaddrs(all);
	return reason;
}

static bool wants_nic(const struct transport *transport, const struct nic_kind *nic)
{
	return nic && (transport->path == PATH_HARDWARE || !strcmp(transport->provider, nic->provider));
}

static void mend_transport(const struct patient *patient, const struct transport *transport, enum reason reason)
{
	const struct nic_kind *nic = patient->nic;

	if (wants_nic(transport, nic) && (reason == REASON_NO_LIBFABRIC || reason == REASON_NO_PROVIDER))
		mend("install %s, and name its folder in LD_LIBRARY_PATH; this must then list a device: "
		     "fi_info -p %s -t FI_EP_RDM",
		     nic->libfabric, nic->provider);
	else if (reason == REASON_NO_LIBFABRIC)
		mend("sudo apt-get install libfabric1");
	else if (reason == REASON_DESCRIPTORS)
		mend("ulimit -n %d", USUAL_DESCRIPTORS);
	else if (transport->path == PATH_HARDWARE)
		mend("sudo apt-get install ibverbs-providers, and use the RDMA interface's address (see rdma link)");
	else if (transport->path == PATH_OFI)
		mend("choose a provider from: fi_info -t FI_EP_MSG; fi_info -t FI_EP_RDM");
	else
		mend("make && sudo make install");
}

static bool check_transport(const struct patient *patient, const struct transport *transport)
{
	char name[TRANSPORT_NAME_SIZE];

	if (transport->path == PATH_SHM) {
		say(OK, "shm", "serves programs in one network namespace");
		return true;
	}
	enum reason reason = prepare(transport, &patient->anchor);

	if (reason == REASON_NO_PROVIDER && !patient->host)
		reason = prepare_anywhere(transport, reason);
	transport_name(transport, name);
	if (!reason) {
		say(OK, name, "its provider opens");
	} else if (transport->path == PATH_HARDWARE && !patient->has_devices) {
		say(NOTE, name, "needs an RDMA device");
	} else {
		say(PROBLEM, name, "%s", reason_words(reason));
		mend_transport(patient, transport, reason);
	}
	return !reason;
}

/* Only a library that a transport has loaded is asked, since loading it here would skip the loader's precautions. */
static void check_libfabric(void)
{
	void *library = dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD);
	uint32_t (*version)(void) = library ? dlsym(library, "fi_version") : NULL;

	if (version)
		say(OK, "libfabric", "version %u.%u", version() >> 16, version() & 0xffff);
	else
		say(NOTE, "libfabric", "not loaded; shm, sockets and rxd work without it");
}

static void conclude(const char *place, const struct transport *transport, enum reason obstacle, bool asked)
{
	char name[TRANSPORT_NAME_SIZE];

	if (transport && !obstacle) {
		printf("%s, busy streams would use %s, if the peer runs under fabsock too.\n", place,
		       transport_name(transport, name));
		return;
	}
	printf("%s, streams would stay on kernel TCP: %s.\n", place,
	       obstacle ? reason_words(obstacle) : "no transport in FABSOCK_TRANSPORT can serve them");
	problems += asked && !problems;
}

static void check_transports(const struct patient *patient)
{
	const struct transport *here = NULL, *away = NULL;
	char place[NI_MAXHOST];

	for (const struct transport *each = settings.transports; each < settings.transports + settings.transport_count;
	     each++) {
		if (!check_transport(patient, each))
			continue;
		here = here ?: each;
		if (!away && each->path != PATH_SHM)
			away = each;
	}
	check_libfabric();
	putchar('\n');
	snprintf(place, sizeof(place), "To %s", patient->remote ? patient->host : "other hosts");
	if (!patient->remote)
		conclude("On this host", here, patient->here, true);
	if (patient->remote || !patient->host)
		conclude(place, away, patient->away, patient->remote);
}

static void check_meet(void)
{
	struct meet_finding finding = doctor_meet();
	enum verdict verdict = finding.remedy ? NOTE : OK;

	say(finding.problem ? PROBLEM : verdict, "meet", "%s %s", settings.meet, finding.words);
	if (finding.remedy)
		mend("%s", finding.remedy);
}

int doctor_main(int argc, char **argv)
{
	static const struct option options[] = {
		{ "pid", required_argument, NULL, 'p' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	struct pid_list named = { 0 };
	bool of_process = false;

	for (; next_option(argc, argv, ":hp:", options, usage) != -1; of_process = true)
		pid_list_parse(&named, optarg);
	if (of_process && (named.count != 1 || optind < argc))
		fail(EXIT_USAGE, "--pid takes one process, and no host; see fabsock doctor --help");
	if (of_process) {
		check_process(named.pids[0]);
		free(named.pids);
		return problems != 0;
	}
	if (argc - optind > 1)
		fail(EXIT_USAGE, "name one host at most; see fabsock doctor --help");
	struct patient patient = { .host = argv[optind] };

	find_host(&patient);
	check_installation();
	/* The rest would describe settings that no program would get. */
	if (problems)
		return EXIT_FAILURE;
	check_host_folder();
	patient.here = check_kernel();
	if (off_switch_persists())
		patient.here = REASON_SWITCHED_OFF;
	patient.nic = doctor_find_nic();
	patient.has_devices = check_devices(patient.nic);
	check_limits(&patient);
	if (settings.meet[0])
		check_meet();
	patient.away = check_key(&patient);
	if (off_switch_persists())
		patient.away = REASON_SWITCHED_OFF;
	enum reason network = check_network(&patient);

	patient.here = patient.here ?: network;
	if (patient.remote)
		patient.away = patient.away ?: network;
	check_transports(&patient);
	return problems != 0;
}
