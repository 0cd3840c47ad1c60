/* What each atomic operation does to each type. Types and operations are libfabric's numbers. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* 0 for an unknown type. */
size_t arithmetic_size(unsigned datatype);
/* `frame_type` is FRAME_ATOMIC, FRAME_FETCH or FRAME_COMPARE. */
bool arithmetic_valid(unsigned frame_type, unsigned datatype, unsigned op);
/* How many values the initiator supplies for each element: 0, 1 or 2. */
unsigned arithmetic_operands(unsigned op);
/* Applies a valid operation to `length` bytes at any alignment. Operands that it does not use must still be readable.
 */
void arithmetic_apply(unsigned datatype, unsigned op, uint8_t *target, const uint8_t *operand, const uint8_t *compare,
		      size_t length);
