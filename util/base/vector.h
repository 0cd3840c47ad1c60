/* Short scatter-gather lists, held by value and consumed from the front. */
#pragma once

#include "util/base/list.h"
#include "util/payload_copy.h"

#include <stdint.h>
#include <string.h>
#include <sys/uio.h>

enum { VECTOR_LIMIT = 4 };

struct vector {
	struct iovec parts[VECTOR_LIMIT]; /* none is empty */
	unsigned count;
	size_t length;
};

static inline void vector_clear(struct vector *vector)
{
	vector->count = 0;
	vector->length = 0;
}

/* The caller makes sure that there is room for another part. The length saturates. */
static inline void vector_add(struct vector *vector, const void *base, size_t length)
{
	if (!length)
		return;
	vector->parts[vector->count++] = (struct iovec){ (void *)base, length };
	if (__builtin_add_overflow(vector->length, length, &vector->length))
		vector->length = SIZE_MAX;
}

static inline void vector_set(struct vector *vector, const void *base, size_t length)
{
	vector_clear(vector);
	vector_add(vector, base, length);
}

static inline void vector_truncate(struct vector *vector, size_t length)
{
	while (vector->length > length) {
		struct iovec *last = &vector->parts[vector->count - 1];
		size_t cut = smaller(last->iov_len, vector->length - length);

		last->iov_len -= cut;
		vector->length -= cut;
		vector->count -= !last->iov_len;
	}
}

/* Drops up to `length` bytes from the front, after filling them from `source` unless that is NULL. */
static inline void vector_consume(struct vector *vector, const uint8_t *source, size_t length)
{
	while (length && vector->count) {
		struct iovec *first = vector->parts;
		size_t step = smaller(first->iov_len, length);

		if (source) {
			payload_copy(first->iov_base, source, step);
			source += step;
		}
		first->iov_base = (char *)first->iov_base + step;
		first->iov_len -= step;
		vector->length -= step;
		length -= step;
		if (!first->iov_len && --vector->count)
			memmove(first, first + 1, vector->count * sizeof(*first));
	}
}

/* Copies the whole vector out, and returns the end of the copy. */
static inline uint8_t *vector_gather(const struct vector *vector, uint8_t *destination)
{
	for (unsigned i = 0; i < vector->count; i++)
		destination = payload_copy(destination, vector->parts[i].iov_base, vector->parts[i].iov_len);
	return destination;
}
