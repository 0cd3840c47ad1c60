/* A trunk's peer: forged frames and messages, between honest traffic, cuts and shortages. See
 * tests/model/trunk/model.h. */
#include "tests/model/trunk/model.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	model_begin(size ? data[0] % MODEL_KINDS : 0);
	for (unsigned pair = 0; pair < PARTIES; pair += 2) {
		model_offer(&model_parties[pair].ends[0], LINK_WINDOW);
		model_offer(&model_parties[pair + 1].ends[1], LINK_SMALLEST_WINDOW);
		model_settle();
	}
	for (struct fuzz_input input = { data, size }; input.size;)
		model_step(&input, true);
	model_finish();
	return 0;
}
