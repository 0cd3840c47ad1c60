#include "util/wire/arithmetic.h"

#include "util/wire/frame.h"

#include <rdma/fi_domain.h>
#include <string.h>

// clang-format off
// NOLINTBEGIN(bugprone-macro-parentheses)

/* Sums and products are taken in `wide`, which for integers is unsigned, so that they wrap. */
#define CASES_FOR_ALL(wide)                                                     \
	case FI_SUM:          *value = (wide)*value + (wide)operand; break;     \
	case FI_PROD:         *value = (wide)*value * (wide)operand; break;     \
	case FI_LOR:          *value = *value != 0 || operand != 0; break;      \
	case FI_LAND:         *value = *value != 0 && operand != 0; break;      \
	case FI_LXOR:         *value = (*value != 0) != (operand != 0); break;  \
	case FI_ATOMIC_WRITE: *value = operand; break;                          \
	case FI_CSWAP:        if (compare == *value) *value = operand; break;   \
	case FI_CSWAP_NE:     if (compare != *value) *value = operand; break;

#define CASES_FOR_REALS(wide)                                                   \
	CASES_FOR_ALL(wide)                                                     \
	case FI_MIN:          if (operand < *value) *value = operand; break;    \
	case FI_MAX:          if (operand > *value) *value = operand; break;    \
	case FI_CSWAP_LE:     if (compare <= *value) *value = operand; break;   \
	case FI_CSWAP_LT:     if (compare < *value) *value = operand; break;    \
	case FI_CSWAP_GE:     if (compare >= *value) *value = operand; break;   \
	case FI_CSWAP_GT:     if (compare > *value) *value = operand; break;

#define CASES_FOR_INTEGERS(wide)                                                \
	CASES_FOR_REALS(wide)                                                   \
	case FI_BOR:          *value |= operand; break;                         \
	case FI_BAND:         *value &= operand; break;                         \
	case FI_BXOR:         *value ^= operand; break;                         \
	case FI_MSWAP:        *value = (operand & compare) | (*value & ~compare); break;

/* The union keeps a long double's padding as the target had it, so that none of our stack can be fetched. */
#define DEFINE_ELEMENT(name, type, wide, CASES)                                                         \
	static void name(unsigned op, uint8_t *target, const uint8_t *operands, const uint8_t *compares) \
	{                                                                                               \
		union { type number; uint8_t bytes[sizeof(type)]; } element;                            \
		type *value = &element.number, operand, compare;                                        \
                                                                                                        \
		memcpy(element.bytes, target, sizeof(type));                                            \
		memcpy(&operand, operands, sizeof(type));                                               \
		memcpy(&compare, compares, sizeof(type));                                               \
		switch (op) {                                                                           \
		CASES(wide)                                                                             \
		default: return;                                                                        \
		}                                                                                       \
		memcpy(target, element.bytes, sizeof(type));                                            \
	}

DEFINE_ELEMENT(apply_int8, int8_t, uint32_t, CASES_FOR_INTEGERS) // NOLINT(bugprone-signed-char-misuse)
DEFINE_ELEMENT(apply_uint8, uint8_t, uint32_t, CASES_FOR_INTEGERS)
DEFINE_ELEMENT(apply_int16, int16_t, uint32_t, CASES_FOR_INTEGERS)
DEFINE_ELEMENT(apply_uint16, uint16_t, uint32_t, CASES_FOR_INTEGERS)
DEFINE_ELEMENT(apply_int32, int32_t, uint32_t, CASES_FOR_INTEGERS)
DEFINE_ELEMENT(apply_uint32, uint32_t, uint32_t, CASES_FOR_INTEGERS)
DEFINE_ELEMENT(apply_int64, int64_t, uint64_t, CASES_FOR_INTEGERS)
DEFINE_ELEMENT(apply_uint64, uint64_t, uint64_t, CASES_FOR_INTEGERS)
#ifdef __SIZEOF_INT128__
DEFINE_ELEMENT(apply_int128, __int128, unsigned __int128, CASES_FOR_INTEGERS)
DEFINE_ELEMENT(apply_uint128, unsigned __int128, unsigned __int128, CASES_FOR_INTEGERS)
#endif
DEFINE_ELEMENT(apply_float, float, float, CASES_FOR_REALS)
DEFINE_ELEMENT(apply_double, double, double, CASES_FOR_REALS)
DEFINE_ELEMENT(apply_long_double, long double, long double, CASES_FOR_REALS)
DEFINE_ELEMENT(apply_float_complex, float _Complex, float _Complex, CASES_FOR_ALL)
DEFINE_ELEMENT(apply_double_complex, double _Complex, double _Complex, CASES_FOR_ALL)
DEFINE_ELEMENT(apply_long_double_complex, long double _Complex, long double _Complex, CASES_FOR_ALL)

// NOLINTEND(bugprone-macro-parentheses)

/* Each kind of number has the operations of those before it. */
enum number_kind { COMPLEX, REAL, INTEGER };
// clang-format on

static const struct {
	void (*apply)(unsigned op, uint8_t *target, const uint8_t *operand, const uint8_t *compare);
	size_t size;
	enum number_kind kind;
} types[] = {
	[FI_INT8] = { apply_int8, 1, INTEGER },
	[FI_UINT8] = { apply_uint8, 1, INTEGER },
	[FI_INT16] = { apply_int16, 2, INTEGER },
	[FI_UINT16] = { apply_uint16, 2, INTEGER },
	[FI_INT32] = { apply_int32, 4, INTEGER },
	[FI_UINT32] = { apply_uint32, 4, INTEGER },
	[FI_INT64] = { apply_int64, 8, INTEGER },
	[FI_UINT64] = { apply_uint64, 8, INTEGER },
#ifdef __SIZEOF_INT128__
	[FI_INT128] = { apply_int128, 16, INTEGER },
	[FI_UINT128] = { apply_uint128, 16, INTEGER },
#endif
	[FI_FLOAT] = { apply_float, sizeof(float), REAL },
	[FI_DOUBLE] = { apply_double, sizeof(double), REAL },
	[FI_LONG_DOUBLE] = { apply_long_double, sizeof(long double), REAL },
	[FI_FLOAT_COMPLEX] = { apply_float_complex, sizeof(float _Complex), COMPLEX },
	[FI_DOUBLE_COMPLEX] = { apply_double_complex, sizeof(double _Complex), COMPLEX },
	[FI_LONG_DOUBLE_COMPLEX] = { apply_long_double_complex, sizeof(long double _Complex), COMPLEX },
};

static const enum number_kind kind_needed[FI_MSWAP + 1] = {
	[FI_MIN] = REAL,      [FI_MAX] = REAL,	  [FI_CSWAP_LE] = REAL, [FI_CSWAP_LT] = REAL, [FI_CSWAP_GE] = REAL,
	[FI_CSWAP_GT] = REAL, [FI_BOR] = INTEGER, [FI_BAND] = INTEGER,	[FI_BXOR] = INTEGER,  [FI_MSWAP] = INTEGER,
};

size_t arithmetic_size(unsigned datatype)
{
	return datatype < sizeof(types) / sizeof(*types) ? types[datatype].size : 0;
}

unsigned arithmetic_operands(unsigned op)
{
	if (op == FI_ATOMIC_READ)
		return 0;
	return op >= FI_CSWAP ? 2 : 1;
}

bool arithmetic_valid(unsigned frame_type, unsigned datatype, unsigned op)
{
	if (!arithmetic_size(datatype) || op > FI_MSWAP || types[datatype].kind < kind_needed[op])
		return false;
	if (op == FI_ATOMIC_READ)
		return frame_type == FRAME_FETCH;
	return (frame_type == FRAME_COMPARE) == (arithmetic_operands(op) == 2);
}

void arithmetic_apply(unsigned datatype, unsigned op, uint8_t *target, const uint8_t *operand, const uint8_t *compare,
		      size_t length)
{
	for (size_t at = 0; at < length; at += types[datatype].size)
		types[datatype].apply(op, target + at, operand + at, compare + at);
}
