/*
 * The link over shared memory: a ring for each direction. docs/formats/shm.md has the layout.
 *
 * Ordering. A side commits with a compare-and-swap on its offset word, which publishes its copy, fails once the word is
 * frozen, and comes before its load of the other side's doorbells. A sleeper sets its doorbell and then loads the
 * offset word. So either the sleeper sees the commit or the committer sees the doorbell.
 */
#pragma once

#include "rstream/link/link.h"
#include "rstream/link/shm/copy_nontemporal.h"
#include "rstream/link/ticks.h"

enum { SHM_VERSION = 2, SHM_NOTICE_WORDS = 8 };

#define SHM_FROZEN (UINT64_C(1) << 63)
/* Only one side may deliver the residue of a frozen direction; the first to set its bit in the tail does. */
#define SHM_REPLAYED (UINT64_C(1) << 62)
#define SHM_SALVAGED (UINT64_C(1) << 61)
#define SHM_OFFSET (SHM_SALVAGED - 1)

struct shm_time {
	_Atomic uint64_t at, kernel_write;
};

struct shm_direction {
	_Alignas(128) _Atomic uint64_t head;
	_Atomic uint64_t origin; /* moves only while the ring is empty */
	/* Stored before the head moves, on its cache line, for a reader that wants times. */
	struct shm_time oldest, newest; /* of the last write that found the ring empty, and of the last of all */
	_Atomic uint64_t newest_offset;
	_Atomic uint64_t consumed; /* the other direction's tail, which saves its writer a cache miss */
	/* Past the head while bytes are staged. It is frozen before the head, which then stands for the greater. */
	_Alignas(64) _Atomic uint64_t staged_end;
	_Alignas(128) _Atomic uint64_t tail;
	_Alignas(128) _Atomic uint32_t reader_doorbells;
	_Atomic uint32_t writer_doorbells;
	_Atomic uint32_t wants_times;
	/* The rest belongs to the stream at the writing side. */
	_Alignas(128) _Atomic uint32_t ticket;
	_Atomic uint64_t notice[SHM_NOTICE_WORDS];
};

struct shm_header {
	uint32_t version, window;
	struct shm_direction directions[2];
};

/* The words of a notice. */
enum { SHM_NOTICE_FLAGS, SHM_NOTICE_REASON, SHM_NOTICE_START, SHM_NOTICE_FROM, SHM_NOTICE_TO, SHM_NOTICE_DESCRIPTOR };

struct shm_link {
	struct link link;
	struct shm_direction *tx, *rx;
	struct copier copier;
	uint32_t rewind_after, rewind_retry;
	uint64_t dated_at, wrote_at; /* the last write that was given a time, and the last of all */
	uint64_t staged_end; /* as we last stored it */
	/* Called by `close`, with the memory. */
	void (*dispose)(struct shm_link *shm, void *memory);
};

static inline size_t shm_size(uint32_t window)
{
	return SHM_HEADER_SIZE + 2 * (size_t)window;
}

/* Side 0 brings zeroed memory of shm_size(window) and formats it. False when side 1 finds another format. */
bool shm_open_link(struct shm_link *shm, void *memory, uint32_t window, int side);

/* Both sides, before any byte: has the first ring begin at this offset of the header page, which saves a page. */
void shm_tuck_first_ring(struct shm_link *shm, void *memory, size_t offset, int side);
/* Makes memory that both sides have let go of fit for shm_open_link again. */
void shm_wipe(void *memory);
/* Adds the doorbells of the peer's readers to those that are due, as a write would. */
void shm_call_readers(struct link *link);

static inline struct shm_link *shm_of(struct link *link)
{
	return container_of(link, struct shm_link, link);
}
