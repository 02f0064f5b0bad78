/* Fills an Adapter from Python's description of it. */
#pragma once

#include "binding.h"
#include "network.h"

bool read_adapter(Fields fields, const Network *network, Adapter *adapter);
/* Frees what read_adapter() allocated, even if that failed. */
void free_adapter(Adapter *adapter);
