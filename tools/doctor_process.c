/* fabsock doctor --pid */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "rstream/base/log.h"
#include "tools/census.h"
#include "tools/command.h"
#include "tools/doctor.h"
#include "tools/program.h"

/* The entry of LD_PRELOAD that names the library, in the environment that the process was started with. */
static bool find_preload_entry(pid_t pid, char entry[PATH_MAX])
{
	FILE *environment = process_open(pid, "environ");
	char *variable = NULL;
	size_t size = 0;

	*entry = '\0';
	while (environment && getdelim(&variable, &size, '\0', environment) > 0) {
		char *list = variable;

		if (strcmp(strsep(&list, "="), "LD_PRELOAD") != 0)
			continue;
		for (const char *item; (item = strsep(&list, ": "));)
			if (strstr(item, "libfabsock"))
				snprintf(entry, PATH_MAX, "%s", item);
	}
	if (environment)
		fclose(environment);
	free(variable);
	return *entry;
}

static void explain_absence(pid_t pid)
{
	char entry[PATH_MAX], inside[PATH_MAX + 32];
	struct statvfs system = { 0 };

	if (!find_preload_entry(pid, entry)) {
		say(PROBLEM, "library", "not loaded, and its environment shows no LD_PRELOAD that names it");
		mend("restart it with fabsock run -- COMMAND, or see \"systemd\" in fabsock(7); a launcher may clear "
		     "the environment");
		return;
	}
	snprintf(inside, sizeof(inside), "/proc/%d/root%s", pid, entry);
	if (*entry == '/' && statvfs(inside, &system)) {
		say(PROBLEM, "library", "not loaded: the process's file system has no %s", entry);
		mend("correct LD_PRELOAD, or mount the library there, and restart it");
	} else if (system.f_flag & ST_NOEXEC) {
		say(PROBLEM, "library", "not loaded: its sandbox forbids executing %s", entry);
		mend("install fabsock under /usr/lib, or add the folder to the unit's ExecPaths, and restart it");
	} else {
		say(PROBLEM, "library", "not loaded, though LD_PRELOAD names %s", entry);
		mend("see the loader's message in its log; its user must be able to read the file, which must be built "
		     "for its libc");
	}
}

/* False when nothing more is worth checking. */
static bool check_library(const struct process *process)
{
	struct reach reach = program_reach(process->pid);
	/* In a process that has the library, its streams tell whether other inline calls matter. */
	bool is_blocked = *process->library ? reach.obstacle == OBSTACLE_GO : reach.obstacle;

	if (is_blocked) {
		say(PROBLEM, "program", "%s %s%s%s", process->program, obstacle_words(reach.obstacle),
		    reach.obstacle == OBSTACLE_INLINE ? ", in " : "",
		    reach.obstacle == OBSTACLE_INLINE ? reach.object : "");
		mend("%s", obstacle_remedy(reach.obstacle));
		return false;
	}
	if (!*process->library) {
		explain_absence(process->pid);
		return false;
	}
	say(OK, "library", "%s, version %s", process->library, process_release(process));
	if (strstr(process->library, " (deleted)")) {
		say(NOTE, "library", "it is not the one that is installed now");
		mend("restart the process");
	}
	return true;
}

static void check_settings(const struct process *process)
{
	char text[SETTINGS_GIVEN_SIZE];

	if (process->facts.refused) {
		say(PROBLEM, "settings", "%s", process->facts.settings);
		mend("correct that, and restart it");
	} else if (strcasestr(process->facts.settings, "FABSOCK_TRANSPORT=kernel\n")) {
		say(PROBLEM, "settings", "FABSOCK_TRANSPORT=kernel turns acceleration off");
		mend("remove that setting, and restart it");
	} else {
		say(process->has_facts ? OK : NOTE, "settings", "%s", process_settings(process, text));
	}
	if (process->off) {
		say(PROBLEM, "switch", "it, or a process that started it, was switched off");
		mend("fabsock on %d", process->pid);
	}
}

static void check_sandbox(const struct process *process)
{
	char text[FIELD_SIZE];
	enum reason reason = process->silent ? REASON_SECCOMP : process->facts.obstacle;

	if (reason) {
		say(PROBLEM, "sandbox", "%s", reason_words(reason));
		mend("see \"%s\" under REASONS in fabsock(7)", reason_name(reason));
	} else if (atoi(process_field(process->pid, "status", "Seccomp:", text))) {
		say(NOTE, "sandbox",
		    "it was started under a seccomp filter, which must allow AF_UNIX, eventfd and memfd_create");
	}
}

static bool is_in_other_namespace(pid_t pid, const char *kind)
{
	char theirs[64], ours[64];
	struct stat their_file, our_file;

	snprintf(theirs, sizeof(theirs), "/proc/%d/ns/%s", pid, kind);
	snprintf(ours, sizeof(ours), "/proc/self/ns/%s", kind);
	return !stat(theirs, &their_file) && !stat(ours, &our_file) && their_file.st_ino != our_file.st_ino;
}

static void check_namespaces(const struct process *process)
{
	if (is_in_other_namespace(process->pid, "net") && !strstr(process->facts.settings, "FABSOCK_MEET=")) {
		say(NOTE, "namespace", "it has another network namespace, so peers outside that count as other hosts");
		mend("for shared memory with them, give both ends one folder in FABSOCK_MEET");
	}
	if (is_in_other_namespace(process->pid, "user"))
		say(NOTE, "namespace",
		    "it has another user namespace, so peers whose users that hides must prove who they are");
}

/* A peer's silence has its cause in the peer. */
static void check_peer(const struct census *census, const struct found_stream *stream)
{
	const struct tcp_connection *other_end = census_other_end(census, stream);
	struct pid_list all = pid_list_of_all();
	bool found = false;

	for (size_t index = 0; other_end && index < all.count && !found; index++) {
		struct process peer;
		int error = process_read(&peer, all.pids[index], true);

		found = process_holds(&peer, other_end->inode);
		if (found) {
			say(NOTE, "peer", "it is process %d, %s, which %s", peer.pid, peer.program,
			    error ? process_explain(error) : "runs under fabsock");
			mend("fabsock doctor --pid %d", peer.pid);
		}
		process_free(&peer);
	}
	free(all.pids);
}

static bool is_harmless(unsigned reason)
{
	return reason == REASON_NOT_BUSY || reason == REASON_UPGRADING || reason == REASON_IDLE ||
	       reason == REASON_CLOSED;
}

/* The library has not scanned a process whose busy streams it never saw. */
static void name_inline_object(const struct process *process)
{
	struct reach reach = program_reach(process->pid);
	const char *object = process->row_count ? process->inline_object : reach.object;

	say(NOTE, "inline", "%s has system call instructions of its own, or code that cannot be read",
	    *object ? object : "the program itself");
	mend("%s", obstacle_remedy(OBSTACLE_INLINE));
}

static void check_streams(const struct process *process)
{
	pid_t pid = process->pid;
	struct census census = census_take(&(struct pid_list){ &pid, 1 }, true);
	const struct found_stream *examples[REASON_COUNT + 1] = { 0 };
	size_t counts[REASON_COUNT + 1] = { 0 }, fast = 0;

	for (const struct found_stream *each = census.streams; each < census.streams + census.count; each++) {
		unsigned reason = least(each->row.reason, REASON_COUNT);

		if (each->row.transport.path != PATH_KERNEL) {
			fast++;
			continue;
		}
		counts[reason]++;
		examples[reason] = each;
	}
	if (census.count)
		say(fast ? OK : NOTE, "streams", "%zu of %zu are on a fast path", fast, census.count);
	else
		say(NOTE, "streams", "it has no TCP stream of its own; if its children serve, ask about one of those");
	for (unsigned reason = 0; reason <= REASON_COUNT; reason++) {
		if (!counts[reason])
			continue;
		say(is_harmless(reason) ? NOTE : PROBLEM, "streams", "%zu on the kernel: %s", counts[reason],
		    reason_words(reason));
		mend("see \"%s\" under REASONS in fabsock(7)", reason_name(reason));
		if (reason == REASON_UNSAFE_SITE)
			say(NOTE, "inline", "the site is in %s",
			    *process->inline_object ? process->inline_object : "the program itself");
		if (reason == REASON_INLINE)
			name_inline_object(process);
		if (reason == REASON_NO_PEER || reason == REASON_PEER_LEFT || reason == REASON_PEER_OFF)
			check_peer(&census, examples[reason]);
	}
	census_free(&census);
}

void check_process(pid_t pid)
{
	struct process process;
	int error = process_read(&process, pid, true);

	if (error && error != -ENOEXEC) {
		say(PROBLEM, "process", "%d %s", pid, process_explain(error));
	} else if (check_library(&process)) {
		check_settings(&process);
		check_sandbox(&process);
		check_namespaces(&process);
		check_streams(&process);
	}
	process_free(&process);
}
