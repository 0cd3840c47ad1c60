/* Programs that give up rights, and those that close or ration their descriptors. */
#include <dirent.h>
#include <grp.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>

#include "tests/scenarios/scenario.h"

#define ALLOW(name) BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##name, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)

static struct sock_filter only_bytes[] = {
	BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
	ALLOW(read),
	ALLOW(write),
	ALLOW(ppoll),
	ALLOW(close),
	ALLOW(exit_group),
	BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
};
static struct sock_fprog filter = { ARRAY_LENGTH(only_bytes), only_bytes };

/* Enough calls to make any stream busy. */
static void talk_a_lot(int fd)
{
	for (int i = 0; i < 1000; i++) {
		CHECK(ppoll(&(struct pollfd){ fd, POLLOUT, 0 }, 1, NULL, NULL) == 1);
		round_trip(fd);
	}
}

static void work_confined(int fd)
{
	MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
	carry_on(fd);
	talk_a_lot(fd);
	MUST(close(fd));
	_exit(0);
}

SCENARIO(seccomp_filter_by_prctl)
{
	skip_if_sanitized();
	work_confined(open_loaded());
}

SCENARIO(seccomp_filter_for_all_threads)
{
	skip_if_sanitized();
	int fd = open_loaded();

	MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter) == 0);
	carry_on(fd);
	talk_a_lot(fd);
	exit(0);
}

SCENARIO(seccomp_filter_in_a_child)
{
	skip_if_sanitized();
	int fd = open_loaded();

	CHECK(reap(in_child(work_confined, fd)) == 0);
	round_trip(fd);
	finish(fd);
}

SCENARIO(seccomp_strict_mode)
{
	skip_if_sanitized();
	int fd = open_loaded();

	if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT))
		skip("a filter is in force already");
	carry_on(fd);
	syscall(SYS_exit, 0);
}

static void need_root(void)
{
	if (geteuid())
		skip("it needs root");
}

SCENARIO(capabilities_are_kept_across_setuid)
{
	struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3, 0 };
	struct __user_cap_data_struct rights[2] = { { 1 << CAP_SETGID, 1 << CAP_SETGID, 0 } };

	skip_if_sanitized();
	need_root();
	int fd = open_loaded();

	MUST(prctl(PR_SET_KEEPCAPS, 1, 0, 0, 0));
	carry_on(fd);
	talk_a_lot(fd);
	MUST(setuid(NOBODY));
	talk_a_lot(fd);
	MUST(syscall(SYS_capset, &header, rights));
	talk_a_lot(fd);
	MUST(setgid(NOBODY));
	MUST(setgroups(0, NULL));
	round_trip(fd);
	finish(fd);
}

SCENARIO(effective_user_goes_back_and_forth)
{
	need_root();
	int fd = open_loaded();

	MUST(setegid(NOBODY));
	MUST(seteuid(NOBODY));
	carry_on(fd);
	load(fd);
	MUST(setresuid(0, 0, 0));
	MUST(setregid(0, 0));
	carry_on(fd);
	expect_fast(fd);
	finish(fd);
}

SCENARIO(chroot_in_mid_stream)
{
	skip_if_sanitized();
	int fd = open_loaded();

	enter_empty_root();
	carry_on(fd);
	talk_a_lot(fd);
	finish(fd);
}

SCENARIO(no_root_folder_and_no_new_threads)
{
	skip_if_sanitized();
	need_root();
	int fd = open_cold(NULL);

	enter_empty_root();
	MUST(setuid(NOBODY));
	MUST(setrlimit(RLIMIT_NPROC, &(struct rlimit){ 0, 0 }));
	talk_a_lot(fd);
	finish(fd);
}

SCENARIO(setns_needs_a_single_thread)
{
	skip_if_sanitized();
	int space = MUST(open("/proc/self/ns/mnt", O_RDONLY));

	if (setns(space, CLONE_NEWNS))
		skip("setns is not allowed");
	int fd = open_loaded();

	MUST(setns(space, CLONE_NEWNS));
	carry_on(fd);
	finish(fd);
}

SCENARIO(stream_outlives_its_process_leaving_the_network)
{
	int fd = open_loaded();

	if (unshare(CLONE_NEWNET))
		skip("unshare is not allowed");
	carry_on(fd);
	talk_a_lot(fd);
	finish(fd);
}

static void limit_descriptors(rlim_t limit)
{
	MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ limit, limit }));
}

static void close_what_proc_lists(int above)
{
	DIR *listing = opendir("/proc/self/fd");

	CHECK(listing);
	for (struct dirent *entry; (entry = readdir(listing));)
		if (atoi(entry->d_name) > above && atoi(entry->d_name) != dirfd(listing))
			close(atoi(entry->d_name));
	closedir(listing);
}

SCENARIO(every_way_to_close_all_other_descriptors)
{
	limit_descriptors(1024);
	int fd = open_stream(NULL);

	for (int way = 0; way < 5; way++) {
		load(fd);
		if (way == 0)
			closefrom(fd + 1);
		if (way == 1)
			MUST(close_range(fd + 1, ~0U, 0));
		if (way == 2)
			MUST(syscall(SYS_close_range, fd + 1, ~0U, 0));
		if (way == 3)
			close_what_proc_lists(fd);
		for (int other = fd + 1; way == 4 && other < 1024; other++)
			FAILS(close(other), EBADF);
		carry_on(fd);
		expect_fast(fd);
	}
	finish(fd);
}

SCENARIO(close_range_closes_or_marks_the_stream)
{
	int fd = open_loaded();

	MUST(close_range(3, ~0U, CLOSE_RANGE_CLOEXEC));
	carry_on(fd);
	MUST(close_range(3, ~0U, 0));
	FAILS(write(fd, "", 1), EBADF);
	CHECK(reap(peer) == 0);
}

SCENARIO(dup2_onto_every_number)
{
	limit_descriptors(512);
	int fd = open_loaded(), null = MUST(open("/dev/null", O_RDWR));

	for (int number = 511; number > 8; number--)
		CHECK(dup2(null, number) == number);
	carry_on(fd);
	for (int number = 511; number > 8; number--)
		CHECK(write(number, "x", 1) == 1 && close(number) == 0);
	finish(fd);
}

SCENARIO(every_descriptor_under_the_limit_can_be_had)
{
	limit_descriptors(512);
	int fd = open_loaded(), count = 4;

	while (dup(STDERR_FILENO) >= 0)
		count++;
	CHECK(errno == EMFILE && count == 512);
	carry_on(fd);
	talk_a_lot(fd);
	finish(fd);
}

SCENARIO(tiny_descriptor_limit)
{
	limit_descriptors(8);
	int fd = open_cold(NULL);

	talk_a_lot(fd);
	finish(fd);
}

SCENARIO(descriptor_limit_is_lowered_in_mid_stream)
{
	int fd = open_loaded();

	limit_descriptors(1024);
	carry_on(fd);
	expect_fast(fd);
	load(fd);
	limit_descriptors(0);
	carry_on(fd);
	finish(fd);
}

SCENARIO(program_has_no_children_but_its_own)
{
	finish(open_stream(NULL));
	FAILS(waitpid(-1, NULL, WNOHANG | __WALL), ECHILD);
}
