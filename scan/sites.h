/* Finds the system call instructions in machine code, and which call each makes. Pure: it only reads the code. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A value that the code does not show, as in a private copy of syscall(). */
enum { SITE_UNKNOWN = -1 };

struct site {
	size_t end; /* the offset after the instruction */
	long number; /* as that architecture counts */
	long command; /* the second argument, which tells one fcntl or ioctl from another */
};

/* Each finds the next site after `site`, which starts zeroed. False when there is none. */
bool sites_next_x86_64(const uint8_t *code, size_t size, struct site *site);
bool sites_next_aarch64(const uint8_t *code, size_t size, struct site *site);

/* The next offset, from `at` on, that has the two bytes of SYSCALL, be they an instruction or not; or else `size`. */
size_t sites_find_opcode_x86_64(const uint8_t *code, size_t size, size_t at);
