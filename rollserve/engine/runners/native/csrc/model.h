/* Fills a Decoder from Python's description of a model. Its kernels must be set, and the calls go in this order. */
#pragma once

#include "binding.h"
#include "decoder.h"

bool read_architecture(Fields fields, Decoder *decoder);
bool read_arithmetic(Fields fields, Decoder *decoder);
bool read_weights(Fields fields, Decoder *decoder);
/* Frees what read_weights() allocated, even if that failed. */
void free_weights(Decoder *decoder);
