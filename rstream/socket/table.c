#include "rstream/socket/table.h"

#include "rstream/base/pool.h"
#include "rstream/base/sys.h"

enum { FIRST_CAPACITY = 1024, LOW_PROCESS_IDS = 1024 };

static struct file *_Atomic first_entries[FIRST_CAPACITY];
static _Atomic int capacity = FIRST_CAPACITY;

struct file *_Atomic *_Atomic table = first_entries;
_Atomic int table_end;
struct lock table_lock = LOCK_OF(RANK_TABLE);
_Atomic bool table_open;

static long process;
static bool leader_has_robust_list;

/* libc gives the kernel one for each of its threads, and a vfork child starts with none. */
static bool has_robust_list(void)
{
	void *head = NULL;

	return sys(get_robust_list, 0, &head, &(size_t){ 0 }) == 0 && head;
}

void table_adopt_process(void)
{
	process = sys(getpid);
	if (process < LOW_PROCESS_IDS)
		register_robust_list();
	leader_has_robust_list = process < LOW_PROCESS_IDS && has_robust_list();
	guard.vforked = false;
}

/* A new PID namespace counts from 1 again, so a child there may have its parent's id if that is low. */
static bool has_id_of_parent(void)
{
	return leader_has_robust_list && !has_robust_list() && sys(gettid) == process;
}

/* By the latest vfork child. A number that finds no room is taken for the table's file, which only loses its speed. */
static THREAD_LOCAL struct {
	int child, count, fds[14];
} replaced;

bool table_in_vfork_child(void)
{
	guard.vforked = sys(getpid) != process || has_id_of_parent();
	if (!guard.vforked)
		replaced.count = 0;
	return guard.vforked;
}

void table_note_replaced(int fd)
{
	int child = sys(getpid);

	if (replaced.child != child)
		replaced.count = 0;
	replaced.child = child;
	if (table_peek(fd) && !table_is_replaced(fd) && replaced.count < (int)ARRAY_LENGTH(replaced.fds))
		replaced.fds[replaced.count++] = fd;
}

bool table_is_replaced(int fd)
{
	for (int i = 0; guard.vforked && i < replaced.count; i++)
		if (replaced.fds[i] == fd)
			return replaced.child == sys(getpid);
	return false;
}

static void grow(int fd)
{
	int larger = capacity;

	while (larger <= fd)
		larger *= 2;

	struct file *_Atomic *entries = pages_get(larger * sizeof *entries);

	if (!entries)
		return;
	for (int i = 0; i < table_end; i++)
		store_relaxed(&entries[i], table[i]);
	table = entries;
	capacity = larger;
}

bool table_reserve(int fd)
{
	if (unlikely(fd >= capacity) && fd < TABLE_SIZE) {
		lock(&table_lock);
		if (fd >= capacity)
			grow(fd);
		unlock(&table_lock);
	}
	return fd < capacity;
}

void table_enter(int fd, struct file *file)
{
	file->descriptors++;
	table_end = most(table_end, fd + 1);
	store_release(&table[fd], file);
}

int table_other_descriptor(const struct file *file, int fd)
{
	for (int other = 0; other < table_end; other++)
		if (other != fd && table[other] == file)
			return other;
	return -1;
}
