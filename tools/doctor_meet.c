#include "tools/doctor_meet.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "rstream/base/guard.h"
#include "rstream/base/hidden.h"
#include "rstream/peer/meet/meeting.h"

static bool kernel_has(const char *path, long value)
{
	char text[32] = "";
	FILE *file = fopen(path, "re");
	bool read = file && fgets(text, sizeof text, file);

	if (file)
		fclose(file);
	return read && strtol(text, NULL, 10) == value;
}

/* Does what an accepting end does there. Returns 0 or a negative errno. */
static int try_folder(void)
{
	struct folder_listener listener;

	guard_enter();
	int folder = folder_open(settings.meet), error = folder < 0 ? folder : folder_listen(folder, &listener);

	if (!error) {
		struct folder_name link = listener.name;

		link.text[FOLDER_NAME_SIZE / 2] = '-';
		error = folder_link(folder, &listener, &link);
		folder_unlink(folder, &link, &listener);
		folder_unlink(folder, &listener.name, &listener);
		hidden_close(&listener.fd);
	}
	hidden_close(&folder);
	guard_leave();
	return error;
}

static struct meet_finding problem(const char *words, const char *remedy)
{
	return (struct meet_finding){ true, words, remedy };
}

static struct meet_finding explain(int error)
{
	switch (-error) {
	case ENOENT:
	case ENOTDIR:
		if (access("/proc/thread-self/fd", F_OK) != 0)
			return problem("cannot be used without /proc", "mount /proc");
		return problem("is missing", "mount one folder there in each container");
	case EROFS:
		return problem("is read-only", "mount it for writing");
	case EACCES:
		return problem("may not be written by this user", "chmod 777 it, or give it a group of all the users");
	case ENOSPC:
	case EDQUOT:
		return problem("is full", "remove files from it, or allow it more inodes");
	default:
		return problem("cannot hold sockets and hard links", "use a folder on tmpfs or a local disk");
	}
}

static struct meet_finding judge_kernel(void)
{
	static const char no_proof[] = "works, but here a stream needs a key and no NAT to prove itself";

	if (kernel_has("/proc/sys/net/ipv4/tcp_syncookies", 2))
		return (struct meet_finding){ false, no_proof, "sysctl net.ipv4.tcp_syncookies=1" };
	if (kernel_has("/proc/sys/net/core/tstamp_allow_data", 0))
		return (struct meet_finding){ false, no_proof, "sysctl net.core.tstamp_allow_data=1" };
	if (kernel_has("/proc/sys/net/ipv6/auto_flowlabels", 0))
		return (struct meet_finding){ false, no_proof, "for IPv6, sysctl net.ipv6.auto_flowlabels=1" };
	return (struct meet_finding){ false, "works; streams to containers that mount it take shm", NULL };
}

struct meet_finding doctor_meet(void)
{
	if (!meeting_is_wanted())
		return problem("is not used, as shm is not among the transports", "add shm to FABSOCK_TRANSPORT");
	if (!cpace_load())
		return problem("needs libsodium 1.0.18 or later", "install it, or use the folder of make bundle");

	int error = try_folder();

	return error ? explain(error) : judge_kernel();
}
