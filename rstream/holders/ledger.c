#include "rstream/holders/ledger.h"

#include <errno.h>
#include <sys/shm.h>

#include "rstream/base/sys.h"
#include "rstream/holders/share.h"
#include "rstream/holders/stamp.h"

enum { VERSION = 1, ENTRIES = 1022 };
/* The low bits of an entry's state. Above them, an ending one has a process id, and an expected one a key. */
enum { FREE, HELD, ENDING, EXPECTED, KIND_BITS = 2, KIND_MASK = 3 };

struct entry {
	_Atomic uint64_t state, loan;
};

struct ledger {
	uint32_t version;
	_Atomic uint32_t used; /* no entry from here on was ever made */
	_Atomic uint64_t loans;
	_Atomic uint64_t additions; /* moves after an entry is made, and before the one that vouches for it ends */
	struct entry entries[ENTRIES];
};

static struct ledger *_Atomic ledger;
static int ledger_id;
static struct entry *_Atomic ours, *childs;
static _Atomic bool defaulted;

static uint64_t state_of(unsigned kind, uint64_t detail)
{
	return detail << KIND_BITS | kind;
}

static bool change(struct entry *entry, uint64_t from, uint64_t to)
{
	return atomic_compare_exchange_strong(&entry->state, &from, to);
}

static struct entry *end_of(struct ledger *book)
{
	uint32_t used = book->used;

	return book->entries + least(used, ENTRIES);
}

static struct ledger *attach(int id)
{
	long address = sys(shmat, id, NULL, 0);

	return address < 0 ? NULL : (struct ledger *)address;
}

/* System V memory needs no descriptor, and Linux lets it be attached by its id after it is marked for removal. */
static bool open_ledger(void)
{
	if (ledger)
		return true;
	ledger_id = sys(shmget, IPC_PRIVATE, sizeof(struct ledger), IPC_CREAT | 0600);
	if (ledger_id < 0)
		return false;

	struct ledger *book = attach(ledger_id);

	sys(shmctl, ledger_id, IPC_RMID, NULL);
	if (book)
		book->version = VERSION;
	ledger = book;
	return book;
}

/* Frees the entry of a process that has ended. */
static bool is_free(struct entry *entry)
{
	uint64_t state = entry->state;
	int process = (int)(state >> KIND_BITS);

	if ((state & KIND_MASK) == ENDING && process > 0 && sys(kill, process, 0) == -ESRCH)
		return change(entry, state, FREE);
	return state == FREE;
}

static struct entry *add_entry(uint64_t loan)
{
	for (uint32_t i = 0; i < ENTRIES; i++) {
		struct entry *entry = &ledger->entries[i];
		uint32_t used = ledger->used;

		if (!is_free(entry) || !change(entry, FREE, HELD))
			continue;
		entry->loan = loan;
		while (used <= i && !atomic_compare_exchange_weak(&ledger->used, &used, i + 1))
			continue;
		ledger->additions++;
		return entry;
	}
	return NULL;
}

static uint64_t add_expected(uint64_t state)
{
	uint64_t loan = ++ledger->loans;
	struct entry *added = add_entry(loan);

	if (!added)
		return 0;
	/* Programs with one key may take each other's entries, so all of those must cover the latest loan. */
	for (struct entry *entry = ledger->entries; entry < end_of(ledger); entry++)
		if (entry->state == state)
			entry->loan = loan;
	added->state = state;
	return loan;
}

uint64_t ledger_expect(uint64_t key)
{
	lock(&share_lock);
	uint64_t loan = open_ledger() ? add_expected(state_of(EXPECTED, key)) : 0;

	unlock(&share_lock);
	return loan;
}

static struct entry *take_expected(struct ledger *book, uint64_t key, uint64_t state)
{
	for (struct entry *entry = book->entries; entry < end_of(book); entry++)
		if (entry->state == state_of(EXPECTED, key) && change(entry, state_of(EXPECTED, key), state))
			return entry;
	return NULL;
}

void ledger_withdraw(uint64_t key)
{
	take_expected(ledger, key, FREE);
}

bool ledger_stamp(int fd)
{
	return stamp_lent(fd, ledger_id);
}

bool ledger_is_repaid(uint64_t loan)
{
	uint64_t additions = ledger->additions;

	for (struct entry *entry = ledger->entries; entry < end_of(ledger); entry++)
		if (!is_free(entry) && entry->loan >= loan)
			return false;
	/* A borrower may have made an entry behind this look, and ended its own ahead of it. */
	return ledger->additions == additions;
}

static bool looks_like_ledger(int id)
{
	struct shmid_ds segment;

	return sys(shmctl, id, IPC_STAT, &segment) == 0 && segment.shm_segsz == sizeof(struct ledger) &&
	       segment.shm_perm.cuid == sys(geteuid);
}

/* The first process in another PID namespace has no parent there. Its ids would mean nothing to the others. */
static bool shares_process_ids(void)
{
	return sys(getppid) != 0;
}

bool ledger_take_over(int fd, uint64_t key)
{
	uint64_t id;

	if (ledger || defaulted || !stamp_read(fd, STAMP_LENT, &id) || !shares_process_ids() ||
	    !looks_like_ledger((int)id))
		return false;

	struct ledger *book = attach((int)id);

	if (!book)
		return false;
	ours = book->version == VERSION ? take_expected(book, key, HELD) : NULL;
	if (!ours) {
		sys(shmdt, book);
		return false;
	}
	ledger_id = (int)id;
	ledger = book;
	return true;
}

/* The order of these steps and of ledger_default's leaves the entry held, however two threads meet. */
static void set_state(uint64_t state)
{
	lock(&share_lock);
	struct entry *entry = state == FREE ? atomic_exchange(&ours, NULL) : ours;

	if (entry)
		entry->state = state;
	if (entry && state != FREE && !ours)
		entry->state = HELD;
	unlock(&share_lock);
}

void ledger_default(void)
{
	struct entry *entry = atomic_exchange(&ours, NULL);

	defaulted = true;
	if (entry)
		entry->state = HELD;
}

void ledger_repay(void)
{
	set_state(FREE);
}

void ledger_end_with_process(void)
{
	if (ours)
		set_state(state_of(ENDING, sys(getpid)));
}

void ledger_pass_on(uint64_t key)
{
	set_state(state_of(EXPECTED, key));
}

void ledger_stay(void)
{
	set_state(HELD);
}

void ledger_before_fork(void)
{
	struct entry *entry = ours;

	childs = entry ? add_entry(entry->loan) : NULL;
	if (entry && !childs)
		ledger_default();
}

void ledger_after_fork_in_child(void)
{
	ours = ours && shares_process_ids() ? childs : NULL;
	if (ours || !ledger)
		return;
	sys(shmdt, ledger);
	ledger = NULL;
}
