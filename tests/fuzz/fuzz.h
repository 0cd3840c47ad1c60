/* What a fuzz target needs. `make fuzz` links it with libFuzzer, and `make check` with replay.c. */
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define fuzz_check(condition)                                                                                          \
	((condition) ? (void)0 : (fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #condition), abort()))

/* The part of an input that is still unused. */
struct fuzz_input {
	const uint8_t *data;
	size_t size;
};

/* Fills the value from the input, and with zeros once that has run out. */
static inline void fuzz_take(struct fuzz_input *input, void *value, size_t size)
{
	size_t present = size < input->size ? size : input->size;

	memset(value, 0, size);
	memcpy(value, input->data, present);
	input->data += present;
	input->size -= present;
}

static inline uint8_t fuzz_byte(struct fuzz_input *input)
{
	uint8_t byte;

	fuzz_take(input, &byte, 1);
	return byte;
}
