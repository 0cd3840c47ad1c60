/*
 * The two bytes of SYSCALL are far more often part of another instruction, or data, than an instruction. Decoding from
 * any earlier byte falls into step with the real instructions after a few of them, so it needs no table of functions.
 */
#include <string.h>

#include "scan/sites.h"
#include "scan/x86.h"

/* How far before a site decoding starts: at first, and if that does not show the number. */
enum { NEAR = 128, FAR = 4096 };
/* Without a number to go by, only so many bytes of usual instructions tell code from data. */
enum { USUAL_RUN = 48 };
enum { SYSCALL_LENGTH = 2, FUTEX = 202, CALLS = 1024 };

#define BIT(name) (1U << X86_##name)
enum { ARGUMENTS = BIT(RDI) | BIT(RSI) | BIT(RDX) | BIT(RCX) | BIT(R8) | BIT(R9) };
enum { SCRATCH = ARGUMENTS | BIT(RAX) | BIT(R10) | BIT(R11) };

/* The constant in each register, or SITE_UNKNOWN. */
struct x86_registers {
	long values[X86_REGISTERS + 1]; /* the last takes what goes to no register */
	long pushed; /* by the last instruction */
};

static void forget(struct x86_registers *registers, unsigned set)
{
	for (; set; set &= set - 1)
		registers->values[__builtin_ctz(set)] = SITE_UNKNOWN;
}

/* Compilers keep the number of futex in a register for the whole of a function, across its jumps. */
static unsigned holding_futex(const struct x86_registers *registers)
{
	unsigned set = 0;

	for (unsigned i = X86_RAX + 1; i < X86_REGISTERS; i++)
		set |= (registers->values[i] == FUTEX) << i;
	return set;
}

static void follow(struct x86_registers *registers, const struct x86_instruction *instruction)
{
	long *target = &registers->values[instruction->target], pushed = registers->pushed;

	registers->pushed = SITE_UNKNOWN;
	switch (instruction->effect) {
	case X86_SET:
		*target = instruction->value;
		break;
	case X86_COPY:
		*target = registers->values[instruction->source];
		break;
	case X86_PUSH:
		registers->pushed = instruction->value;
		break;
	case X86_POP:
		/* An epilogue restores the caller's value, but the code after it still has the function's own. */
		if (pushed != SITE_UNKNOWN || *target != FUTEX)
			*target = pushed;
		break;
	case X86_CALL:
	case X86_LEAVE:
		forget(registers, (instruction->effect == X86_CALL ? SCRATCH : 0xffff) & ~holding_futex(registers));
		break;
	case X86_SYSCALL:
		forget(registers, BIT(RAX) | BIT(RCX) | BIT(R11));
		break;
	case X86_OTHER:
		*target = SITE_UNKNOWN;
		break;
	}
}

/* Whether an instruction ends at `site`, going by the `reach` bytes before it. Fills in the rest of `site`. */
static bool is_site(const uint8_t *code, size_t size, size_t reach, struct site *site)
{
	struct x86_registers registers = { .pushed = SITE_UNKNOWN };
	size_t offset = site->end - SYSCALL_LENGTH, at = offset > reach ? offset - reach : 0;
	bool usual = true;

	forget(&registers, 0xffff);
	while (at < offset) {
		struct x86_instruction instruction = x86_decode(code + at, size - at);

		follow(&registers, &instruction);
		at += instruction.length;
		usual &= !instruction.unusual || at + USUAL_RUN <= offset;
	}
	site->number = (unsigned long)registers.values[X86_RAX] < CALLS ? registers.values[X86_RAX] : SITE_UNKNOWN;
	site->command = registers.values[X86_RSI];
	return at == offset && (usual || site->number != SITE_UNKNOWN);
}

typedef uint8_t byte_vector __attribute__((vector_size(16)));
typedef uint64_t word_vector __attribute__((vector_size(16)));

enum { BLOCK = 4 * sizeof(byte_vector), AHEAD = 4096 };

/* Reads one byte more than the block. This loop is most of a scan's time. */
static bool block_has_opcode(const uint8_t *block)
{
	word_vector found = { 0 };

	/* The processor does not fetch ahead into the next page by itself. */
	__builtin_prefetch(block + AHEAD);
#pragma GCC unroll 4
	for (size_t i = 0; i < BLOCK; i += sizeof(byte_vector)) {
		byte_vector first, second;

		memcpy(&first, block + i, sizeof first);
		memcpy(&second, block + i + 1, sizeof second);
		found |= (word_vector)((first == 0x0f) & (second == 0x05));
	}
	return found[0] | found[1];
}

size_t sites_find_opcode_x86_64(const uint8_t *code, size_t size, size_t at)
{
	while (at + BLOCK < size && !block_has_opcode(code + at))
		at += BLOCK;
	for (; at + SYSCALL_LENGTH <= size; at++)
		if (code[at] == 0x0f && code[at + 1] == 0x05)
			return at;
	return size;
}

bool sites_next_x86_64(const uint8_t *code, size_t size, struct site *site)
{
	for (size_t at; (at = sites_find_opcode_x86_64(code, size, site->end)) < size;) {
		site->end = at + SYSCALL_LENGTH;
		if (is_site(code, size, NEAR, site) && (site->number != SITE_UNKNOWN || is_site(code, size, FAR, site)))
			return true;
	}
	return false;
}
