/* Triggered operations and the domain's deferred work queue: requests that start when a counter reaches a threshold. */
#pragma once

#include "util/api/request.h"

void trigger_init(struct provider_domain *domain);
/* The request's context is a struct fi_triggered_context. */
int trigger_add(struct provider_endpoint *endpoint, const struct transfer_request *request);
void trigger_cancel(struct provider_endpoint *endpoint, void *context);
void trigger_forget(struct provider_endpoint *endpoint);
/* FI_QUEUE_WORK, FI_CANCEL_WORK and FI_FLUSH_WORK. Takes the lock. */
int trigger_control(struct provider_domain *domain, int command, void *argument);
