#include "tests/system/providers/rig.h"

#include <complex.h>

#define REMOTE (FI_REMOTE_READ | FI_REMOTE_WRITE)

enum { KEY = 5, ELEMENTS = 4, WIDEST = sizeof(long double complex), LAST_TYPE = FI_UINT128 };

/* Small numbers, so that one table of results serves every type. */
static const int targets[ELEMENTS] = { 6, 0, 3, 9 }, operands[ELEMENTS] = { 3, 5, 0, 12 },
		 compares[ELEMENTS] = { 6, 1, 2, 10 };

static const int results[FI_MSWAP + 1][ELEMENTS] = {
	[FI_MIN] = { 3, 0, 0, 9 },	[FI_MAX] = { 6, 5, 3, 12 },	   [FI_SUM] = { 9, 5, 3, 21 },
	[FI_PROD] = { 18, 0, 0, 108 },	[FI_LOR] = { 1, 1, 1, 1 },	   [FI_LAND] = { 1, 0, 0, 1 },
	[FI_BOR] = { 7, 5, 3, 13 },	[FI_BAND] = { 2, 0, 0, 8 },	   [FI_LXOR] = { 0, 1, 1, 0 },
	[FI_BXOR] = { 5, 5, 3, 5 },	[FI_ATOMIC_READ] = { 6, 0, 3, 9 }, [FI_ATOMIC_WRITE] = { 3, 5, 0, 12 },
	[FI_CSWAP] = { 3, 0, 3, 9 },	[FI_CSWAP_NE] = { 6, 5, 0, 12 },   [FI_CSWAP_LE] = { 3, 0, 0, 9 },
	[FI_CSWAP_LT] = { 6, 0, 0, 9 }, [FI_CSWAP_GE] = { 3, 5, 3, 12 },   [FI_CSWAP_GT] = { 6, 5, 3, 12 },
	[FI_MSWAP] = { 2, 1, 1, 9 },
};

#define EACH_TYPE(X)                                                                                                   \
	X(FI_INT8, int8_t)                                                                                             \
	X(FI_UINT8, uint8_t)                                                                                           \
	X(FI_INT16, int16_t)                                                                                           \
	X(FI_UINT16, uint16_t)                                                                                         \
	X(FI_INT32, int32_t)                                                                                           \
	X(FI_UINT32, uint32_t)                                                                                         \
	X(FI_INT64, int64_t)                                                                                           \
	X(FI_UINT64, uint64_t)                                                                                         \
	X(FI_INT128, __int128)                                                                                         \
	X(FI_UINT128, unsigned __int128)                                                                               \
	X(FI_FLOAT, float)                                                                                             \
	X(FI_DOUBLE, double)                                                                                           \
	X(FI_LONG_DOUBLE, long double)                                                                                 \
	X(FI_FLOAT_COMPLEX, float complex)                                                                             \
	X(FI_DOUBLE_COMPLEX, double complex)                                                                           \
	X(FI_LONG_DOUBLE_COMPLEX, long double complex)

static void fill(int datatype, void *buffer, const int *values)
{
#define FILL(name, type)                                                                                               \
	for (int i = 0; datatype == (name) && i < ELEMENTS; i++)                                                       \
		((type *)buffer)[i] = values[i];
	EACH_TYPE(FILL)
}

static void expect(int datatype, const void *buffer, const int *values)
{
#define EXPECT(name, type)                                                                                             \
	for (int i = 0; datatype == (name) && i < ELEMENTS; i++)                                                       \
		assert_true(((const type *)buffer)[i] == (type)values[i]);
	EACH_TYPE(EXPECT)
}

static bool should_be_valid(int datatype, int op)
{
	bool is_complex =
		datatype == FI_FLOAT_COMPLEX || datatype == FI_DOUBLE_COMPLEX || datatype == FI_LONG_DOUBLE_COMPLEX;
	bool is_integer = datatype <= FI_UINT64 || datatype >= FI_INT128;

	if (op == FI_BOR || op == FI_BAND || op == FI_BXOR || op == FI_MSWAP)
		return is_integer;
	return !is_complex || !(op == FI_MIN || op == FI_MAX || (op >= FI_CSWAP_LE && op <= FI_CSWAP_GT));
}

struct buffers {
	_Alignas(16) uint8_t target[ELEMENTS * WIDEST], operand[ELEMENTS * WIDEST], compare[ELEMENTS * WIDEST],
		result[ELEMENTS * WIDEST];
};

/* `kind` is 0, FI_FETCH_ATOMIC or FI_COMPARE_ATOMIC. */
static void try_one(struct buffers *buffers, int datatype, int op, uint64_t kind)
{
	bool valid = should_be_valid(datatype, op) && (kind == FI_COMPARE_ATOMIC) == (op >= FI_CSWAP) &&
		     (kind || op != FI_ATOMIC_READ);
	struct fi_atomic_attr attr;
	ssize_t result;

	assert_int_equal(fi_query_atomic(a.domain, datatype, op, &attr, kind), valid ? 0 : -FI_EOPNOTSUPP);
	memset(buffers, 0, sizeof(*buffers));
	fill(datatype, buffers->target, targets);
	fill(datatype, buffers->operand, operands);
	fill(datatype, buffers->compare, compares);
	if (!kind)
		result = fi_atomic(a.endpoint, buffers->operand, ELEMENTS, NULL, a.peer, 0, KEY, datatype, op, NULL);
	else if (kind == FI_FETCH_ATOMIC)
		result = fi_fetch_atomic(a.endpoint, op == FI_ATOMIC_READ ? NULL : buffers->operand, ELEMENTS, NULL,
					 buffers->result, NULL, a.peer, 0, KEY, datatype, op, NULL);
	else
		result = fi_compare_atomic(a.endpoint, buffers->operand, ELEMENTS, NULL, buffers->compare, NULL,
					   buffers->result, NULL, a.peer, 0, KEY, datatype, op, NULL);
	assert_int_equal(result, valid ? 0 : -FI_EOPNOTSUPP);
	if (!valid)
		return;
	assert_int_equal(completion(&a, NULL).flags, FI_ATOMIC | (kind ? FI_READ : FI_WRITE));
	expect(datatype, buffers->target, results[op]);
	if (kind)
		expect(datatype, buffers->result, targets);
}

SCENARIO(every_type_with_every_operation, USUAL | RELIABLE)
{
	struct buffers *buffers = allocate(sizeof(*buffers));

	open_pair();
	open_region(&b, buffers->target, sizeof(buffers->target), REMOTE, KEY);
	for (int datatype = 0; datatype <= LAST_TYPE; datatype++) {
		for (int op = 0; op <= FI_MSWAP; op++) {
			try_one(buffers, datatype, op, 0);
			try_one(buffers, datatype, op, FI_FETCH_ATOMIC);
			try_one(buffers, datatype, op, FI_COMPARE_ATOMIC);
		}
	}
}

static void apply(void *memory, const void *operand, size_t offset, enum fi_datatype datatype, enum fi_op op)
{
	struct fid_mr *region = open_region(&b, memory, 32, REMOTE, KEY);

	POST(fi_atomic(a.endpoint, operand, 1, NULL, a.peer, offset, KEY, datatype, op, NULL));
	completion(&a, NULL);
	close_now(&region->fid);
}

SCENARIO(signs_wrapping_and_odd_addresses, BOTH | RDM)
{
	int32_t numbers[8] = { 1, INT32_MAX };
	double complex product[2] = { CMPLX(1, 2) };
	uint8_t bytes[32] = { 0 };
	uint64_t found;

	open_pair();
	apply(numbers, &(int32_t){ -1 }, 0, FI_UINT32, FI_MIN);
	assert_int_equal(numbers[0], 1);
	apply(numbers, &(int32_t){ -1 }, 0, FI_INT32, FI_MIN);
	assert_true(numbers[0] == -1);
	apply(numbers, &(int32_t){ 1 }, 4, FI_INT32, FI_SUM);
	assert_true(numbers[1] == INT32_MIN);
	apply(product, &(double complex){ CMPLX(3, 4) }, 0, FI_DOUBLE_COMPLEX, FI_PROD);
	assert_true(product[0] == CMPLX(-5, 10));
	apply(bytes, &(uint64_t){ 1ULL << 40 }, 3, FI_UINT64, FI_SUM);
	memcpy(&found, bytes + 3, sizeof(found));
	assert_int_equal(found, 1ULL << 40);
}

SCENARIO(the_largest_operation_with_vectors, EVERYWHERE | RDM)
{
	uint64_t *memory, *operand, *compare, *result;
	struct fi_ioc operand_parts[2], compare_part, result_part;
	size_t count;

	open_pair();
	OK(fi_compare_atomicvalid(a.endpoint, FI_UINT64, FI_CSWAP, &count));
	memory = (uint64_t *)(void *)pattern(count * 8 + 8, 1);
	compare = (uint64_t *)(void *)pattern(count * 8, 1);
	operand = (uint64_t *)(void *)pattern(count * 8 + 8, 2);
	result = allocate(count * 8);
	open_region(&b, memory, count * 8 + 8, REMOTE, KEY);
	operand_parts[0] = (struct fi_ioc){ operand, 3 };
	operand_parts[1] = (struct fi_ioc){ operand + 3, count - 3 };
	compare_part = (struct fi_ioc){ compare, count };
	result_part = (struct fi_ioc){ result, count };
	POST(fi_compare_atomicv(a.endpoint, operand_parts, NULL, 2, &compare_part, NULL, 1, &result_part, NULL, 1,
				a.peer, 0, KEY, FI_UINT64, FI_CSWAP, NULL));
	completion(&a, NULL);
	assert_memory_equal(memory, operand, count * 8);
	assert_memory_equal(result, compare, count * 8);
	assert_int_equal(fi_atomic(a.endpoint, operand, count + 1, NULL, a.peer, 0, KEY, FI_UINT64, FI_SUM, NULL),
			 -FI_EINVAL);
}

SCENARIO(each_injected_sum_counts_once, USUAL | RELIABLE)
{
	uint64_t total = 0, fetched = 0, one = 1;

	open_pair();
	open_region(&b, &total, sizeof(total), REMOTE, KEY);
	for (int i = 0; i < 2000; i++)
		POST(fi_inject_atomic(a.endpoint, &one, 1, a.peer, 0, KEY, FI_UINT64, FI_SUM));
	POST(fi_fetch_atomic(a.endpoint, NULL, 1, NULL, &fetched, NULL, a.peer, 0, KEY, FI_UINT64, FI_ATOMIC_READ,
			     NULL));
	completion(&a, NULL);
	assert_int_equal(fetched, 2000);
}
