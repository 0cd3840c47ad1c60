#include "rstream/stream/status_table.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "config.h"
#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/shared.h"
#include "rstream/base/sys.h"

/* The file is sparse, and is mapped a part at a time: mlockall and RLIMIT_AS count every page that is mapped. */
enum { PART_SIZE = 1 << 16, PART_ROWS = PART_SIZE / sizeof(struct status_row), PARTS = STATUS_ROWS / PART_ROWS };

_Static_assert(PART_SIZE % sizeof(struct status_row) == 0, "no row lies across two parts");

struct status_record status_record = { .magic = STATUS_MAGIC, .totals.tag = TOTALS_TAG };
struct status_row status_table_nowhere;

static struct {
	struct lock lock;
	struct status_row *parts[PARTS];
	int fd;
	uint32_t mapped, taken, lowest_free;
	bool kept;
} table = { .lock = LOCK_OF(RANK_STATUS_TABLE), .fd = -1 };

void status_table_start(const char *error)
{
	struct status_facts *facts = &status_record.facts;

	strcpy(facts->release, PACKAGE_VERSION);
	facts->pid = sys(getpid);
	facts->refused = error != NULL;
	strncpy(facts->settings, error ?: settings.given, sizeof facts->settings);
	status_record.version = STATUS_VERSION;
}

static enum reason inline_reason;

static struct status_header *header(void)
{
	return (struct status_header *)table.parts[0];
}

static struct status_row *row_at(uint32_t index)
{
	return &table.parts[index / PART_ROWS][index % PART_ROWS];
}

static uint32_t index_of(const struct status_row *row)
{
	uint32_t part = 0;

	while ((uintptr_t)row - (uintptr_t)table.parts[part] >= PART_SIZE)
		part++;
	return part * PART_ROWS + (row - table.parts[part]);
}

/* Once the descriptor is given up, further rows are private. */
static bool map_part(void)
{
	bool seen = hidden_is(table.fd);
	void *part = mmap(NULL, PART_SIZE, PROT_READ | PROT_WRITE, seen ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS,
			  seen ? table.fd : -1, (off_t)table.mapped * PART_SIZE);

	if (part == MAP_FAILED)
		return false;
	madvise(part, PART_SIZE, MADV_DONTFORK);
	table.parts[table.mapped++] = part;
	return true;
}

static void close_table(void)
{
	while (table.mapped)
		munmap(table.parts[--table.mapped], PART_SIZE);
	hidden_close(&table.fd);
}

static void close_if_unused(void)
{
	if (!table.taken && !(table.kept && hidden_is(table.fd)))
		close_table();
}

void status_table_keep(bool kept)
{
	lock(&table.lock);
	table.kept = kept;
	close_if_unused();
	unlock(&table.lock);
}

static bool open_table(void)
{
	table.fd = shared_create(STATUS_NAME, STATUS_ROWS * sizeof(struct status_row));
	if (table.fd < 0 || !map_part()) {
		status_record.facts.obstacle = reason_of_refusal(table.fd < 0 ? table.fd : -ENOMEM);
		close_table();
		return false;
	}
	status_record.facts.obstacle = inline_reason;
	header()->facts = status_record.facts;
	memcpy(header()->inline_object, status_record.inline_object, STATUS_OBJECT_SIZE);
	header()->version = STATUS_VERSION;
	table.lowest_free = STATUS_HEADER_ROWS;
	return true;
}

static bool make_room(void)
{
	if (!table.mapped)
		return open_table();
	return table.taken + STATUS_HEADER_ROWS < table.mapped * PART_ROWS || (table.mapped < PARTS && map_part());
}

/* A reader that finds the sequence even and unchanged has seen all of a change or none of it. */
static void begin_change(struct status_row *row)
{
	row->sequence++;
}

static void end_change(struct status_row *row)
{
	store_release(&row->sequence, load_relaxed(&row->sequence) + 1);
}

static void fill_row(struct status_row *row, uint64_t inode)
{
	begin_change(row);
	store_relaxed(&row->fast_sent, 0);
	store_relaxed(&row->fast_received, 0);
	store_relaxed(&row->reason, REASON_UPGRADING);
	row->settled = 0;
	row->busy_since = clock_now();
	store_release(&row->inode, inode);
	end_change(row);
}

struct status_row *status_table_get(uint64_t inode)
{
	struct status_row *row = &status_table_nowhere;

	lock(&table.lock);
	if (make_room()) {
		while (row_at(table.lowest_free)->inode)
			table.lowest_free++;
		row = row_at(table.lowest_free);
		header()->rows_used = most(header()->rows_used, table.lowest_free + 1);
		fill_row(row, inode);
		table.taken++;
	}
	unlock(&table.lock);
	return row;
}

void status_table_put(struct status_row **row)
{
	if (*row == &status_table_nowhere)
		return;
	lock(&table.lock);
	(*row)->inode = 0;
	table.lowest_free = least(table.lowest_free, index_of(*row));
	table.taken--;
	close_if_unused();
	unlock(&table.lock);
	*row = &status_table_nowhere;
}

void status_table_enter(struct status_row *row, const struct transport *transport)
{
	if (row == &status_table_nowhere || row->transport.path != PATH_KERNEL)
		return;
	lock(&table.lock);
	begin_change(row);
	row->transport = *transport;
	end_change(row);
	header()->facts.totals.upgrades[transport->path] = ++status_record.facts.totals.upgrades[transport->path];
	unlock(&table.lock);
}

void status_table_count_wrong_proof(void)
{
	lock(&table.lock);
	status_record.facts.totals.wrong_proofs++;
	if (table.mapped)
		header()->facts.totals.wrong_proofs = status_record.facts.totals.wrong_proofs;
	unlock(&table.lock);
}

void status_table_leave(struct status_row *row, enum path path, enum reason reason)
{
	struct status_totals *totals = &status_record.facts.totals;

	if (row == &status_table_nowhere)
		return;

	uint64_t bytes = row->fast_sent + row->fast_received - row->settled;

	lock(&table.lock);
	if (row->transport.path != PATH_KERNEL && reason < REASON_COUNT)
		header()->facts.totals.handbacks[reason] = ++totals->handbacks[reason];
	totals->bytes[path] += bytes;
	begin_change(row);
	row->carried[path - 1] += bytes;
	row->settled += bytes;
	row->transport = (struct transport){ 0 };
	row->queued = row->memory = 0;
	end_change(row);
	unlock(&table.lock);
}

void status_table_name_inline_object(const char name[STATUS_OBJECT_SIZE], enum reason reason)
{
	lock(&table.lock);
	memcpy(status_record.inline_object, name, STATUS_OBJECT_SIZE);
	status_record.facts.obstacle = inline_reason = reason;
	if (table.mapped) {
		memcpy(header()->inline_object, name, STATUS_OBJECT_SIZE);
		header()->facts.obstacle = reason;
	}
	unlock(&table.lock);
}

void status_table_hide(void)
{
	lock(&table.lock);
	hidden_close(&table.fd);
	close_if_unused();
	unlock(&table.lock);
}

void status_table_fall_silent(void)
{
	int fd = shared_create(STATUS_SILENT_NAME, 1);

	sys(mmap, NULL, 1, PROT_NONE, MAP_PRIVATE, fd, 0);
	hidden_close(&fd);
	status_table_hide();
}

void status_table_forget(void)
{
	status_record.facts.totals = (struct status_totals){ 0 };
	memset(status_record.kernel, 0, sizeof status_record.kernel);
	status_record.facts.pid = sys(getpid);
	table = (typeof(table)){ .lock = LOCK_OF(RANK_STATUS_TABLE), .fd = -1 };
}
