/* fabsock off and fabsock on */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rstream/base/clock.h"
#include "rstream/base/off_switch.h"
#include "tools/call.h"
#include "tools/command.h"
#include "tools/host_folder.h"

static const char usage[] = "Usage: fabsock off|on PID... | --all [--persist]\n"
			    "\n"
			    "off hands the streams of running processes back to kernel TCP, losing nothing,\n"
			    "and keeps new ones there. It returns once they are back. on undoes it. Both\n"
			    "reach a process's children too, present and future.\n"
			    "\n"
			    "  -a, --all      all of your processes that run under fabsock; for root,\n"
			    "                 everyone's\n"
			    "  -p, --persist  also all that start on this host later, after a reboot too,\n"
			    "                 until fabsock on --all; it needs root\n";

static const struct option options[] = {
	{ "all", no_argument, NULL, 'a' },
	{ "persist", no_argument, NULL, 'p' },
	{ "help", no_argument, NULL, 'h' },
	{ 0 },
};

static const uint64_t PATIENCE = 10 * SECOND, LONGEST_PAUSE = 100 * MILLISECOND;

struct order {
	bool off, failed;
	struct pid_list switched, refused;
};

/* In a container, root often lacks CAP_SYS_RESOURCE, but may become any user. */
static int set_limit_as_owner(pid_t pid, bool off)
{
	char text[FIELD_SIZE];
	uid_t user = strtoul(process_field(pid, "status", "Uid:", text), NULL, 10);
	gid_t group = strtoul(process_field(pid, "status", "Gid:", text), NULL, 10);
	pid_t child = fork();
	int status;

	if (child == 0)
		_exit(setgid(group) || setuid(user) ? EPERM : -off_switch_set(pid, off));
	return child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status) ? -WEXITSTATUS(status) : -EPERM;
}

static int set_switch(pid_t pid, bool off)
{
	int error = off_switch_set(pid, off);

	return error == -EPERM && geteuid() == 0 ? set_limit_as_owner(pid, off) : error;
}

static void refuse(struct order *order, pid_t pid, const char *why)
{
	complain("process %d %s", pid, why);
	order->failed = true;
}

/* A child without the library is switched too, since what it starts may have it. */
static void switch_process(struct order *order, pid_t pid, bool named)
{
	struct process process;
	int state = process_read(&process, pid, false);
	int error = state == -ENOEXEC && named ? state : set_switch(pid, order->off);

	if (error == -ERANGE)
		refuse(order, pid, "has a hard limit of 0 on file locks, which leaves no room for the switch");
	else if (error && (named || (error != -ESRCH && state != -ENOEXEC)))
		refuse(order, pid, process_explain(error));
	else if (!error && order->off && state == -EACCES)
		complain("process %d is off, but only root can hurry its streams; they follow within ten seconds", pid);
	pid_list_add(error ? &order->refused : &order->switched, pid);
	process_free(&process);
}

/* Parents come first, so a child that is born meanwhile has the switch already. */
static void switch_descendants(struct order *order)
{
	for (size_t known = 0; known != order->switched.count;) {
		struct pid_list all = pid_list_of_all();

		known = order->switched.count;
		for (const pid_t *pid = all.pids; pid < all.pids + all.count; pid++)
			if (!pid_list_has(&order->switched, *pid) && !pid_list_has(&order->refused, *pid) &&
			    pid_list_has(&order->switched, process_parent(*pid)))
				switch_process(order, *pid, false);
		free(all.pids);
	}
}

static void switch_all(struct order *order)
{
	struct pid_list all = pid_list_of_all();
	bool denied = false;

	for (const pid_t *pid = all.pids; pid < all.pids + all.count; pid++) {
		struct process process;
		int error = process_read(&process, *pid, false);

		process_free(&process);
		denied |= error == -EACCES && process_needs_privilege(*pid);
		if (!error || error == -EPROTO)
			switch_process(order, *pid, false);
	}
	if (denied)
		complain("the processes of other users are left as they are; root reaches those");
	order->failed |= denied && !order->switched.count;
	free(all.pids);
}

static bool is_on_link(const struct process *process)
{
	for (size_t index = 0; process->off && index < process->row_count; index++)
		if (process->rows[index].transport.path != PATH_KERNEL)
			return true;
	return false;
}

/* Calls the processes, and leaves in the list those that still have a stream on a link. */
static void call_and_sift(struct pid_list *list)
{
	struct process *processes = resize(NULL, list->count, sizeof(*processes));
	size_t count = list->count;

	for (size_t index = 0; index < count; index++)
		process_read(&processes[index], list->pids[index], false);
	call_processes(processes, count);
	list->count = 0;
	for (size_t index = 0; index < count; index++) {
		if (is_on_link(&processes[index]))
			list->pids[list->count++] = processes[index].pid;
		process_free(&processes[index]);
	}
	free(processes);
}

static void await_hand_back(struct order *order)
{
	uint64_t deadline = clock_now() + PATIENCE;

	call_and_sift(&order->switched);
	for (uint64_t pause = MILLISECOND; order->switched.count && clock_left(deadline);
	     pause = least(2 * pause, LONGEST_PAUSE)) {
		usleep(pause / MICROSECOND);
		call_and_sift(&order->switched);
	}
	for (size_t index = 0; index < order->switched.count; index++)
		refuse(order, order->switched.pids[index],
		       "is off, but a stream is still on its link: it or its peer is stopped or out of reach");
}

static int make_off_file(void)
{
	static const char text[] = "While this file exists, programs start with fabsock off. See fabsock(1).\n";
	int error = host_folder_make();
	int fd = error ? -1 : open(OFF_FILE, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);

	if (fd < 0)
		return error ?: off_switch_persists() ? 0 : -errno;
	/* An empty file serves as well, so a full disk is no failure. */
	if (write(fd, text, strlen(text)) > 0)
		fsync(fd);
	close(fd);
	return 0;
}

/* This comes before the processes, so that none starts unseen in between. */
static void persist(struct order *order)
{
	int error = make_off_file();

	if (error)
		complain("cannot make " OFF_FILE ", so programs still start switched on: %s", strerror(-error));
	else if (host_folder_is_closed())
		complain("some users' programs cannot see " OFF_FILE "; run: chmod 755 " HOST_FOLDER);
	order->failed |= error || host_folder_is_closed();
}

static void end_persistence(struct order *order)
{
	if (!off_switch_persists() || !unlink(OFF_FILE))
		return;
	complain("cannot remove " OFF_FILE ", so programs still start switched off: %s", strerror(errno));
	order->failed = true;
}

int switch_main(int argc, char **argv)
{
	struct order order = { .off = strcmp(argv[0], "off") == 0 };
	struct pid_list named = { 0 };
	bool all = false, lasting = false;

	for (int option; (option = next_option(argc, argv, ":ahp", options, usage)) != -1;)
		*(option == 'a' ? &all : &lasting) = true;
	for (int index = optind; index < argc; index++)
		pid_list_parse(&named, argv[index]);
	if (all == (named.count != 0))
		fail(EXIT_USAGE, "name either processes or --all; see fabsock %s --help", argv[0]);
	if (lasting && !all)
		fail(EXIT_USAGE, "--persist is for the whole host, and needs --all");
	if (lasting && order.off)
		persist(&order);
	if (all && !order.off)
		end_persistence(&order);
	if (all)
		switch_all(&order);
	for (size_t index = 0; index < named.count; index++)
		switch_process(&order, named.pids[index], true);
	switch_descendants(&order);
	if (order.off)
		await_hand_back(&order);
	free(named.pids);
	free(order.switched.pids);
	free(order.refused.pids);
	return order.failed;
}
