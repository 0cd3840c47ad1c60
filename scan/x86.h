/* Decodes as much of an x86-64 instruction as it takes to step over it and to follow constants through registers. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { X86_RAX, X86_RCX, X86_RDX, X86_RBX, X86_RSP, X86_RBP, X86_RSI, X86_RDI, X86_R8, X86_R9, X86_R10, X86_R11 };
enum { X86_REGISTERS = 16, X86_NO_REGISTER = X86_REGISTERS };

enum x86_effect {
	X86_OTHER, /* changes `target`, if it has one, in some other way */
	X86_SET, /* target = value */
	X86_COPY, /* target = source */
	X86_PUSH, /* of `value` */
	X86_POP, /* into `target` */
	X86_CALL,
	X86_LEAVE, /* the next instruction is reached only by a jump or a call */
	X86_SYSCALL,
};

struct x86_instruction {
	unsigned length; /* at least 1 */
	enum x86_effect effect;
	unsigned target, source;
	int32_t value;
	bool unusual; /* it is invalid or compilers seldom emit it, so these bytes may be data */
	/* The rest is for moving it elsewhere. A jump, a call or an operand may name a distance from its end. */
	uint8_t distance_at, distance_size; /* in its bytes; a size of 0 if it has none */
	int32_t distance;
	bool jumps_anywhere; /* through a register or memory */
	bool may_fault; /* it uses memory other than the stack and fixed addresses */
};

/* `size` is at least 1, and nothing beyond it is read. */
struct x86_instruction x86_decode(const uint8_t *code, size_t size);
