/*
 * The side ports in an order that all hosts share, whatever their ranges (docs/formats/rendezvous.md). A process with
 * one search listens at that connection's own port. Any other takes the first free port of the row. No I/O.
 */
#pragma once

#include "rstream/base/common.h"

uint16_t ports_own(uint16_t client_port);
/* How many ports the row has. */
unsigned ports_row_length(void);
/* The row's first port follows 0. */
uint16_t ports_after(uint16_t port);
uint16_t ports_before(uint16_t port);
