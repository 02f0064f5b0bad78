/* Fills a Network from Python's description of a model. Its kernels must be set, and the calls go in this order. */
#pragma once

#include "binding.h"
#include "network.h"

bool read_architecture(Fields fields, Network *network);
bool read_arithmetic(Fields fields, Network *network);
bool read_weights(Fields fields, Network *network);
/* Frees what read_weights() allocated, even if that failed. */
void free_weights(Network *network);
