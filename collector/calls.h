/* Sorts the runtime's and the driver's functions into kinds. A set of kinds is a mask of KIND() bits. */
#pragma once
#include <stdbool.h>

#include "format.h"
#include "library.h"

#define KIND(kind) (1u << (kind))
#define GRAPH_CALLS (KIND(CALL_GRAPH_LAUNCH) | KIND(CALL_GRAPH_BUILD))

void calls_init(void);
enum call_kind calls_kind(CUpti_CallbackDomain domain, CUpti_CallbackId id);
const char *calls_name(CUpti_CallbackDomain domain, CUpti_CallbackId id);
CUptiResult calls_enable_callbacks(bool on, CUpti_SubscriberHandle subscriber, unsigned kinds);
