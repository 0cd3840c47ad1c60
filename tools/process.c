#include "tools/process.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/capability.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rstream/base/hidden.h"
#include "rstream/base/off_switch.h"
#include "rstream/base/parse.h"
#include "tools/command.h"
#include "tools/status_reader.h"
#include "tools/tcp_table.h"
#include "tools/text.h"

/* The library's writable data. */
struct span {
	uint64_t start, end;
};

enum { MOST_SPANS = 4 };

FILE *process_open(pid_t pid, const char *name)
{
	char path[64];

	snprintf(path, sizeof(path), "/proc/%d/%s", pid, name);
	return fopen(path, "re");
}

const char *process_field(pid_t pid, const char *name, const char *label, char text[FIELD_SIZE])
{
	FILE *file = process_open(pid, name);
	bool found = false;

	while (file && !found && fgets(text, FIELD_SIZE, file))
		found = strncmp(text, label, strlen(label)) == 0;
	if (file)
		fclose(file);
	return found ? text + strlen(label) : "";
}

pid_t process_parent(pid_t pid)
{
	char text[FIELD_SIZE];

	return atoi(process_field(pid, "status", "PPid:", text));
}

/* A security module may keep some of the system's processes even from root. */
bool process_needs_privilege(pid_t pid)
{
	char text[FIELD_SIZE];
	bool may_trace = strtoull(process_field(getpid(), "status", "CapEff:", text), NULL, 16) >> CAP_SYS_PTRACE & 1;

	return !may_trace || strtoul(process_field(pid, "status", "Uid:", text), NULL, 10) != 0;
}

/* As the process itself knows it, in its PID namespace. */
static pid_t inner_pid(pid_t pid)
{
	char text[FIELD_SIZE];
	const char *last = strrchr(process_field(pid, "status", "NSpid:", text), '\t');

	return last ? atoi(last) : pid;
}

static struct rlimit read_limit(pid_t pid, const char *label)
{
	char text[FIELD_SIZE], soft[32] = "", hard[32] = "";
	uint64_t numbers[2] = { RLIM_INFINITY, RLIM_INFINITY };

	sscanf(process_field(pid, "limits", label, text), "%31s %31s", soft, hard);
	sscanf(soft, "%" SCNu64, &numbers[0]);
	sscanf(hard, "%" SCNu64, &numbers[1]);
	return (struct rlimit){ numbers[0], numbers[1] };
}

static int open_error(void)
{
	return errno == ENOENT || errno == ESRCH ? -ESRCH : -EACCES;
}

static int read_maps(struct process *process, struct span spans[MOST_SPANS])
{
	FILE *maps = process_open(process->pid, "maps");
	char line[PATH_MAX + 128];
	size_t count = 0;

	if (!maps)
		return open_error();
	while (fgets(line, sizeof(line), maps)) {
		process->silent |= strstr(line, "/memfd:" STATUS_SILENT_NAME " ") != NULL;
		if (!strstr(line, "/libfabsock-preload.so") && !strstr(line, "/libfabsock.so"))
			continue;
		line[strcspn(line, "\n")] = '\0';
		snprintf(process->library, sizeof(process->library), "%s", strchr(line, '/'));
		if (count < MOST_SPANS && strstr(line, " rw-p "))
			count += sscanf(line, "%" SCNx64 "-%" SCNx64, &spans[count].start, &spans[count].end) == 2;
	}
	fclose(maps);
	return *process->library ? 0 : -ENOEXEC;
}

static void read_name(struct process *process)
{
	FILE *file = process_open(process->pid, "comm");
	size_t length = file ? fread(process->program, 1, sizeof(process->program), file) : 0;

	if (length)
		process->program[length - 1] = '\0';
	if (file)
		fclose(file);
}

/* Lists the sockets, and opens the status table if there is one. */
static int read_descriptors(struct process *process, int *table)
{
	char path[64], target[64];
	uint64_t inode;
	int top = hidden_top(read_limit(process->pid, "Max open files").rlim_cur);

	snprintf(path, sizeof(path), "/proc/%d/fd", process->pid);
	DIR *folder = opendir(path);

	if (!folder)
		return open_error();
	for (struct dirent *entry; (entry = readdir(folder));) {
		ssize_t length = readlinkat(dirfd(folder), entry->d_name, target, sizeof(target) - 1);
		int fd = atoi(entry->d_name);
		bool hidden = fd >= hidden_floor(top) && fd < top;

		target[length < 0 ? 0 : length] = '\0';
		if (*table < 0 && strcmp(target, "/memfd:" STATUS_NAME " (deleted)") == 0)
			*table = openat(dirfd(folder), entry->d_name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
		process->has_service |= *table >= 0 || (hidden && strcmp(target, "anon_inode:[eventfd]") == 0);
		if (sscanf(target, "socket:[%" SCNu64 "]", &inode) != 1)
			continue;
		process->sockets = resize(process->sockets, process->socket_count + 1, sizeof(*process->sockets));
		process->sockets[process->socket_count++] = (struct held_socket){ inode, hidden };
	}
	closedir(folder);
	qsort(process->sockets, process->socket_count, sizeof(*process->sockets), compare_inodes);
	return 0;
}

/* The record comes second: it has everything that a table had when it was closed. */
static int read_status(struct process *process, int table, const struct span spans[MOST_SPANS])
{
	int error = table < 0 ? 0 : status_read_table(process, table);
	FILE *memory = error ? NULL : process_open(process->pid, "mem");

	for (size_t index = 0; memory && index < MOST_SPANS && !error && !process->knows_kernel_bytes; index++)
		error = status_read_record(process, fileno(memory), spans[index].start, spans[index].end);
	if (memory)
		fclose(memory);
	/* A child has its parent's until it has run. */
	if (process->has_facts && process->facts.pid != inner_pid(process->pid)) {
		process->facts.totals = (struct status_totals){ 0 };
		process->row_count = 0;
	}
	return error;
}

int process_read(struct process *process, pid_t pid, bool even_plain)
{
	struct span spans[MOST_SPANS] = { 0 };
	int table = -1;

	*process = (struct process){ .pid = pid,
				     .sockets = resize(NULL, 0, sizeof(*process->sockets)),
				     .rows = resize(NULL, 0, sizeof(*process->rows)) };
	int error = read_maps(process, spans);

	if (error && !(error == -ENOEXEC && even_plain))
		return error;
	read_name(process);
	process->parent = process_parent(pid);
	process->namespace = tcp_namespace_of(pid);
	error = read_descriptors(process, &table) ?: error ?: read_status(process, table, spans);
	if (table >= 0)
		close(table);
	struct rlimit locks = read_limit(pid, "Max file locks");

	process->off = off_switch_shows_off(&locks);
	return error;
}

void process_free(struct process *process)
{
	free(process->sockets);
	free(process->rows);
}

const char *process_explain(int error)
{
	switch (error) {
	case -ESRCH:
		return "does not exist";
	case -EACCES:
	case -EPERM:
		return "belongs to another user, or has changed its privileges; run this as root";
	case -ENOEXEC:
		return "does not run under fabsock";
	case -EPROTO:
		return "runs another version of fabsock; use that version's command";
	default:
		return "is in a network namespace whose connections cannot be listed from here";
	}
}

const char *process_release(const struct process *process)
{
	return process->has_facts ? process->facts.release : "unknown";
}

const char *process_settings(const struct process *process, char text[SETTINGS_GIVEN_SIZE])
{
	if (!process->has_facts)
		return "unknown";
	memcpy(text, process->facts.settings, SETTINGS_GIVEN_SIZE);
	for (char *end = text; (end = strchr(end, '\n'));)
		*end = end[1] ? ' ' : '\0';
	return *text ? make_printable(text) : "the defaults";
}

bool process_holds(const struct process *process, uint64_t inode)
{
	return bsearch(&inode, process->sockets, process->socket_count, sizeof(*process->sockets), compare_inodes);
}

const struct status_row *process_row(const struct process *process, uint64_t inode)
{
	return bsearch(&inode, process->rows, process->row_count, sizeof(*process->rows), compare_inodes);
}

bool pid_list_has(const struct pid_list *list, pid_t pid)
{
	for (size_t index = 0; index < list->count; index++)
		if (list->pids[index] == pid)
			return true;
	return false;
}

void pid_list_add(struct pid_list *list, pid_t pid)
{
	list->pids = resize(list->pids, list->count + 1, sizeof(pid));
	list->pids[list->count++] = pid;
}

void pid_list_parse(struct pid_list *list, const char *text)
{
	char item[ITEM_SIZE];
	uint64_t pid;

	while (parse_item(&text, item)) {
		if (!parse_number(item, INT_MAX, &pid) || !pid)
			fail(EXIT_USAGE, "\"%s\" is not a process id; try: $(pidof %s)", item, item);
		if (!pid_list_has(list, pid))
			pid_list_add(list, pid);
	}
}

struct pid_list pid_list_of_all(void)
{
	struct pid_list list = { 0 };
	DIR *folder = opendir("/proc");
	uint64_t pid;

	if (!folder || access("/proc/self/fd", F_OK))
		fail(EXIT_FAILURE, "/proc is not mounted");
	for (struct dirent *entry; (entry = readdir(folder));)
		if (parse_number(entry->d_name, INT_MAX, &pid) && (pid_t)pid != getpid())
			pid_list_add(&list, pid);
	closedir(folder);
	return list;
}
