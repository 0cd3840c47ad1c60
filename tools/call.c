#include "tools/call.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "rstream/base/off_switch.h"
#include "rstream/peer/local.h"
#include "tools/command.h"
#include "tools/tcp_table.h"

static bool is_callable(const struct process *process)
{
	return process->has_service && !process->context;
}

static bool is_held(const struct process *processes, size_t count, uint64_t inode)
{
	for (size_t index = 0; index < count; index++)
		if (is_callable(&processes[index]) && process_holds(&processes[index], inode))
			return true;
	return false;
}

/* Calls those that share the first one's network namespace. */
static void call_namespace(const struct process *processes, size_t count)
{
	FILE *sockets = process_open(processes->pid, "net/unix");
	int fd = open_socket_beside(processes->pid, AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0);
	uint64_t inode, number;
	unsigned type;
	char line[512];

	while (sockets && fd >= 0 && fgets(line, sizeof(line), sockets)) {
		if (sscanf(line, "%*s %*s %*s %*s %x %*s %" SCNu64 " @fabsock/%16" SCNx64, &type, &inode, &number) !=
			    3 ||
		    type != SOCK_DGRAM || !is_held(processes, count, inode))
			continue;
		struct local_name name = local_process_name(__builtin_bswap64(number));

		sendto(fd, &(char){ OPERATOR_CALL }, 1, 0, (struct sockaddr *)&name.address, name.length);
	}
	if (sockets)
		fclose(sockets);
	if (fd >= 0)
		close(fd);
}

void call_processes(const struct process *processes, size_t count)
{
	ino_t *called = resize(NULL, count, sizeof(*called));
	size_t called_count = 0;

	for (size_t index = 0; index < count; index++) {
		if (!is_callable(&processes[index]))
			continue;
		size_t known = 0;

		called[called_count] = tcp_namespace_of(processes[index].pid);
		while (called[known] != called[called_count])
			known++;
		if (known < called_count)
			continue;
		called_count++;
		call_namespace(&processes[index], count - index);
	}
	free(called);
}
