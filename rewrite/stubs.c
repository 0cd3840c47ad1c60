#include "rewrite/stubs.h"

#include <string.h>
#include <sys/mman.h>

#include "rewrite/entry.h"
#include "rewrite/go/entry.h"
#include "scan/x86.h"

enum { PAGE = 4096, JUMP = 0xe9, ATTEMPTS = 1024, WIDEST_CODE = 1 << 28 };
/* A slot has room for the moved instruction at any of its first 256 bytes, and then for the stub and its pointer. */
enum { SLOT_SIZE = 384, STUB_AT = 320, POINTER_AT = SLOT_SIZE - sizeof(void *) };

static bool claim(struct stub_area *area, uintptr_t start, uintptr_t end)
{
	void *wanted = (void *)(start / PAGE * PAGE);
	size_t size = end - (uintptr_t)wanted;
	void *got = mmap(wanted, size, PROT_READ | PROT_WRITE,
			 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE, -1, 0);

	/* A kernel before 4.17 takes the address for a hint. */
	if (got != MAP_FAILED && got != wanted)
		munmap(got, size);
	if (got != wanted)
		return false;
	madvise(got, size, MADV_NOHUGEPAGE);
	*area = (struct stub_area){ got, size };
	return true;
}

/*
 * A distance to try, of 1 to 1.5 GiB. Stubs lie below the code if there is room, and else so far above it that the heap
 * of a program at a low address can still grow.
 */
static int32_t far_distance(const struct plan *plan, int attempt)
{
	int32_t size = (3 << 29) - attempt * ((1 << 29) / ATTEMPTS);

	return (uintptr_t)plan->patches[0].place > INT32_MAX ? -size : size;
}

static uint8_t *slot_of(const struct stubs *stubs, size_t index)
{
	return stubs->slots.start + index * SLOT_SIZE;
}

/* Where the first jump's distance has e9 for its low byte. */
static uint8_t *copy_of(const struct stubs *stubs, const struct plan *plan, size_t index)
{
	uint8_t *slot = slot_of(stubs, index);

	return slot + (uint8_t)((uintptr_t)plan->patches[index].place + JUMP_SIZE + JUMP - (uintptr_t)slot);
}

#define PUT(at, text) ((uint8_t *)mempcpy(at, text, sizeof(text) - 1))

static uint8_t *put_word(uint8_t *at, intptr_t value)
{
	return mempcpy(at, &(int32_t){ (int32_t)value }, sizeof(int32_t));
}

/* For an instruction that ends with the distance. */
static uint8_t *put_distance(uint8_t *at, const uint8_t *target)
{
	return put_word(at, (intptr_t)target - (intptr_t)(at + sizeof(int32_t)));
}

size_t stubs_jumps(const struct stubs *stubs, const struct plan *plan, size_t index, uint8_t jumps[1 + JUMP_SIZE])
{
	const struct patch *patch = &plan->patches[index];
	bool overlapping = patch->kind == PATCH_IN_INSTRUCTION;
	const uint8_t *target = overlapping ? copy_of(stubs, plan, index) : slot_of(stubs, index) + STUB_AT;

	*put_word(PUT(jumps, "\xe9"), (intptr_t)target - (intptr_t)(patch->place + JUMP_SIZE)) = stubs->top_byte;
	return JUMP_SIZE + overlapping;
}

/* Places and slots both ascend. So relays do, and are no closer together than their places. */
static uintptr_t relay_of(const struct stubs *stubs, const struct plan *plan, size_t index)
{
	uintptr_t end = (uintptr_t)plan->patches[index].place + JUMP_SIZE;
	uint32_t first = (uintptr_t)copy_of(stubs, plan, index) - end;

	return end + 1 + (int32_t)((uint32_t)stubs->top_byte << 24 | first >> 8);
}

static bool claim_areas(struct stubs *stubs, const struct plan *plan)
{
	bool has_relays = false;

	for (int attempt = 0; !stubs->slots.start && attempt < ATTEMPTS; attempt++) {
		uintptr_t start = ((uintptr_t)plan->patches[0].place + far_distance(plan, attempt)) / PAGE * PAGE;

		claim(&stubs->slots, start, start + plan->count * SLOT_SIZE);
	}
	for (size_t i = 0; i < plan->count; i++)
		has_relays |= plan->patches[i].kind == PATCH_IN_INSTRUCTION;
	for (int attempt = 0; has_relays && stubs->slots.start && attempt < ATTEMPTS; attempt += ATTEMPTS / 32) {
		stubs->top_byte = (uint32_t)far_distance(plan, attempt) >> 24;
		if (claim(&stubs->relays, relay_of(stubs, plan, 0), relay_of(stubs, plan, plan->count - 1) + JUMP_SIZE))
			return true;
	}
	return stubs->slots.start && !has_relays;
}

static const uint8_t *put_pointer(uint8_t *slot, void (*entry)(void))
{
	return memcpy(slot + POINTER_AT, &entry, sizeof entry);
}

static void write_stub(uint8_t *slot, const struct patch *patch)
{
	uint8_t *at = PUT(slot + STUB_AT, "\x48\x8d\x64\x24\x80"); /* lea -128(%rsp), %rsp: past the red zone */

	at = put_distance(PUT(at, "\xff\x15"), put_pointer(slot, site_entry)); /* call *entry */
	at = PUT(at, "\x48\x8d\xa4\x24\x80\x00\x00\x00"); /* lea 128(%rsp), %rsp */
	at = PUT(at, "\xe3\x02\x0f\x05"); /* jrcxz 1f; syscall; 1: */
	put_distance(PUT(at, "\xe9"), patch->site + SYSCALL_SIZE);
}

static void write_go_stub(uint8_t *slot, const struct patch *patch)
{
	uint8_t *at = mempcpy(slot + STUB_AT, patch->place, patch->size);

	at = put_distance(PUT(at, "\x48\x8d\x0d"), patch->site); /* lea site(%rip), %rcx */
	put_distance(PUT(at, "\xff\x25"), put_pointer(slot, go_entry)); /* jmp *entry */
}

/* False if what it refers to is out of reach from there. */
static bool copy_instruction(uint8_t *copy, const struct patch *patch)
{
	struct x86_instruction instruction = x86_decode(patch->place, patch->size);
	intptr_t distance = instruction.distance + ((intptr_t)patch->place - (intptr_t)copy);

	put_distance(PUT(mempcpy(copy, patch->place, patch->size), "\xe9"), patch->place + patch->size);
	if (instruction.distance_size)
		put_word(copy + instruction.distance_at, distance);
	return !instruction.distance_size || distance == (int32_t)distance;
}

static bool make_executable(struct stub_area area)
{
	return !area.start || !mprotect(area.start, area.size, PROT_READ | PROT_EXEC);
}

enum reason stubs_make(struct stubs *stubs, const struct plan *plan)
{
	*stubs = (struct stubs){ 0 };
	if (plan->patches[plan->count - 1].place - plan->patches[0].place > WIDEST_CODE)
		return REASON_UNSAFE_SITE;
	if (!claim_areas(stubs, plan))
		return REASON_MEMORY;
	for (size_t i = 0; i < plan->count; i++) {
		const struct patch *patch = &plan->patches[i];

		(patch->kind == PATCH_GO ? write_go_stub : write_stub)(slot_of(stubs, i), patch);
		if (patch->kind != PATCH_IN_INSTRUCTION)
			continue;
		if (!copy_instruction(copy_of(stubs, plan, i), patch))
			return REASON_UNSAFE_SITE;
		put_distance(PUT((uint8_t *)relay_of(stubs, plan, i), "\xe9"), slot_of(stubs, i) + STUB_AT);
	}
	return make_executable(stubs->slots) && make_executable(stubs->relays) ? REASON_NONE : REASON_SEALED_CODE;
}

void stubs_free(const struct stubs *stubs)
{
	if (stubs->slots.start)
		munmap(stubs->slots.start, stubs->slots.size);
	if (stubs->relays.start)
		munmap(stubs->relays.start, stubs->relays.size);
}
