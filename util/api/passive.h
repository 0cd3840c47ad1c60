/* Passive endpoints, and the connection requests that they report. */
#pragma once

#include "util/api/endpoint.h"

struct passive;

int passive_open(struct fid_fabric *fid, struct fi_info *info, struct fid_pep **result, void *context);
int passive_report_request(struct connection *connection, const void *data, size_t length);
/* Gives a new endpoint what an fi_info's handle stands for: a request, or a passive endpoint's address. */
int passive_hand_over(struct fid *handle, struct provider_endpoint *endpoint);
